"""How far restored values lie from the original ones."""

import numpy as np

from nqk._api.arrays import as_floats, source
from nqk._kernels.measure import PIECE, compare_pieces
from nqk._runtime.float_mode import in_standard_float_mode
from nqk._runtime.parallel import parallel_for


@in_standard_float_mode
def squared_error(original: object, restored: object) -> tuple[float, float, float]:
    """The sum of squared differences, the sum of the original's squares, the largest difference."""
    before, after = as_floats(original, "original"), as_floats(restored, "restored")
    if before.shape != after.shape:
        raise ValueError(f"shapes {before.shape} and {after.shape} cannot be compared")
    sums = np.zeros((-(-before.size // PIECE), 3))
    parallel_for(compare_pieces, len(sums), source(before), source(after), sums, cost=PIECE)
    errors, squares, largest = sums.T.tolist()
    return sum(errors, 0.0), sum(squares, 0.0), max(largest, default=0.0)
