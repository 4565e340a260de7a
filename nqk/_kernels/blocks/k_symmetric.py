"""Q3_K and Q6_K: sub-blocks of 16 with signed scales, which are themselves quantized.

This equals ggml's `quantize_row_q3_K_ref` and `_q6_K_ref`, and with importance their `_impl`.
"""

import numpy as np

from nqk._kernels.blocks.descent import descend, may_move
from nqk._kernels.blocks.fields import (
    NEGLIGIBLE,
    SCALE,
    SUB_SCALES,
    TILE,
    Scheme,
    linear_steps,
    nearest,
    nearest_integer,
    row,
    set_half,
    set_row,
)
from nqk._kernels.blocks.statistics import signed_peak, sum_of_rows
from nqk._kernels.blocks.symmetric_search import (
    first_gain,
    nearest_level,
    search_symmetric,
    symmetric_code,
)
from nqk._kernels.blocks.tiles import fetch
from nqk._kernels.division import quotient
from nqk._runtime.arithmetic import absolute, clip, convert, select, splat
from nqk._runtime.jit import inline
from nqk._runtime.lanes import any_lane, lane, mask_bits
from nqk._runtime.memory import Array, gather, scratch, store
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
def _recode(x: Array, fields: Array, gains: Array, scheme: Scheme) -> bool:
    """Take the codes from the scales as stored, or under a scale of 0 from the search's gain.

    True if there was such a scale.
    """
    has_zero = False
    for i in range(_COUNT):
        scale, _ = linear_steps(fields, i, scheme)
        inverse, is_zero = 1 / scale, scale == 0
        has_zero |= any_lane(is_zero)
        for at in range(i * _SUB, (i + 1) * _SUB):
            steps = quotient(row(x, at), scale, inverse)
            code = clip(nearest_integer(steps) + scheme.zero, 0, scheme.top)
            if any_lane(is_zero):
                own = symmetric_code(row(x, at), row(gains, i), scheme.zero)
                code = select(is_zero, convert(own, fields), code)
            set_row(fields, at, code)
    return has_zero


@inline
def _first_fit(x: Array, first: int, gain: Vector, zero: int) -> tuple[Vector, int]:
    """The scale that fits `gain`'s levels, and a bit for each lane in which a level might move."""
    levels = scratch(256, x)
    of_product = of_square = splat(0, x)
    for j in range(_SUB):
        value = row(x, first + j)
        level = nearest_level(gain * value, zero, False)
        set_row(levels, j, level)
        of_product += value * value * value * level
        of_square += value * value * level * level
    moves = 0  # bits, since AVX2 would squeeze a mask into bytes at each step
    for j in range(_SUB):
        value, level = row(x, first + j), row(levels, j)
        moves |= mask_bits(
            may_move(value, value * value, level, of_product, of_square, -zero, zero - 1)
        )
    # Under a negative gain every product is negative, and ggml then moves nothing.
    return select(of_square > 0, of_product / of_square, 0), moves & mask_bits(gain > 0)


@inline
def _descend_listed(
    x: Array, places: Array, searches: int, gains: Array, scales: Array, levels: Array, zero: int
) -> None:
    """Improve the sub-blocks whose `places` in `scales` are listed, 16 for each search."""
    values, squares, results = scratch(TILE, x), scratch(TILE, x), scratch(256, x)
    for search in range(searches):
        place = row(places, search)
        set_row(results, search, gather(gains, 0, place))
        for j in range(_SUB):
            value = gather(x, j * LANES, (place & -LANES) * _SUB + (place & LANES - 1))
            set_row(values, j * searches + search, value)
            set_row(squares, j * searches + search, value * value)
    descend(values, squares, levels, results, searches, _SUB, -zero, zero - 1)
    for listed in range(searches * LANES):
        scales[places[listed]] = results[listed]


@inline
def fit_q3(x: Array, weights: Array, fields: Array, scheme: Scheme, upcoming: Array) -> None:
    """Most sub-blocks never move a level, so only the others are gathered to descend."""
    scales, gains, levels = scratch(256, x), scratch(256, x), scratch(TILE, x)
    places, count = scratch(272, np.int32), 0
    for i in range(_COUNT):
        fetch(upcoming, i * _SUB * LANES, _SUB * LANES)
        gain = first_gain(signed_peak(x, i * _SUB, _SUB), scheme.zero)
        scale, restless = _first_fit(x, i * _SUB, gain, scheme.zero)
        set_row(gains, i, gain)
        set_row(scales, i, scale)
        for block in range(LANES):
            places[np.uint64(count)] = i * LANES + block
            count += restless >> block & 1
    store(places, count, splat(places[0], places))  # fills the last search
    searches = (count + LANES - 1) // LANES
    _descend_listed(x, places, searches, gains, scales, levels, scheme.zero)
    peak = signed_peak(scales, 0, _COUNT)
    _round_scales(scales, peak, peak == 0, 0, fields, scheme)
    for listed in range(count if _recode(x, fields, gains, scheme) else 0):
        i, block = divmod(int(places[listed]), LANES)
        if lane(linear_steps(fields, i, scheme)[0], block) == 0:
            for j in range(_SUB):
                level = levels[j * searches * LANES + listed]
                fields[(i * _SUB + j) * LANES + block] = level + scheme.zero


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
    _recode(x, fields, gains, scheme)


@inline
def fit_q6(x: Array, weights: Array, fields: Array, scheme: Scheme, upcoming: Array) -> None:
    scales, gains = scratch(256, x), scratch(256, x)
    _search_sub_blocks(x, weights, scales, gains, scheme.zero, upcoming)
    peak = signed_peak(scales, 0, _COUNT)
    is_empty = absolute(peak) < NEGLIGIBLE
    _round_scales(scales, peak, is_empty, scheme.scale_zero, fields, scheme)
    for i in range(_COUNT):
        set_row(gains, i, select(is_empty, 0, row(gains, i)))
    _recode(x, fields, gains, scheme)
