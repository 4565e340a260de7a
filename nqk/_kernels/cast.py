"""Casts between float formats. An `Encoding` argument is None unless it is a minifloat's.

A kernel's `x` is the input from its element `first` on, and its `out` is the whole result.
"""

from typing import Any

import numpy as np
from numba import types

from nqk._kernels.floats import (
    FLOAT16,
    Encoding,
    encoding_of,
    fetch_stream,
    finish,
    held_within,
    largest_of,
    split,
    to_stored,
    to_working,
    widen,
)
from nqk._kernels.minifloats import from_minifloat, to_minifloat
from nqk._kernels.random import random_words
from nqk._kernels.rounding import STOCHASTIC
from nqk._runtime.arithmetic import absolute, bitcast, convert, minimum, select
from nqk._runtime.jit import by_type, inline, kernel
from nqk._runtime.memory import Array, load_lanes, stream
from nqk._runtime.vector import WIDE, Vector


@by_type
def exactly(stored: Any, source: Any) -> Any:
    """Working floats. A NaN keeps every bit, where the CPU's float16 conversion would quiet it."""
    if source != types.none:
        return lambda stored, source: from_minifloat(stored, source)
    if stored.element != types.int16:
        return lambda stored, source: to_working(stored)
    return lambda stored, source: widen(convert(bitcast(stored, np.uint16), np.uint32), FLOAT16)


def _nearest_standard(values: Vector, out: Array, target: None, saturate: bool) -> Vector:
    return to_stored(held_within(values, largest_of(out)) if saturate else values, out)


def _nearest_float64(values: Vector, out: Array, target: None, saturate: bool) -> Vector:
    widened = convert(values, out)
    return held_within(widened, largest_of(out)) if saturate else widened


@by_type
def nearest(values: Any, out: Any, target: Any, saturate: Any) -> Any:
    """Rounded to nearest even, as elements of `out`."""
    if target != types.none:
        return lambda values, out, target, saturate: to_minifloat(values, target, saturate)
    return _nearest_float64 if out.dtype == types.float64 else _nearest_standard


@kernel
def cast_nearest(
    x: Array,
    source: Encoding | None,
    out: Array,
    target: Encoding | None,
    saturate: bool,
    first: int,
    start: int,
    stop: int,
) -> None:
    """Round to nearest even, or widen."""
    for at in range(start, stop, WIDE):
        fetch_stream(x, at, WIDE)
        values = exactly(load_lanes(WIDE, x, at, stop - at), source)
        stream(out, first + at, nearest(values, out, target, saturate), stop - at)


@inline
def _directed_codes(values: Vector, encoding: Encoding, mode: int, seed: int, at: int) -> Vector:
    significand, shift = split(values, encoding)
    last_bit = encoding_of(values).sign_position
    magnitude = significand >> minimum(shift, last_bit)
    if mode != STOCHASTIC:
        is_finite = absolute(values) < np.inf
        return select(is_finite, minimum(magnitude, encoding.largest), encoding.overflow)
    # The top 32 of the bits that were shifted out are the chance of rounding away from zero.
    raised = significand << (32 - minimum(shift, 32))
    lowered = significand >> minimum(shift - 32, last_bit)
    chance = convert(select(shift <= 32, raised, lowered), np.uint32)
    magnitude = select(random_words(seed, at, values) < chance, magnitude + 1, magnitude)
    return minimum(magnitude, encoding.overflow)


@by_type
def _as_stored(codes: Any, out: Any) -> Any:
    if out.dtype == types.float32:
        return lambda codes, out: bitcast(convert(codes, np.uint32), out)
    return lambda codes, out: convert(codes, out)


@by_type
def _encoding(out: Any, target: Any) -> Any:
    if target == types.none:
        return lambda out, target: encoding_of(out)
    return lambda out, target: target


@inline
def directed(
    values: Vector,
    out: Array,
    target: Encoding | None,
    saturate: bool,
    mode: int,
    seed: int,
    at: int,
) -> Vector:
    """Rounded toward zero or stochastically, as elements of `out`."""
    encoding = _encoding(out, target)
    magnitude = _directed_codes(values, encoding, mode, seed, at)
    if saturate:
        magnitude = minimum(magnitude, encoding.largest)
    return _as_stored(finish(magnitude, values, encoding), out)


@kernel
def cast_directed(
    x: Array,
    source: Encoding | None,
    out: Array,
    target: Encoding | None,
    saturate: bool,
    mode: int,
    seed: int,
    first: int,
    start: int,
    stop: int,
) -> None:
    """Round toward zero or stochastically, to a format narrower than the working type."""
    for at in range(start, stop, WIDE):
        fetch_stream(x, at, WIDE)
        values = exactly(load_lanes(WIDE, x, at, stop - at), source)
        codes = directed(values, out, target, saturate, mode, seed, first + at)
        stream(out, first + at, codes, stop - at)
