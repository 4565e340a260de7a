"""Floats of at most 8 bits, in arrays of bytes. One record at run time tells which format."""

import numpy as np

from nqk._kernels.floats import FLOAT32, Encoding, finish, nearest_code, split, widen
from nqk._runtime.arithmetic import bitcast, bits_of, convert, minimum, select, splat
from nqk._runtime.jit import inline
from nqk._runtime.vector import Vector


@inline
def from_minifloat(stored: Vector, encoding: Encoding) -> Vector:
    codes = convert(stored, np.uint32)
    bits = bits_of(widen(codes, encoding))
    magnitude = codes & ((1 << encoding.sign_position) - 1)
    special = select(magnitude == encoding.infinity, FLOAT32.infinity, splat(FLOAT32.nan, bits))
    is_special = (magnitude > encoding.largest) | (codes == encoding.nan)
    return bitcast(select(is_special, bits & 0x80000000 | special, bits), np.float32)


@inline
def to_minifloat(values: Vector, encoding: Encoding, saturate: bool) -> Vector:
    """The nearest codes, ties to even."""
    significand, shift = split(values, encoding)
    limit = encoding.largest if saturate else encoding.overflow
    magnitude = minimum(nearest_code(significand, shift, values), limit)
    return convert(finish(magnitude, values, encoding), np.uint8)
