"""The searches for a scale alone, on evenly spaced codes.

This equals ggml's `make_qx_quants` and `make_qp_quants`.
"""

import numpy as np

from nqk._kernels.blocks.descent import descend
from nqk._kernels.blocks.fields import (
    NEGLIGIBLE,
    SCALE,
    Scheme,
    by_nearest,
    low_byte,
    nearest,
    row,
    set_half,
    set_row,
)
from nqk._kernels.blocks.statistics import signed_peak
from nqk._kernels.blocks.tiles import fetch
from nqk._runtime import target
from nqk._runtime.arithmetic import (
    absolute,
    bitcast,
    bits_of,
    clip,
    minimum,
    round_half_even,
    select,
    splat,
)
from nqk._runtime.jit import inline
from nqk._runtime.memory import Array, scratch
from nqk._runtime.vector import LANES, Vector

_FIRST_PAST_THE_LOWEST_CODE = 14  # the candidate that is half a step beyond it
_UNROLLED = 8  # LLVM unrolls a loop this short, and leaves a sub-block's as it is
_three_bits = by_nearest(lambda level: min(max(level, -4), 3), -5, 5)
_four_bits = by_nearest(lambda level: min(max(level, -8), 7), -9, 9)


@inline
def nearest_level(steps: Vector, zero: int, clamp_below: bool) -> Vector:
    """From `-zero` to `zero - 1`, for steps that lie under one past `zero`."""
    if target.HAS_AVX512 and (zero == 4 or zero == 8):
        return _three_bits(steps) if zero == 4 else _four_bits(steps)
    # Clamping the bits, as integers, leaves the float units free.
    bits = bits_of(round_half_even(steps))
    bits = minimum(bits, bits_of(splat(-zero, steps))) if clamp_below else bits
    highest = bitcast(splat(zero - 1, steps), np.int32)
    return bitcast(minimum(bitcast(bits, np.int32), highest), steps)


@inline
def _sums(
    x: Array,
    weights: Array,
    products: Array,
    count: int,
    gain: Vector,
    zero: int,
    clamp_below: bool,
) -> tuple[Vector, Vector]:
    """The weighted sums of value times level, and of the level's square."""
    of_product = of_square = splat(0, x)
    for start in range(0, count, _UNROLLED):
        for step in range(_UNROLLED):
            level = nearest_level(gain * row(x, start + step), zero, clamp_below)
            of_product += row(products, start + step) * level
            of_square += row(weights, start + step) * level * level
    return of_product, of_square


@inline
def symmetric_code(value: Vector, gain: Vector, zero: int) -> Vector:
    """A gain of 0 marks a negligible sub-block, whose codes are 0."""
    return select(gain == 0, 0, clip(round_half_even(gain * value), -zero, zero - 1) + zero)


@inline
def first_gain(peak: Vector, zero: int) -> Vector:
    return select(absolute(peak) < NEGLIGIBLE, 0, -zero / peak)


@inline
def search_symmetric(
    x: Array, weights: Array, first: int, count: int, zero: int
) -> tuple[Vector, Vector]:
    """The best `(scale, gain)` of 19, which put the peak up to 0.9 steps from the lowest code."""
    peak, products = signed_peak(x, first, count), scratch(512, x)
    values, weighing = scratch(512, x), scratch(512, x)  # Copies have constant addresses.
    for i in range(count):
        set_row(values, i, row(x, first + i))
        set_row(weighing, i, row(weights, first + i))
        set_row(products, i, row(weighing, i) * row(values, i))
    scale = gain = best = splat(0, x)
    upcoming = -zero / peak
    for candidate in range(19):
        # Tenths of a step run 0, then -9 to 9 without 0. Dividing early hides the wait.
        tried, tenths = upcoming, candidate - 9 + (candidate >= 9)
        upcoming = -(splat(0.1, x) * tenths + zero) / peak
        if candidate < _FIRST_PAST_THE_LOWEST_CODE:
            of_product, of_square = _sums(values, weighing, products, count, tried, zero, False)
        else:
            of_product, of_square = _sums(values, weighing, products, count, tried, zero, True)
        slope = of_product / of_square
        if candidate == 0:
            scale, gain = select(of_square == 0, 0, slope), tried
            best = scale * of_product
            continue
        wins = (of_square > 0) & (of_product * of_product > best * of_square)
        scale, gain = select(wins, slope, scale), select(wins, tried, gain)
        best = select(wins, slope * of_product, best)
    is_negligible = absolute(peak) < NEGLIGIBLE
    return select(is_negligible, 0, scale), select(is_negligible, 0, gain)


@inline
def search_positive(x: Array, weights: Array, levels: Array, count: int, top: int) -> Vector:
    """A scale for values that are themselves scales, with their `levels` from 0 to `top`."""
    greatest = best = gain = splat(0, x)
    for i in range(count):
        greatest = select(row(x, i) > greatest, row(x, i), greatest)
    for candidate in range(9):
        tenths = 0 if candidate == 0 else candidate - 5 + (candidate > 4)
        tried = (splat(0.1, x) * tenths + top) / greatest
        scale, error = 1 / tried, splat(0, x)
        for i in range(count):
            level = nearest(tried * row(x, i))
            miss = row(x, i) - scale * (minimum(level, top) if candidate else low_byte(level))
            error += row(weights, i) * miss * miss
        wins = (error < best) | (candidate == 0)
        best, gain = select(wins, error, best), select(wins, tried, gain)
    is_negligible = greatest < NEGLIGIBLE
    scale = scratch(16, x)
    set_row(scale, 0, select(is_negligible, 0, gain))
    descend(x, weights, levels, scale, 1, count, -np.inf, top)
    for i in range(count):
        set_row(levels, i, select(is_negligible, 0, row(levels, i)))
    return row(scale, 0)


@inline
def fit_searched_peak(
    x: Array, weights: Array, fields: Array, scheme: Scheme, upcoming: Array
) -> None:
    fetch(upcoming, 0, scheme.size * LANES)
    scale, gain = search_symmetric(x, weights, 0, scheme.size, scheme.zero)
    set_half(fields, SCALE, scale)
    for i in range(scheme.size):
        set_row(fields, i, symmetric_code(row(x, i), gain, scheme.zero))
