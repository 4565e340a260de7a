"""How far restored values lie from the original ones."""

from collections.abc import Callable

import numpy as np

from nqk._api.arrays import Array, as_floats, source
from nqk._api.results import BlockTensor
from nqk._formats import BlockFormat, find_format
from nqk._kernels.blocks.codec import comparer
from nqk._kernels.measure import PIECE, compare_pieces
from nqk._runtime.float_mode import in_standard_float_mode
from nqk._runtime.parallel import parallel_for


@in_standard_float_mode
def squared_error(original: object, restored: object) -> tuple[float, float, float]:
    """The sum of squared differences, the sum of the original's squares, the largest difference."""
    before, after = as_floats(original, "original"), as_floats(restored, "restored")
    if before.shape != after.shape:
        raise ValueError(f"shapes {before.shape} and {after.shape} cannot be compared")
    return _compared(compare_pieces, before, after)


@in_standard_float_mode
def squared_error_of_blocks(original: object, q: BlockTensor) -> tuple[float, float, float]:
    """The same for `q`'s values, with no memory for them."""
    row, before = find_format(q.format, BlockFormat), as_floats(original, "original")
    assert before.size * row.block_bytes == q.data.size * row.block_size
    return _compared(comparer(row.name), before, q.data)


def _compared(
    kernel: Callable[..., None], before: Array, after: Array
) -> tuple[float, float, float]:
    sums = np.zeros((-(-before.size // PIECE), 3))
    parallel_for(kernel, len(sums), source(before), source(after), sums, cost=PIECE)
    errors, squares, largest = sums.T.tolist()
    return sum(errors, 0.0), sum(squares, 0.0), max(largest, default=0.0)
