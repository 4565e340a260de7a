"""Q2_K, Q4_K and Q5_K: each sub-block's scale and minimum are themselves quantized."""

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
    row,
    set_half,
    set_row,
)
from nqk._kernels.blocks.offset_search import Sweep, search_offset
from nqk._kernels.blocks.statistics import sum_of_rows
from nqk._kernels.blocks.symmetric_search import search_positive
from nqk._runtime.arithmetic import clip, convert, maximum, minimum, select, splat
from nqk._runtime.jit import inline
from nqk._runtime.memory import Array, scratch
from nqk._runtime.vector import LANES, Vector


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


def offset_fit(sweep: Sweep, *, is_searched: bool, is_clamped: bool = True) -> Callable[..., None]:
    """A fit whose sub-block scales are searched for too, or only rounded."""
    quantize_scales = search_positive if is_searched else round_scales

    def fit(x: Array, weights: Array, fields: Array, scheme: Scheme) -> None:
        count = scheme.size // scheme.sub
        found, totals, levels = scratch(512, x), scratch(256, x), scratch(256, x)
        gains, origins = scratch(256, x), scratch(256, x)
        for i in range(count):
            scale, low, gain, origin = search_offset(x, weights, i * scheme.sub, scheme, sweep)
            set_row(found, i, scale)
            set_row(found, 16 + i, -low)
            set_row(gains, i, gain)
            set_row(origins, i, origin)
            if is_searched:
                set_row(totals, i, sum_of_rows(weights, i * scheme.sub, scheme.sub))
        for kind in range(2):
            values = found[kind * 16 * LANES :]
            scale = quantize_scales(values, totals, levels, count, scheme.scale_top)
            set_half(fields, MINIMUM if kind else SCALE, scale)
            for i in range(count):
                first = SUB_MINIMUMS if kind else SUB_SCALES
                set_row(fields, first + i, convert(row(levels, i), np.int32))
        _settle(fields, scheme, is_clamped)
        for i in range(count):
            scale, offset = linear_steps(fields, i, scheme)
            gain, origin = row(gains, i), row(origins, i)
            for at in range(i * scheme.sub, (i + 1) * scheme.sub):
                value = row(x, at)
                # Under a scale of 0 the search's own codes stay.
                steps = select(scale == 0, gain * (value - origin), (value + offset) / scale)
                set_row(fields, at, clip(nearest(steps), 0, scheme.top))

    return inline(fit)
