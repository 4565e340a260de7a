"""Running the affine kernels over a whole tensor."""

import functools
from typing import Any, NoReturn

import numpy as np

from nqk._api.arrays import FLOAT16, FLOAT32, FLOAT64, Array, first_index, source, target
from nqk._api.blocks import Layout, Shape, grid_shape, layout_of
from nqk._api.encodings import CodeFormat, grid_of
from nqk._api.parameters import check_scales, check_zero_points
from nqk._api.results import AffineTensor, check_fields_fit, checked_group_index
from nqk._api.values import refuse_non_finite
from nqk._errors import QuantizationError
from nqk._kernels.affine import decode_range, decode_regrouped, encode_range
from nqk._kernels.affine_derive import derive_all, quantize_slabs, scan_range
from nqk._kernels.affine_search import search_blocks
from nqk._kernels.grids import Grid
from nqk._runtime.parallel import parallel_for

_BATCH_ELEMENTS = 4096  # what stays in the first cache between the scan and the encoding
_LARGEST_SLAB = 1 << 19  # a larger one would leave the cache, and be too much for one thread
_LEAST_SHARED_BLOCK = 1024  # from here on, every range can afford extremes for all the blocks
_SEARCH_COST = 128
_CACHE_LINE = 64


def _working_type(x: Array) -> np.dtype[Any]:
    return FLOAT64 if x.dtype == FLOAT64 else FLOAT32


def encode(
    x: Array, scale: Array, zero_point: Array, codes: Array, block: Shape, grid: Grid
) -> bool:
    """Fill `codes`. True if `x` holds a NaN."""
    if not x.size:
        return False
    arguments = source(x), source(scale), source(zero_point), target(codes)
    table = layout_of(x.shape, block).table
    return any(parallel_for(encode_range, x.size, *arguments, table, grid, multiple=_CACHE_LINE))


def decode(
    codes: Array,
    scale: Array,
    zero_point: Array,
    out: Array,
    block: Shape,
    grid: Grid,
    *,
    clamp: bool,
) -> bool:
    """Fill `out`. With `clamp`, true if a value is far outside its range."""
    if not codes.size:
        return False
    arguments = source(codes), source(scale), source(zero_point), target(out)
    table = layout_of(codes.shape, block).table
    return any(
        parallel_for(decode_range, out.size, *arguments, table, grid, clamp, multiple=_CACHE_LINE)
    )


def _quantize_in_one_pass(
    x: Array, scale: Array, zero_point: Array, codes: Array, layout: Layout, grid: Grid
) -> bool:
    slab_size = x.size // layout.slabs
    batch = min(max(_BATCH_ELEMENTS // slab_size, 1), layout.slabs)
    arguments = source(x), target(scale), target(zero_point), target(codes), layout.table, grid

    def run(start: int, stop: int) -> bool:
        extremes = np.empty((2, batch * layout.slab_blocks), _working_type(x))
        return quantize_slabs(*arguments, extremes, layout.slab_blocks, start, stop)

    return any(parallel_for(run, layout.slabs, cost=slab_size, multiple=batch))


def block_extremes(x: Array, layout: Layout) -> tuple[Array, Array]:
    """The least and greatest values of a few large blocks."""

    def scan(start: int, stop: int) -> tuple[Array, Array]:
        count, dtype = layout.slabs * layout.slab_blocks, _working_type(x)
        least, greatest = np.full(count, np.inf, dtype), np.full(count, -np.inf, dtype)
        scan_range(source(x), layout.table, least, greatest, start, stop)
        return least, greatest

    # At most 16 ranges, so that their extremes stay small beside the codes.
    multiple = max(x.size // (16 * _CACHE_LINE), 1) * _CACHE_LINE
    lows, highs = zip(*parallel_for(scan, x.size, multiple=multiple), strict=True)
    return functools.reduce(np.minimum, lows), functools.reduce(np.maximum, highs)


def _search(
    x: Array, importance: Array, scale: Array, zero_point: Array, layout: Layout, grid: Grid
) -> bool:
    scale[...] = 1  # the search stops at an overflow, and the error looks for the first one
    arguments = source(x), source(importance), target(scale), target(zero_point), layout.table, grid
    cost = x.size // scale.size * _SEARCH_COST
    return any(parallel_for(search_blocks, scale.size, *arguments, cost=cost))


def _refuse(x: Array, name: str, scale: Array, block: Shape) -> NoReturn:
    refuse_non_finite(x, name)
    place = first_index(scale, np.isinf) or ()
    index = tuple(i * size for i, size in zip(place, block, strict=True))
    advice = "; try float32 scales" if scale.dtype == FLOAT16 else ""
    raise QuantizationError(
        f"the block of {name} that starts at index {index} needs a scale too large "
        f"for {scale.dtype}{advice}"
    )


def derive_and_encode(
    x: Array,
    scale: Array,
    zero_point: Array,
    codes: Array,
    block: Shape,
    grid: Grid,
    importance: Array | None = None,
) -> bool:
    """Fill `scale`, `zero_point` and `codes`. True after a NaN or an overflow."""
    if not x.size:
        return False
    layout = layout_of(x.shape, block)
    if importance is not None:
        failed = _search(x, importance, scale, zero_point, layout, grid)
    elif x.size > max(_LARGEST_SLAB * layout.slabs, _LEAST_SHARED_BLOCK * scale.size):
        failed = derive_all(*block_extremes(x, layout), target(scale), target(zero_point), grid)
    else:
        return _quantize_in_one_pass(x, scale, zero_point, codes, layout, grid)
    return failed or encode(x, scale, zero_point, codes, block, grid)


def quantize_affine(
    x: Array,
    row: CodeFormat,
    block: Shape,
    symmetric: bool,
    scale_dtype: np.dtype[Any],
    importance: Array | None = None,
    name: str = "x",
) -> AffineTensor:
    blocks, grid = grid_shape(x.shape, block), grid_of(row, symmetric)
    codes = np.empty(x.shape, row.dtype)
    scale, zero_point = np.empty(blocks, scale_dtype), np.empty(blocks, codes.dtype)
    if derive_and_encode(x, scale, zero_point, codes, block, grid, importance):
        _refuse(x, name, scale, block)
    return AffineTensor._unchecked(codes, scale, zero_point, row.name, block, None)


def dequantize_affine(q: AffineTensor, out: Array) -> bool:
    """Fill `out`. True if the values are too large for its type."""
    row = check_fields_fit(q)
    check_scales(q.scale)
    check_zero_points(q.zero_point, row)
    grid = grid_of(row)
    if q.group_index is None or not out.size:
        return decode(q.codes, q.scale, q.zero_point, out, q.block, grid, clamp=True)
    index = source(checked_group_index(q.group_index, q.shape, q.scale.shape))
    arrays = source(q.codes), source(q.scale), source(q.zero_point), target(out), index
    rows, groups = out.size // index.size, q.scale.shape[-1]
    return any(parallel_for(decode_regrouped, rows, *arrays, groups, grid, cost=index.size))
