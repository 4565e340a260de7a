"""Q3_K and Q6_K: sub-blocks of 16 with signed scales, which are themselves quantized."""

from nqk._kernels.blocks.descent import descend
from nqk._kernels.blocks.fields import (
    NEGLIGIBLE,
    SCALE,
    SUB_SCALES,
    TILE,
    Scheme,
    linear_steps,
    nearest,
    row,
    set_half,
    set_row,
)
from nqk._kernels.blocks.statistics import signed_peak, sum_of_rows
from nqk._kernels.blocks.symmetric_search import (
    first_gain,
    search_symmetric,
    symmetric_code,
)
from nqk._kernels.blocks.tiles import fetch
from nqk._runtime.arithmetic import absolute, clip, convert, select
from nqk._runtime.jit import inline
from nqk._runtime.lanes import any_lane
from nqk._runtime.memory import Array, scratch
from nqk._runtime.vector import LANES, Vector

_SUB = _COUNT = 16


@inline
def _search_sub_blocks(
    x: Array, weights: Array, scales: Array, gains: Array, zero: int, upcoming: Array
) -> None:
    for i in range(_COUNT):
        fetch(upcoming, i * _SUB * LANES, _SUB * LANES)
        scale, gain = search_symmetric(x, weights, i * _SUB, _SUB, zero)
        set_row(scales, i, scale)
        set_row(gains, i, gain)


@inline
def _round_scales(
    scales: Array, peak: Vector, is_empty: Vector, empty_level: int, fields: Array, scheme: Scheme
) -> None:
    """The peak takes the lowest level."""
    zero = scheme.scale_zero
    gain = -zero / peak
    set_half(fields, SCALE, select(is_empty, 0, 1 / gain))
    for i in range(_COUNT):
        level = clip(nearest(gain * row(scales, i)), -zero, zero - 1) + zero
        set_row(fields, SUB_SCALES + i, select(is_empty, empty_level, level))


@inline
def _recode(x: Array, fields: Array, gains: Array, has_codes: bool, scheme: Scheme) -> None:
    """Take the codes from the scales as stored.

    Under a scale of 0 the search's own stay: those in `fields` if it `has_codes`, or its gain's.
    """
    for i in range(_COUNT):
        scale, _ = linear_steps(fields, i, scheme)
        is_zero = scale == 0
        for at in range(i * _SUB, (i + 1) * _SUB):
            code = clip(convert(nearest(row(x, at) / scale), fields) + scheme.zero, 0, scheme.top)
            if has_codes:
                code = select(is_zero, row(fields, at), code)
            elif any_lane(is_zero):
                own = symmetric_code(row(x, at), row(gains, i), scheme.zero)
                code = select(is_zero, convert(own, fields), code)
            set_row(fields, at, code)


@inline
def fit_q3(x: Array, weights: Array, fields: Array, scheme: Scheme, upcoming: Array) -> None:
    values, levels = scratch(TILE, x), scratch(TILE, x)
    scales, gains = scratch(256, x), scratch(256, x)
    for i in range(_COUNT):
        fetch(upcoming, i * _SUB * LANES, _SUB * LANES)
        gain = first_gain(signed_peak(x, i * _SUB, _SUB), scheme.zero)
        set_row(gains, i, gain)
        set_row(scales, i, gain)
        for j in range(_SUB):
            value = row(x, i * _SUB + j)
            set_row(values, j * _COUNT + i, value)
            set_row(weights, j * _COUNT + i, value * value)
    descend(values, weights, levels, scales, _COUNT, _SUB, -scheme.zero, scheme.zero - 1)
    peak = signed_peak(scales, 0, _COUNT)
    _round_scales(scales, peak, peak == 0, 0, fields, scheme)
    for i in range(_COUNT):
        if any_lane(linear_steps(fields, i, scheme)[0] == 0):
            for j in range(_SUB):
                code = row(levels, j * _COUNT + i) + scheme.zero
                set_row(fields, i * _SUB + j, select(row(gains, i) == 0, 0, code))
    _recode(x, fields, gains, True, scheme)


@inline
def fit_searched_q3(
    x: Array, weights: Array, fields: Array, scheme: Scheme, upcoming: Array
) -> None:
    scales, gains, totals = scratch(256, x), scratch(256, x), scratch(256, x)
    _search_sub_blocks(x, weights, scales, gains, scheme.zero, upcoming)
    for i in range(_COUNT):
        set_row(totals, i, sum_of_rows(weights, i * _SUB, _SUB))
    scale, gain = search_symmetric(scales, totals, 0, _COUNT, scheme.scale_zero)
    set_half(fields, SCALE, scale)
    for i in range(_COUNT):
        set_row(fields, SUB_SCALES + i, symmetric_code(row(scales, i), gain, scheme.scale_zero))
    _recode(x, fields, gains, False, scheme)


@inline
def fit_q6(x: Array, weights: Array, fields: Array, scheme: Scheme, upcoming: Array) -> None:
    scales, gains = scratch(256, x), scratch(256, x)
    _search_sub_blocks(x, weights, scales, gains, scheme.zero, upcoming)
    peak = signed_peak(scales, 0, _COUNT)
    is_empty = absolute(peak) < NEGLIGIBLE
    _round_scales(scales, peak, is_empty, scheme.scale_zero, fields, scheme)
    for i in range(_COUNT):
        set_row(gains, i, select(is_empty, 0, row(gains, i)))
    _recode(x, fields, gains, False, scheme)
