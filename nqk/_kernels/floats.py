"""Reading and writing every float format as vectors of float32, or of float64.

Numba has no 16-bit floats, so a bfloat16 array arrives as uint16 and a float16 array as int16.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from nqk._runtime import target
from nqk._runtime.arithmetic import (
    bitcast,
    bits_of,
    clip,
    convert,
    hardware_from_float16,
    hardware_to_float16,
    maximum,
    minimum,
    select,
    splat,
)
from nqk._runtime.jit import by_type, inline
from nqk._runtime.memory import (
    STREAM_AHEAD,
    Array,
    element,
    load,
    load_lanes,
    prefetch,
    store,
    stream,
)
from nqk._runtime.vector import LANES, Vector


class Encoding(NamedTuple):
    """A float format, by its codes."""

    mantissa_bits: int
    bias: int
    sign_position: int
    largest: int
    """The code of the largest finite value."""
    overflow: int
    """The code for what lies past it."""
    infinity: int
    nan: int
    """The code of a quiet NaN. Where it is that of -0, there is no -0."""
    payload: int
    """The mantissa bits that a NaN keeps."""


NO_CODE = -1


def _ieee(exponent_bits: int, mantissa_bits: int) -> Encoding:
    bias, sign = (1 << exponent_bits - 1) - 1, exponent_bits + mantissa_bits
    infinity, payload = (1 << exponent_bits) - 1 << mantissa_bits, (1 << mantissa_bits) - 1
    nan = infinity | 1 << mantissa_bits - 1
    return Encoding(mantissa_bits, bias, sign, infinity - 1, infinity, infinity, nan, payload)


BFLOAT16, FLOAT16, FLOAT32, FLOAT64 = _ieee(8, 7), _ieee(5, 10), _ieee(8, 23), _ieee(11, 52)

_ENCODINGS = {
    types.uint16: BFLOAT16,
    types.int16: FLOAT16,
    types.float32: FLOAT32,
    types.float64: FLOAT64,
}
_LARGEST = {
    types.uint16: (2 - 2.0**-7) * 2.0**127,
    types.int16: 65504.0,
    types.float32: float(np.finfo(np.float32).max),
    types.float64: float(np.finfo(np.float64).max),
}

KINDS = {np.dtype(str(stored)): kind for kind, stored in enumerate(_ENCODINGS)}
"""A number for each type of array, for kernels that take their floats as bytes."""
BFLOAT16_KIND, FLOAT16_KIND, FLOAT32_KIND = range(3)


def _element_type(given: Any) -> Any:
    return given.dtype if isinstance(given, types.Array) else given.element


@by_type
def encoding_of(floats: Any) -> Any:
    """The format of an array's or a vector's elements."""
    encoding = _ENCODINGS[_element_type(floats)]
    return lambda floats: encoding


@by_type
def largest_of(floats: Any) -> Any:
    largest = _LARGEST[_element_type(floats)]
    return lambda floats: largest


@by_type
def working_type(floats: Any) -> Any:
    """A vector of the type that arithmetic on this array runs in."""
    scalar = np.float64 if floats.dtype == types.float64 else np.float32
    return lambda floats: splat(0, scalar)


@inline
def split(values: Vector, encoding: Encoding) -> tuple[Vector, Vector]:
    """Each magnitude as `significand * 2^-shift` codes of `encoding`, whose exponent has no top."""
    source = encoding_of(values)
    magnitude = bits_of(values) & ((1 << source.sign_position) - 1)
    first_normal = source.bias - encoding.bias + 1
    exponent = clip(magnitude >> source.mantissa_bits, 1, first_normal)
    significand = magnitude - ((exponent - 1) << source.mantissa_bits)
    return significand, (source.mantissa_bits - encoding.mantissa_bits + first_normal) - exponent


@inline
def nearest_code(significand: Vector, shift: Vector, values: Vector) -> Vector:
    shift = minimum(shift, encoding_of(values).mantissa_bits + 2)  # any more gives 0 as well
    under_half = (splat(1, shift) << (shift - 1)) - 1
    return (significand + under_half + ((significand >> shift) & 1)) >> shift


@inline
def finish(magnitude: Vector, values: Vector, encoding: Encoding) -> Vector:
    """Give the codes of `values`' magnitudes their signs, and put quiet NaNs in."""
    source, bits = encoding_of(values), bits_of(values)
    payload = (bits >> (source.mantissa_bits - encoding.mantissa_bits)) & encoding.payload
    magnitude = select(values != values, payload | encoding.nan, magnitude)
    codes = magnitude | (bits >> source.sign_position << encoding.sign_position)
    return (
        select(magnitude == 0, 0, codes) if encoding.nan == 1 << encoding.sign_position else codes
    )


@inline
def narrow(values: Vector, encoding: Encoding) -> Vector:
    """The codes nearest to `values`, ties to even, in integer arithmetic."""
    significand, shift = split(values, encoding)
    magnitude = minimum(nearest_code(significand, shift, values), encoding.overflow)
    return finish(magnitude, values, encoding)


@inline
def widen(codes: Vector, encoding: Encoding) -> Vector:
    """The float32 values of the codes of a format with fewer exponent bits."""
    magnitude = codes & ((1 << encoding.sign_position) - 1)
    aligned = magnitude << (23 - encoding.mantissa_bits)
    least_subnormal = splat(128 - encoding.bias - encoding.mantissa_bits, codes) << 23
    subnormal = convert(convert(magnitude, np.int32), np.float32)
    subnormal *= bitcast(least_subnormal, np.float32)
    bits = aligned + ((127 - encoding.bias) << 23)
    bits = select(magnitude < (1 << encoding.mantissa_bits), bits_of(subnormal), bits)
    bits = select(magnitude > encoding.largest, aligned | FLOAT32.infinity, bits)
    return bitcast(bits | (codes >> encoding.sign_position << 31), np.float32)


@by_type
def to_working(stored: Any) -> Any:
    """Stored floats as working floats. A NaN stays one, but its bits may vary with the CPU."""
    if stored.element == types.uint16:
        return lambda stored: bitcast(convert(stored, np.uint32) << 16, np.float32)
    if stored.element != types.int16:
        return lambda stored: stored
    if target.CONVERTS_FLOAT16:
        return lambda stored: hardware_from_float16(stored)
    return lambda stored: widen(convert(bitcast(stored, np.uint16), np.uint32), FLOAT16)


def _float32_to_bfloat16(values: Vector, _: Array) -> Vector:
    bits = bits_of(values)
    rounded = bits + 0x7FFF + ((bits >> 16) & 1)
    return convert(select(values != values, bits | 0x400000, rounded) >> 16, np.uint16)


@by_type
def to_stored(values: Any, floats: Any) -> Any:
    """Working floats rounded to an array's format, to nearest even."""
    if isinstance(floats.dtype, types.Float):
        return lambda values, floats: convert(values, floats)
    if values.element == types.float32 and floats.dtype == types.uint16:
        return _float32_to_bfloat16
    if values.element == types.float32 and target.CONVERTS_FLOAT16:
        return lambda values, floats: convert(hardware_to_float16(values), floats)
    return lambda values, floats: convert(narrow(values, encoding_of(floats)), floats)


@inline
def fetch_stream(x: Array, at: int, count: int) -> None:
    """For a loop that reads straight on, and is about to read `count` elements."""
    for line in range(0, count if STREAM_AHEAD else 0, LANES):
        prefetch(x, at + line + STREAM_AHEAD)


@inline
def load_floats(floats: Array, at: int, count: int) -> Vector:
    return to_working(load(floats, at, count))


@inline
def load_float32(floats: Array, at: int) -> Vector:
    return convert(to_working(load(floats, at)), np.float32)


@inline
def itemsize_of(kind: int) -> int:
    return 1 << max(kind, 1)


def _load_bfloat16_pairs(floats: Array, at: int) -> tuple[Vector, Vector]:
    pairs = bitcast(load_lanes(32, floats, at), np.uint32)
    return bitcast(pairs << 16, np.float32), bitcast(pairs & 0xFFFF0000, np.float32)


@by_type
def load_32_in_any_order(floats: Any, at: Any) -> Any:
    if floats.dtype == types.uint16:
        return _load_bfloat16_pairs
    return lambda floats, at: (to_working(load(floats, at)), to_working(load(floats, at + LANES)))


@inline
def splat_float(floats: Array, at: int) -> Vector:
    return to_working(splat(element(floats, at), floats))


@inline
def store_floats(floats: Array, at: int, values: Vector, count: int) -> None:
    store(floats, at, to_stored(values, floats), count)


@inline
def stream_floats(floats: Array, at: int, values: Vector, count: int) -> None:
    stream(floats, at, to_stored(values, floats), count)


@inline
def held_within(values: Vector, limit: float) -> Vector:
    """Clamp to `-limit..limit`, and leave NaN as it is."""
    return maximum(-limit, minimum(limit, values))
