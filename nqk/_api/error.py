"""How far restored values lie from the original ones."""

import numpy as np

from nqk._api.arrays import Array, as_floats, source
from nqk._api.results import BlockTensor
from nqk._formats import BlockFormat, find_format
from nqk._kernels.blocks.codec import decoder
from nqk._kernels.measure import PIECE, compare_pieces
from nqk._runtime.float_mode import in_standard_float_mode
from nqk._runtime.parallel import parallel_for

_PIECES_IN_CACHE = 4


@in_standard_float_mode
def squared_error(original: object, restored: object) -> tuple[float, float, float]:
    """The sum of squared differences, the sum of the original's squares, the largest difference."""
    before, after = as_floats(original, "original"), as_floats(restored, "restored")
    if before.shape != after.shape:
        raise ValueError(
            f"shapes {before.shape} and {after.shape} cannot be compared; pass arrays of one shape"
        )
    sums = np.zeros((-(-before.size // PIECE), 3))
    parallel_for(compare_pieces, len(sums), source(before), source(after), sums, cost=PIECE)
    return _totals(sums)


@in_standard_float_mode
def squared_error_of_blocks(original: object, q: BlockTensor) -> tuple[float, float, float]:
    """The same for `q`'s values, of which only so many are restored as stay in the cache."""
    row = find_format(q.format, BlockFormat)
    before, data = source(as_floats(original, "original")), source(q.data)
    assert before.size * row.block_bytes == data.size * row.block_size
    sums, decode = np.zeros((-(-before.size // PIECE), 3)), decoder(row.name)

    def compare(start: int, stop: int) -> None:
        after = source(restored := np.empty(_PIECES_IN_CACHE * PIECE, np.float32))
        for piece in range(start, stop, _PIECES_IN_CACHE):
            count = min(_PIECES_IN_CACHE, stop - piece)
            values = before[piece * PIECE : (piece + count) * PIECE]
            blocks = data[piece * PIECE // row.block_size * row.block_bytes :]
            decode(blocks, restored, 0, len(values) // row.block_size)
            compare_pieces(values, after, sums[piece:], 0, count)

    parallel_for(compare, len(sums), cost=PIECE, multiple=_PIECES_IN_CACHE)
    return _totals(sums)


def _totals(sums: Array) -> tuple[float, float, float]:
    errors, squares, largest = sums.T.tolist()
    return sum(errors, 0.0), sum(squares, 0.0), max(largest, default=0.0)
