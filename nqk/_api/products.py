"""Matrix products for calibration, with operands rounded to 13 bits. Any CPU gives the same."""

from typing import NamedTuple

import numpy as np

from nqk._api.arrays import FLOAT32, Array, as_array, clean, is_clean, source, target
from nqk._kernels import products
from nqk._kernels.products import BLOCK, PANELS_IN_A_GROUP
from nqk._runtime.float_mode import in_standard_float_mode
from nqk._runtime.parallel import parallel_for
from nqk._runtime.vector import LANES, WIDE

_STRIP = 4 * LANES


class Packed(NamedTuple):
    """A matrix as `product` reads it. Packing once serves many products."""

    words: Array
    scales: Array
    shape: tuple[int, int]


def _aligned_words(count: int) -> Array:
    room = np.empty(count + LANES, np.int32)
    start = -room.ctypes.data % 64 // 4
    return room[start : start + count]


@in_standard_float_mode
def pack(matrix: object) -> Packed:
    """Packs a float32 matrix, or its transposed view, whose rows are to be multiplied."""
    x = as_array(matrix)
    if x.dtype != FLOAT32 or x.ndim != 2:
        raise TypeError(f"a product takes float32 matrices, not {x.dtype} of shape {x.shape}")
    rows, terms = x.shape
    strips, blocks = -(-rows // _STRIP), -(-terms // BLOCK)
    scales = np.empty(strips * _STRIP * blocks, FLOAT32)
    words = _aligned_words(scales.size * BLOCK // 2)
    if x.size and is_clean(x.T):
        arguments = source(x.T), rows, words, scales
        parallel_for(products.pack_columns, strips, *arguments, cost=_STRIP * terms)
    elif x.size:
        arguments = source(clean(x)), terms, words, scales
        parallel_for(products.pack_rows, 4 * strips, *arguments, cost=LANES * terms)
    return Packed(words, scales, (rows, terms))


@in_standard_float_mode
def product(
    left: object,
    right: object,
    out: Array | None = None,
    *,
    adds: bool = False,
    only_lower: bool = False,
) -> Array:
    """`left @ right.T`, which is written to `out`, or added to it.

    `only_lower` leaves out most of the upper triangle, for a symmetric result. See `mirror`.
    """
    a, b = (x if isinstance(x, Packed) else pack(x) for x in (left, right))
    (rows, terms), columns = a.shape, b.shape[0]
    out = np.empty((rows, columns), FLOAT32) if out is None else out
    is_fit = out.shape == (rows, columns) and out.dtype == FLOAT32 and is_clean(out)
    if terms != b.shape[1] or not is_fit or (only_lower and rows != columns):
        raise ValueError(f"shapes {a.shape} and {b.shape} give no product of shape {out.shape}")
    tasks = -(-rows // WIDE) * -(-columns // (WIDE * PANELS_IN_A_GROUP))
    operands = a.words, a.scales, b.words, b.scales, -(-terms // BLOCK)
    result = target(out), columns, adds, only_lower
    parallel_for(products.multiply, tasks, *operands, *result, cost=WIDE * (4 * terms + BLOCK))
    return out


def mirror(matrix: Array) -> Array:
    """Copies a square matrix's lower triangle to its upper one, in place."""
    size = len(matrix)
    parallel_for(products.mirror, -(-size // LANES), target(matrix), size, cost=LANES * size)
    return matrix
