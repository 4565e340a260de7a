"""Casts between float formats."""

from typing import Any

import numpy as np
from numba import types

from nqk._kernels.floats import (
    FLOAT16,
    Encoding,
    encoding_of,
    finish,
    held_within,
    largest_of,
    load_wide_floats,
    split,
    stream_floats,
    widen,
)
from nqk._kernels.random import random_words
from nqk._kernels.rounding import STOCHASTIC
from nqk._runtime.arithmetic import absolute, bitcast, convert, minimum, select
from nqk._runtime.jit import by_type, inline, kernel
from nqk._runtime.memory import Array, load_lanes, stream
from nqk._runtime.vector import WIDE, Vector


@by_type
def _load_exactly(x: Any, at: Any, count: Any) -> Any:
    """`load_wide_floats`, but a NaN keeps every bit: the CPU's own float16 conversion quiets it."""
    if x.dtype != types.int16:
        return lambda x, at, count: load_wide_floats(x, at, count)
    return lambda x, at, count: widen(
        convert(bitcast(load_lanes(WIDE, x, at, count), np.uint16), np.uint32), FLOAT16
    )


@kernel
def cast_nearest(x: Array, out: Array, saturate: bool, start: int, stop: int) -> None:
    """Round to nearest even, or widen."""
    for at in range(start, stop, WIDE):
        values = _load_exactly(x, at, stop - at)
        if saturate:
            stream_floats(
                out, at, held_within(_wide_enough(values, out), largest_of(out)), stop - at
            )
        else:
            stream_floats(out, at, values, stop - at)


@by_type
def _wide_enough(values: Any, out: Any) -> Any:
    """`values`, in a type that holds the largest value of `out`."""
    if out.dtype == types.float64:
        return lambda values, out: convert(values, out)
    return lambda values, out: values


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


@kernel
def cast_directed(
    x: Array, out: Array, saturate: bool, mode: int, seed: int, start: int, stop: int
) -> None:
    """Round toward zero or stochastically, to a format narrower than the working type."""
    encoding = encoding_of(out)
    for at in range(start, stop, WIDE):
        values = load_wide_floats(x, at, stop - at)
        magnitude = _directed_codes(values, encoding, mode, seed, at)
        if saturate:
            magnitude = minimum(magnitude, encoding.largest)
        stream(out, at, _as_stored(finish(magnitude, values, encoding), out), stop - at)
