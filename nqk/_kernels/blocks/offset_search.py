"""The search for a scale and a minimum: Q2_K, Q4_K and Q5_K, and Q4_1 and Q5_1 with importance."""

from typing import NamedTuple

import numpy as np

from nqk._kernels.blocks.fields import (
    MINIMUM,
    SCALE,
    Scheme,
    nearest,
    row,
    row_like,
    set_half,
    set_row,
)
from nqk._kernels.blocks.tiles import fetch
from nqk._runtime.arithmetic import (
    absolute,
    bitcast,
    clip,
    maximum,
    minimum,
    round_half_even,
    select,
    splat,
)
from nqk._runtime.jit import inline
from nqk._runtime.lanes import any_lane
from nqk._runtime.memory import Array, scratch
from nqk._runtime.vector import LANES, Vector


class Sweep(NamedTuple):
    """Candidates spread the range over `top + first + k * step` codes, for `k` from 0."""

    first: float
    step: float
    candidates: int
    squared: bool = True
    """Whether errors are squared, or only made positive."""


WITH_IMPORTANCE = Sweep(-0.9, 0.05, 37)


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
def _moments(
    x: Array, weights: Array, codes: Array, gain: Vector, low: Vector, scheme: Scheme, wraps: bool
) -> tuple[Vector, Vector, Vector]:
    """Fill `codes`, and sum the weighted code, its square, and its product with the value."""
    of_code = of_square = of_product = splat(0, low)
    top = bitcast(splat(scheme.top, low), np.int32)
    for i in range(scheme.sub):
        value = row_like(low, x, i)
        steps = gain * (value - low)
        code = nearest(steps) if wraps else round_half_even(steps)
        # As integers, floats above zero keep their order, and more of the CPU's units can clamp.
        code = bitcast(clip(bitcast(code, np.int32), 0, top), x)
        set_row(codes, i, code)
        weighted = row_like(low, weights, i) * code
        of_code += weighted
        of_square += weighted * code
        of_product += weighted * value
    return of_code, of_square, of_product


@inline
def search_offset(
    x: Array, weights: Array, like: Vector, scheme: Scheme, sweep: Sweep
) -> tuple[Vector, Vector, Vector, Vector]:
    """A sub-block's best `(scale, low)`, and the `(gain, origin)` that gave the codes they fit.

    Each candidate's codes get a least-squares line, and the next starts from the best low so far.
    Rows have as many lanes as `like`.
    """
    codes = scratch(1024, x)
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
    _moments(x, weights, codes, gain, low, scheme, True)
    best = select(is_flat, -1, _error(x, weights, codes, scale, low, scheme, sweep))
    for k in range(sweep.candidates):
        spread = splat(sweep.step, like) * k + sweep.first + scheme.top
        tried = spread / (greatest - low)
        # Only when the low has crept up to the greatest value can a quotient grow enough to wrap.
        is_safe = absolute(greatest - low) * 2**15 > maximum(absolute(least - low), 2**-100)
        if any_lane(~(is_safe | is_flat)):
            moments = _moments(x, weights, codes, tried, low, scheme, True)
        else:
            moments = _moments(x, weights, codes, tried, low, scheme, False)
        of_code, of_square, of_product = moments
        determinant = of_weight * of_square - of_code * of_code
        intercept = (of_square * of_value - of_code * of_product) / determinant
        is_positive = intercept > 0
        slope = select(is_positive, of_product, of_weight * of_product - of_value * of_code)
        slope /= select(is_positive, of_square, determinant)
        intercept = select(is_positive, 0, intercept)
        error = _error(x, weights, codes, slope, intercept, scheme, sweep)
        wins = (determinant > 0) & (error < best)
        best, scale = select(wins, error, best), select(wins, slope, scale)
        gain, origin = select(wins, tried, gain), select(wins, low, origin)
        low = select(wins, intercept, low)
    return scale, low, gain, origin


@inline
def fit_searched_range(
    x: Array, weights: Array, fields: Array, scheme: Scheme, upcoming: Array
) -> None:
    fetch(upcoming, 0, scheme.size * LANES)
    scale, low, gain, origin = search_offset(x, weights, row(x, 0), scheme, WITH_IMPORTANCE)
    set_half(fields, SCALE, scale)
    set_half(fields, MINIMUM, low)
    for i in range(scheme.size):
        set_row(fields, i, clip(nearest(gain * (row(x, i) - origin)), 0, scheme.top))
