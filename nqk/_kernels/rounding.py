"""Rounding floats to whole numbers."""

import numpy as np

from nqk._kernels.floats import encoding_of, fetch_stream, stream_floats, to_working
from nqk._kernels.random import random_words
from nqk._runtime.arithmetic import (
    absolute,
    bitcast,
    bits_of,
    ceil,
    convert,
    copysign,
    floor,
    maximum,
    round_half_even,
    select,
    splat,
    trunc,
)
from nqk._runtime.jit import inline, kernel
from nqk._runtime.memory import Array, load_lanes
from nqk._runtime.vector import WIDE, Vector

MODES = ("half_even", "half_away", "half_up", "toward_zero", "floor", "ceil", "stochastic")
HALF_EVEN, HALF_AWAY, HALF_UP, TOWARD_ZERO, FLOOR, CEIL, STOCHASTIC = range(len(MODES))


@inline
def _whole(values: Vector, mode: int, seed: int, at: int) -> Vector:
    if mode == HALF_EVEN:
        return round_half_even(values)
    if mode == TOWARD_ZERO:
        return trunc(values)
    if mode == FLOOR:
        return floor(values)
    if mode == CEIL:
        return ceil(values)
    whole = floor(absolute(values))
    fraction = absolute(values) - whole  # exact, where adding 0.5 is not
    # Each mode has its own test: AVX2 would squeeze a mask that they shared into bytes, and back.
    if mode == HALF_AWAY:
        return copysign(whole + floor(maximum(fraction + fraction, 0)), values)
    if mode == HALF_UP:
        tie = select(values > 0, splat(0.5, whole), 2)
        step = select((fraction > 0.5) | (fraction == tie), splat(1, whole), 0)
        return copysign(whole + step, values)
    threshold = maximum(fraction * 2.0**32, 0)  # an infinity's fraction is NaN
    away = random_words(seed, at, values) < convert(threshold, np.uint32)
    return copysign(select(away, whole + 1, whole), values)


@inline
def rounded(values: Vector, mode: int, seed: int, at: int) -> Vector:
    """`at` is the first lane's index."""
    quieted = bitcast(bits_of(values) | encoding_of(values).nan, values)
    return select(values != values, quieted, _whole(values, mode, seed, at))


@kernel
def round_range(
    x: Array, out: Array, mode: int, seed: int, first: int, start: int, stop: int
) -> None:
    """`x` is the input from its element `first` on, and `out` is the whole result."""
    for at in range(start, stop, WIDE):
        fetch_stream(x, at, WIDE)
        values = to_working(load_lanes(WIDE, x, at, stop - at))
        stream_floats(out, first + at, rounded(values, mode, seed, first + at), stop - at)
