"""Q2_K, Q4_K and Q5_K: each sub-block's scale and minimum are themselves quantized.

This equals ggml's `quantize_row_q4_K_ref`, with importance its `_impl`, and their like.
"""

from collections.abc import Callable

import numpy as np

from nqk._kernels.blocks.fields import (
    MINIMUM,
    SCALE,
    SUB_MINIMUMS,
    SUB_SCALES,
    Scheme,
    linear_steps,
    nearest,
    nearest_integer,
    row,
    set_half,
    set_row,
    side_by_side,
)
from nqk._kernels.blocks.offset_search import Sweep, search_offset
from nqk._kernels.blocks.statistics import sum_of_rows
from nqk._kernels.blocks.symmetric_search import search_positive
from nqk._kernels.division import quotient
from nqk._runtime.arithmetic import clip, convert, maximum, minimum, select, splat
from nqk._runtime.jit import inline
from nqk._runtime.lanes import any_lane
from nqk._runtime.memory import Array, load_lanes, scratch, store
from nqk._runtime.vector import LANES, PAIR, WIDE, Vector

_SEARCHES = max(PAIR, WIDE)  # run side by side


@inline
def round_scales(values: Array, totals: Array, levels: Array, count: int, top: int) -> Vector:
    """The greatest value takes the top level. The arguments are those of `search_positive`."""
    greatest = splat(0, values)
    for i in range(count):
        greatest = maximum(row(values, i), greatest)
    gain = select(greatest > 0, top / greatest, 0)
    for i in range(count):
        set_row(levels, i, nearest(gain * row(values, i)))
    return greatest / top


@inline
def _settle(fields: Array, scheme: Scheme, is_clamped: bool) -> None:
    """Make each sub-block's scale and minimum what a reader will find.

    A fit that only rounding noise decides can be negative. ggml keeps its low byte, whose spare
    bits it either clamps away or lets run into the field next door.
    """
    for i in range(scheme.size // scheme.sub):
        scale, low = row(fields, SUB_SCALES + i) & 255, row(fields, SUB_MINIMUMS + i) & 255
        if scheme.scale_top == 15:
            low |= scale >> 4
        elif is_clamped:
            scale, low = minimum(scale, 63), minimum(low, 63)
        elif i < 4:
            for first, level in ((SUB_SCALES, scale), (SUB_MINIMUMS, low)):
                set_row(fields, first + i + 4, row(fields, first + i + 4) | (level >> 6) << 4)
        set_row(fields, SUB_SCALES + i, scale & scheme.scale_top)
        set_row(fields, SUB_MINIMUMS + i, low & scheme.scale_top)


@inline
def _recode(x: Array, fields: Array, i: int, gain: Vector, origin: Vector, scheme: Scheme) -> None:
    """Take the codes from the scale as stored. Under a scale of 0 the search's own stay."""
    scale, offset = linear_steps(fields, i, scheme)
    inverse, has_zero = 1 / scale, any_lane(scale == 0)
    for at in range(i * scheme.sub, (i + 1) * scheme.sub):
        steps = quotient(row(x, at) + offset, scale, inverse)
        if has_zero:
            steps = select(scale == 0, gain * (row(x, at) - origin), steps)
        set_row(fields, at, clip(nearest_integer(steps), 0, scheme.top))


def offset_fit(sweep: Sweep, *, is_searched: bool, is_clamped: bool = True) -> Callable[..., None]:
    """A fit whose sub-block scales are searched for too, or only rounded."""
    quantize_scales = search_positive if is_searched else round_scales

    def fit(x: Array, weights: Array, fields: Array, scheme: Scheme, upcoming: Array) -> None:
        count = scheme.size // scheme.sub
        found, totals, levels = scratch(512, x), scratch(256, x), scratch(256, x)
        gains, origins = scratch(256, x), scratch(256, x)
        values, weighing = scratch(2048, x), scratch(2048, x)
        like = load_lanes(_SEARCHES, x, 0)
        for i in range(0, count, _SEARCHES // LANES):
            side_by_side(x, i, scheme.sub, like, values)
            side_by_side(weights, i, scheme.sub, like, weighing)
            scale, low, gain, origin = search_offset(
                values, weighing, like, scheme, sweep, upcoming, i * scheme.sub * LANES
            )
            store(found, i * LANES, scale)
            store(found, (16 + i) * LANES, -low)
            store(gains, i * LANES, gain)
            store(origins, i * LANES, origin)
        for i in range(count if is_searched else 0):
            set_row(totals, i, sum_of_rows(weights, i * scheme.sub, scheme.sub))
        for kind in range(2):
            unit = quantize_scales(found[kind * 256 :], totals, levels, count, scheme.scale_top)
            set_half(fields, MINIMUM if kind else SCALE, unit)
            for i in range(count):
                first = SUB_MINIMUMS if kind else SUB_SCALES
                set_row(fields, first + i, convert(row(levels, i), np.int32))
        _settle(fields, scheme, is_clamped)
        for i in range(count):
            _recode(x, fields, i, row(gains, i), row(origins, i), scheme)

    return inline(fit)
