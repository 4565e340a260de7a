"""Running the affine kernels over a whole tensor."""

import functools
import math
from typing import Any, NoReturn

import numpy as np

from nqk._api.arrays import (
    FLOAT16,
    Array,
    clean,
    first_index,
    is_clean,
    source,
    target,
    working_type,
)
from nqk._api.blocks import Shape, grid_shape
from nqk._api.encodings import CodeFormat, grid_of
from nqk._api.layouts import Layout, layout_of, merged_axes
from nqk._api.microscaling import widened_scales
from nqk._api.output import Output
from nqk._api.parameters import check_scales, check_zero_points
from nqk._api.reorder import copy_bits, memory_order
from nqk._api.results import AffineTensor, check_fields_fit, checked_group_index
from nqk._api.scale_search import LARGEST_SMALL_BLOCK, search_large, search_small
from nqk._api.values import refuse_non_finite
from nqk._errors import QuantizationError
from nqk._kernels.affine import decode_range, decode_regrouped, decode_tiles, encode_range
from nqk._kernels.affine_derive import derive_all, quantize_slabs, scan_range
from nqk._kernels.grids import Grid
from nqk._runtime.memory import CACHE_LINE
from nqk._runtime.parallel import get_num_threads, parallel_for

_BATCH_ELEMENTS = 4096  # what stays in the first cache between the scan and the encoding
_LARGEST_SLAB = 1 << 19  # a larger one would leave the cache, and be too much for one thread
_LEAST_SHARED_BLOCK = 1024  # from here on, every range can afford extremes for all the blocks
_LEAST_STRIP = 1024  # neighbouring elements, for the memory to stream
_SLABS_FOR_A_THREAD = 8
_BAND_ELEMENTS, _LEAST_BAND_ROWS = 1 << 22, 256


def encode(
    x: Array, scale: Array, zero_point: Array, codes: Array, block: Shape, grid: Grid
) -> bool:
    """Fill `codes`. True if `x` holds a NaN."""
    if not x.size:
        return False
    arguments = source(x), source(scale), source(zero_point), target(codes)
    guide = layout_of(x.shape, block).guide
    return any(parallel_for(encode_range, x.size, *arguments, guide, grid, multiple=CACHE_LINE))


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
    layout = layout_of(codes.shape, block)
    kernel = decode_tiles if layout.pattern else decode_range
    return any(
        parallel_for(kernel, out.size, *arguments, layout.guide, grid, clamp, multiple=CACHE_LINE)
    )


def arranged(
    given: Array, scale: Array, zero_point: Array, output: Output, block: Shape
) -> tuple[Array, Array, Array, Array, Shape]:
    """Clean arguments for `encode` or `decode`, in the memory order of the floats."""
    if order := output.reorder_for(given):
        blocks = grid_shape(given.shape, block)
        scale, zero_point = (
            clean(a.reshape(blocks).transpose(order)) if a.size > 1 else a
            for a in (scale, zero_point)
        )
        given, block = given.transpose(order), tuple(block[axis] for axis in order)
    return clean(given), scale, zero_point, output.buffer, block


def _quantize_in_one_pass(
    x: Array,
    scale: Array,
    zero_point: Array,
    codes: Array,
    layout: Layout,
    grid: Grid,
    layers: int = 1,
) -> bool:
    """`x` is `layers` tensors of this layout, which share their blocks."""
    slab_size = x.size // layers // layout.slabs
    wanted = layout.pattern.size if layout.pattern else max(_BATCH_ELEMENTS // layers, _LEAST_STRIP)
    batch = min(max(wanted // slab_size, 1), layout.slabs)
    arrays = source(x), target(scale), target(zero_point), target(codes)

    def run(start: int, stop: int) -> bool:
        extremes = np.empty((2, batch * layout.slab_blocks), working_type(x))
        return quantize_slabs(
            *arrays, layout.guide, layout.table, grid, extremes,
            layout.slab_blocks, layers, start, stop,
        )  # fmt: skip

    return any(parallel_for(run, layout.slabs, cost=slab_size * layers, multiple=batch))


def _quantize_in_strips(
    x: Array, scale: Array, zero_point: Array, codes: Array, block: Shape, grid: Grid
) -> bool:
    """For slabs that are too few and too large to share out: each is cut along its later axes."""
    lengths, sizes = merged_axes(x.shape, block)
    cut = next(axis for axis, size in enumerate(sizes) if size > 1)
    layout, height = layout_of(lengths[cut + 1 :], sizes[cut + 1 :]), sizes[cut]
    x, codes = (a.reshape(-1, lengths[cut], math.prod(lengths[cut + 1 :])) for a in (x, codes))
    blocks, failed = layout.slabs * layout.slab_blocks, False
    for slab, (outer, band) in enumerate(np.ndindex(len(x), -(-lengths[cut] // height))):
        values, written = (a[outer, band * height : (band + 1) * height] for a in (x, codes))
        scales = scale.reshape(-1, blocks)[slab]
        # A host may have one fixed zero point for all.
        zeros = zero_point if zero_point.size == 1 else zero_point.reshape(-1, blocks)[slab]
        failed |= _quantize_in_one_pass(values, scales, zeros, written, layout, grid, len(values))
    return failed


def block_extremes(x: Array, layout: Layout) -> tuple[Array, Array]:
    """The least and greatest values of a few large blocks."""

    def scan(start: int, stop: int) -> tuple[Array, Array]:
        count, dtype = layout.slabs * layout.slab_blocks, working_type(x)
        least, greatest = np.full(count, np.inf, dtype), np.full(count, -np.inf, dtype)
        scan_range(source(x), layout.guide, least, greatest, start, stop)
        return least, greatest

    # At most 16 ranges, so that their extremes stay small beside the codes.
    multiple = max(x.size // (16 * CACHE_LINE), 1) * CACHE_LINE
    lows, highs = zip(*parallel_for(scan, x.size, multiple=multiple), strict=True)
    return functools.reduce(np.minimum, lows), functools.reduce(np.maximum, highs)


def _derive_large_blocks(
    x: Array, scale: Array, zero_point: Array, block: Shape, grid: Grid, importance: Array | None
) -> bool:
    extremes = block_extremes(x, layout_of(x.shape, block))
    failed = derive_all(*extremes, target(scale), target(zero_point), grid)
    if importance is not None and not failed:
        search_large(x, importance, extremes, scale, zero_point, block, grid)
    return failed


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
    has_large_slabs = x.size > _LARGEST_SLAB * layout.slabs
    if importance is not None and math.prod(block) <= LARGEST_SMALL_BLOCK:
        failed = search_small(x, importance, scale, zero_point, block, grid)
    elif importance is not None or (has_large_slabs and x.size > _LEAST_SHARED_BLOCK * scale.size):
        failed = _derive_large_blocks(x, scale, zero_point, block, grid, importance)
    elif has_large_slabs and layout.slabs < _SLABS_FOR_A_THREAD * get_num_threads():
        return _quantize_in_strips(x, scale, zero_point, codes, block, grid)
    else:
        return _quantize_in_one_pass(x, scale, zero_point, codes, layout, grid)
    return failed or encode(x, scale, zero_point, codes, block, grid)


def _quantize_in_bands(
    x: Array, scale: Array, zero_point: Array, codes: Array, block: Shape, grid: Grid
) -> bool:
    """For a transposed `x`. Codes are smaller than floats, so they move, while in the cache."""
    order = memory_order(x)
    x, scale, zero_point, codes = (a.transpose(order) for a in (x, scale, zero_point, codes))
    block, failed = tuple(block[axis] for axis in order), False
    count = -(-max(_BAND_ELEMENTS // x[0].size, _LEAST_BAND_ROWS) // block[0])
    scales, zeros = (np.empty(a.shape, a.dtype) for a in (scale, zero_point))
    room = np.empty(codes[: count * block[0]].shape, codes.dtype)
    for first in range(0, len(scale), count):
        blocks = slice(first, first + count)
        rows = slice(blocks.start * block[0], blocks.stop * block[0])
        values, band = clean(x[rows]), room[: len(codes[rows])]
        failed |= derive_and_encode(values, scales[blocks], zeros[blocks], band, block, grid)
        copy_bits(codes[rows], band)
    copy_bits(scale, scales)
    copy_bits(zero_point, zeros)
    return failed


def quantize_affine(
    x: Array,
    row: CodeFormat,
    block: Shape,
    symmetric: bool,
    scale_dtype: np.dtype[Any],
    importance: Array | None = None,
    name: str = "x",
) -> AffineTensor:
    """`x` may be in any memory order."""
    blocks, codes = grid_shape(x.shape, block), np.empty(x.shape, row.dtype)
    scale, zero_point = np.empty(blocks, scale_dtype), np.empty(blocks, codes.dtype)
    arguments = scale, zero_point, codes, block, grid_of(row, symmetric)
    if importance is None and not is_clean(x) and is_clean(x.transpose(memory_order(x))):
        failed = _quantize_in_bands(x, *arguments)
    else:
        failed = derive_and_encode(clean(x), *arguments, importance)
    if failed:
        _refuse(clean(x), name, scale, block)
    return AffineTensor._unchecked(codes, scale, zero_point, row.name, block, None)


def dequantize_affine(q: AffineTensor, output: Output) -> bool:
    """Fill `output`. True if the values are too large for its type."""
    row, out = check_fields_fit(q), output.buffer
    scale = widened_scales(q.scale, q.global_scale) if q.scale.itemsize == 1 else q.scale
    check_scales(scale)
    check_zero_points(q.zero_point, row)
    grid = grid_of(row)
    if q.group_index is None or not out.size:
        return decode(*arranged(q.codes, scale, q.zero_point, output, q.block), grid, clamp=True)
    index = source(checked_group_index(q.group_index, q.shape, q.scale.shape))
    arrays = source(q.codes), source(scale), source(q.zero_point), target(out), index
    rows, groups = out.size // index.size, q.scale.shape[-1]
    return any(parallel_for(decode_regrouped, rows, *arrays, groups, grid, cost=index.size))
