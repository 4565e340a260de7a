"""IQ4_NL and IQ4_XS: 16 levels that lie closer together near zero.

This equals ggml's `quantize_row_iq4_nl_impl`.
"""

import bisect
import itertools

import numpy as np

from nqk._kernels.blocks.fields import (
    NEGLIGIBLE,
    SCALE,
    SUB_SCALES,
    Scheme,
    nearest,
    row,
    set_half,
    set_row,
)
from nqk._kernels.blocks.statistics import reciprocal, signed_peak
from nqk._kernels.blocks.tiles import fetch
from nqk._runtime.arithmetic import (
    absolute,
    bitcast,
    bits_of,
    clip,
    copysign,
    fma,
    maximum,
    minimum,
    select,
    splat,
)
from nqk._runtime.jit import inline
from nqk._runtime.lookup import table
from nqk._runtime.memory import Array, scratch
from nqk._runtime.vector import LANES, Vector

_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_SUB = 32

# Instead of a binary search, cut -135..135 into 32 cells, too narrow for two midpoints.
_CELL, _REACH = 9, 135
_MIDPOINTS = [(a + b) / 2 for a, b in itertools.pairwise(_LEVELS)]
_CODES_BELOW = [min(bisect.bisect(_MIDPOINTS, (cell - 16.5) * _CELL - 1), 14) for cell in range(32)]
_midpoint = table([_MIDPOINTS[code] for code in _CODES_BELOW])
_code_below = table(_CODES_BELOW)
_level = table(_LEVELS)


def _packed(high: float, low: float) -> float:
    """The float32 whose halves are two bfloat16 numbers."""
    first, second = np.array([high, low], np.float32).view(np.uint32).tolist()
    return float(np.uint32(first | second >> 16).view(np.float32))


# One lookup instead of three: each costs seven instructions without AVX-512.
_midpoint_and_gap = table(
    [_packed(_MIDPOINTS[c], _MIDPOINTS[c] - _LEVELS[c]) for c in _CODES_BELOW]
)


@inline
def _cell(steps: Vector) -> Vector:
    return bits_of(fma(steps, 1 / _CELL, 1.5 * 2**23 + 16))


@inline
def nonlinear_code(steps: Vector) -> Vector:
    """The nearest level's code, as a float. A tie takes the higher, and NaN the highest."""
    steps = maximum(minimum(steps, _REACH), -_REACH)
    cell = _cell(steps)
    return select(steps < _midpoint(cell), _code_below(cell), _code_below(cell) + 1)


@inline
def _nearest_level(steps: Vector) -> Vector:
    """Within the reach. A tie takes the higher."""
    entry = bits_of(_midpoint_and_gap(_cell(steps)))
    midpoint = bitcast(entry & 0xFFFF0000, steps)
    return midpoint + copysign(bitcast(entry << 16, steps), steps - midpoint)


@inline
def nonlinear_levels(codes: Vector, _: object) -> Vector:
    return _level(codes)


@inline
def _search(x: Array, weights: Array, first: int) -> Vector:
    """The best scale of 16. The first puts the peak on the positive side, the rest near -127."""
    peak = signed_peak(x, first, _SUB)
    scale = best = splat(0, x)
    for candidate in range(16):
        gain = (candidate - _REACH) / peak if candidate else 1 / (peak / 127)
        of_product = of_square = splat(0, x)
        for i in range(first, first + _SUB):
            level = _nearest_level(gain * row(x, i))
            weighted = row(weights, i) * level
            of_product += weighted * row(x, i)
            of_square += weighted * level
        is_better = (of_product * of_product > best * of_square) | (candidate == 0)
        wins = (of_square > 0) & is_better
        scale = select(wins, of_product / of_square, scale)
        best = select(wins, scale * of_product, best)
    return select(absolute(peak) < NEGLIGIBLE, 0, scale)


@inline
def _encode(x: Array, fields: Array, first: int, scale: Vector) -> None:
    gain = reciprocal(scale)
    for i in range(first, first + _SUB):
        set_row(fields, i, nonlinear_code(gain * row(x, i)))


@inline
def fit_nonlinear(x: Array, weights: Array, fields: Array, scheme: Scheme, upcoming: Array) -> None:
    fetch(upcoming, 0, _SUB * LANES)
    scale = _search(x, weights, 0)
    set_half(fields, SCALE, scale)
    _encode(x, fields, 0, scale)


@inline
def fit_nested_nonlinear(
    x: Array, weights: Array, fields: Array, scheme: Scheme, upcoming: Array
) -> None:
    scales, count, zero = scratch(256, np.float32), scheme.size // _SUB, scheme.scale_zero
    for i in range(count):
        fetch(upcoming, i * _SUB * LANES, _SUB * LANES)
        set_row(scales, i, _search(x, weights, i * _SUB))
    scale = -signed_peak(scales, 0, count) / zero
    set_half(fields, SCALE, scale)
    for i in range(count):
        level = clip(nearest(reciprocal(scale) * row(scales, i)), -zero, zero - 1)
        set_row(fields, SUB_SCALES + i, level + zero)
        _encode(x, fields, i * _SUB, scale * level)
