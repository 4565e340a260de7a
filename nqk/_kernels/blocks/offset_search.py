"""The search for a scale and a minimum: Q2_K, Q4_K and Q5_K, and Q4_1 and Q5_1 with importance.

This equals ggml's `make_qkx2_quants`, and with importance `make_qkx3_quants`.
"""

from typing import NamedTuple

import numpy as np

from nqk._kernels.blocks.fields import (
    MINIMUM,
    SCALE,
    Scheme,
    by_nearest,
    nearest,
    row,
    row_like,
    set_half,
    set_row,
)
from nqk._kernels.blocks.tiles import fetch
from nqk._runtime import target
from nqk._runtime.arithmetic import (
    absolute,
    bitcast,
    ceil,
    clip,
    maximum,
    minimum,
    round_half_even,
    select,
    splat,
)
from nqk._runtime.jit import inline
from nqk._runtime.lanes import any_lane, lane_count
from nqk._runtime.memory import Array, scratch
from nqk._runtime.vector import Vector


class Sweep(NamedTuple):
    """Candidates spread the range over `top + first + k * step` codes, for `k` from 0."""

    first: float
    step: float
    candidates: int
    squared: bool = True
    """Whether errors are squared, or only made positive."""
    skips: bool = False
    """Whether to pass over candidates that repeat the last one's codes. It pays with 2 bits."""


WITH_IMPORTANCE = Sweep(-0.9, 0.05, 37)

_STEPS_BELOW = 3  # how far under the lowest code the tables reach
_two_bits = by_nearest(lambda code: min(max(code, 0), 3), -_STEPS_BELOW, 4)
_four_bits = by_nearest(lambda code: min(max(code, 0), 15), -_STEPS_BELOW, 16)
# One over the steps at which a 2-bit code would rise.
_inverse_limit = by_nearest(lambda code: (0 <= code < 3) / (code + 0.5), -_STEPS_BELOW, 4)


@inline
def _error(
    x: Array, weights: Array, codes: Array, scale: Vector, low: Vector, scheme: Scheme, sweep: Sweep
) -> Vector:
    total = splat(0, low)
    for i in range(scheme.sub):
        miss = scale * row_like(low, codes, i) + low - row_like(low, x, i)
        total += row_like(low, weights, i) * (miss * miss if sweep.squared else absolute(miss))
    return total


@inline
def _code(steps: Vector, top: int, is_near: bool) -> Vector:
    """The nearest code. If `is_near`, the steps lie within the tables."""
    if is_near and top == 3 and target.HAS_AVX2:
        return _two_bits(steps)
    if is_near and top == 15 and target.HAS_AVX512:
        return _four_bits(steps)
    code = round_half_even(steps) if is_near else nearest(steps)
    # As integers, floats above zero keep their order, and more of the CPU's units can clamp.
    return bitcast(clip(bitcast(code, np.int32), 0, bitcast(splat(top, steps), np.int32)), steps)


@inline
def _moments(
    x: Array, weights: Array, codes: Array, gain: Vector, low: Vector, scheme: Scheme, is_near: bool
) -> tuple[Vector, Vector, Vector, Vector]:
    """Fill `codes`, and sum the weighted code, its square, and its product with the value.

    Last comes the greatest share of the way that a value has gone to its next code.
    """
    of_code = of_square = of_product = splat(0, low)
    share = splat(0 if is_near else 1, low)
    for i in range(scheme.sub):
        value = row_like(low, x, i)
        steps = gain * (value - low)
        code = _code(steps, scheme.top, is_near)
        if is_near:
            share = maximum(steps * _inverse_limit(steps), share)
        set_row(codes, i, code)
        weighted = row_like(low, weights, i) * code
        of_code += weighted
        of_square += weighted * code
        of_product += weighted * value
    return of_code, of_square, of_product, share


@inline
def search_offset(
    x: Array, weights: Array, like: Vector, scheme: Scheme, sweep: Sweep, upcoming: Array, at: int
) -> tuple[Vector, Vector, Vector, Vector]:
    """A sub-block's best `(scale, low)`, and the `(gain, origin)` that gave the codes they fit.

    Each candidate's codes get a least-squares line, and the next starts from the best low so far.
    Rows have as many lanes as `like`. Meanwhile as many elements are fetched from `upcoming[at]`.
    """
    codes = scratch(2048, x)
    least = greatest = row_like(like, x, 0)
    of_weight = of_value = splat(-0.0, like)  # adds nothing, not even a sign
    for i in range(scheme.sub):
        value, weight = row_like(like, x, i), row_like(like, weights, i)
        least, greatest = minimum(value, least), maximum(value, greatest)
        of_weight, of_value = of_weight + weight, of_value + weight * value
    low = origin = minimum(0, least)
    is_flat = greatest == low
    gain = select(is_flat, 0, scheme.top / (greatest - low))
    scale = select(is_flat, 0, 1 / gain)
    _moments(x, weights, codes, gain, low, scheme, False)
    best = select(is_flat, -1, _error(x, weights, codes, scale, low, scheme, sweep))
    k = splat(0, like)
    portion = scheme.sub * lane_count(like) // 16
    for turn in range(sweep.candidates):
        if turn < 16:
            fetch(upcoming, at + turn * portion, portion)
        spread, span = k * sweep.step + sweep.first + scheme.top, greatest - low
        tried = spread / span
        # The low end can creep up, until a quotient grows so large that it wraps.
        is_near = (span > 2**-100) & ((low - least) * tried < _STEPS_BELOW)
        if any_lane(~(is_near | is_flat)):
            moments = _moments(x, weights, codes, tried, low, scheme, False)
        else:
            moments = _moments(x, weights, codes, tried, low, scheme, True)
        of_code, of_square, of_product, share = moments
        determinant = of_weight * of_square - of_code * of_code
        intercept = (of_square * of_value - of_code * of_product) / determinant
        is_positive = intercept > 0
        slope = select(is_positive, of_product, of_weight * of_product - of_value * of_code)
        slope /= select(is_positive, of_square, determinant)
        intercept = select(is_positive, 0, intercept)
        error = _error(x, weights, codes, slope, intercept, scheme, sweep)
        wins = (determinant > 0) & (error < best)
        if sweep.skips:
            wins &= k < sweep.candidates
        best, scale = select(wins, error, best), select(wins, slope, scale)
        gain, origin = select(wins, tried, gain), select(wins, low, origin)
        low, k = select(wins, intercept, low), k + 1
        if sweep.skips:  # after a loss, to just before the spread at which a code rises
            rise = (spread / share * (1 - 2**-16) - (scheme.top + sweep.first)) * (1 / sweep.step)
            k = select(wins, k, maximum(ceil(rise), k))
            if not any_lane((k < sweep.candidates) & ~is_flat):
                break
            k = minimum(k, sweep.candidates)
    return scale, low, gain, origin


@inline
def fit_searched_range(
    x: Array, weights: Array, fields: Array, scheme: Scheme, upcoming: Array
) -> None:
    scale, low, gain, origin = search_offset(
        x, weights, row(x, 0), scheme, WITH_IMPORTANCE, upcoming, 0
    )
    set_half(fields, SCALE, scale)
    set_half(fields, MINIMUM, low)
    for i in range(scheme.size):
        set_row(fields, i, clip(nearest(gain * (row(x, i) - origin)), 0, scheme.top))
