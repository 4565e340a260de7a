"""Q3_K and Q6_K: sub-blocks of 16 with signed scales, which are themselves quantized."""

from nqk._kernels.blocks.fields import (
    NEGLIGIBLE,
    SCALE,
    SUB_SCALES,
    Scheme,
    linear_steps,
    nearest,
    row,
    row_like,
    set_half,
    set_row,
    side_by_side,
)
from nqk._kernels.blocks.statistics import signed_peak, sum_of_rows
from nqk._kernels.blocks.symmetric_search import (
    descend,
    first_gain,
    search_symmetric,
    symmetric_code,
)
from nqk._runtime.arithmetic import absolute, clip, convert, select
from nqk._runtime.jit import inline
from nqk._runtime.lanes import any_lane
from nqk._runtime.memory import Array, load_lanes, scratch, store
from nqk._runtime.vector import LANES, WIDE, Vector

_SUB = _COUNT = 16
_SIDE_BY_SIDE = WIDE // LANES


@inline
def _search_sub_blocks(x: Array, weights: Array, scales: Array, gains: Array, zero: int) -> None:
    for i in range(_COUNT):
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
def fit_q3(x: Array, weights: Array, fields: Array, scheme: Scheme) -> None:
    values, squares, levels = scratch(1024, x), scratch(1024, x), scratch(1024, x)
    scales, gains = scratch(256, x), scratch(256, x)
    for first in range(0, _COUNT, _SIDE_BY_SIDE):
        for i in range(first, first + _SIDE_BY_SIDE):
            set_row(gains, i, first_gain(signed_peak(x, i * _SUB, _SUB), scheme.zero))
        gain = load_lanes(WIDE, gains, first * LANES)
        side_by_side(x, first, _SUB, gain, values)
        for j in range(_SUB):
            set_row(squares, j, row_like(gain, values, j) * row_like(gain, values, j))
        scale = descend(values, squares, levels, _SUB, gain, -scheme.zero, scheme.zero - 1)
        store(scales, first * LANES, scale)
        for i in range(first, first + _SIDE_BY_SIDE):
            for j in range(_SUB):
                code = row(levels, j * _SIDE_BY_SIDE + i - first) + scheme.zero
                set_row(fields, i * _SUB + j, select(row(gains, i) == 0, 0, code))
    peak = signed_peak(scales, 0, _COUNT)
    _round_scales(scales, peak, peak == 0, 0, fields, scheme)
    _recode(x, fields, gains, True, scheme)


@inline
def fit_searched_q3(x: Array, weights: Array, fields: Array, scheme: Scheme) -> None:
    scales, gains, totals = scratch(256, x), scratch(256, x), scratch(256, x)
    _search_sub_blocks(x, weights, scales, gains, scheme.zero)
    for i in range(_COUNT):
        set_row(totals, i, sum_of_rows(weights, i * _SUB, _SUB))
    scale, gain = search_symmetric(scales, totals, 0, _COUNT, scheme.scale_zero)
    set_half(fields, SCALE, scale)
    for i in range(_COUNT):
        set_row(fields, SUB_SCALES + i, symmetric_code(row(scales, i), gain, scheme.scale_zero))
    _recode(x, fields, gains, False, scheme)


@inline
def fit_q6(x: Array, weights: Array, fields: Array, scheme: Scheme) -> None:
    scales, gains = scratch(256, x), scratch(256, x)
    _search_sub_blocks(x, weights, scales, gains, scheme.zero)
    peak = signed_peak(scales, 0, _COUNT)
    is_empty = absolute(peak) < NEGLIGIBLE
    _round_scales(scales, peak, is_empty, scheme.scale_zero, fields, scheme)
    for i in range(_COUNT):
        set_row(gains, i, select(is_empty, 0, row(gains, i)))
    _recode(x, fields, gains, False, scheme)
