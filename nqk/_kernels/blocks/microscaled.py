"""MXFP4 and NVFP4: 4-bit floats under an 8-bit scale. Levels are doubled, and scales halved.

This equals ggml's `quantize_row_mxfp4_ref` and `quantize_row_nvfp4_ref`.
"""

import math

import numpy as np

from nqk._kernels.blocks.fields import SUB_SCALES, Scheme, row, set_row
from nqk._kernels.blocks.statistics import largest_magnitude
from nqk._kernels.blocks.tiles import fetch_row
from nqk._runtime.arithmetic import (
    absolute,
    bitcast,
    ceil,
    convert,
    maximum,
    minimum,
    select,
    splat,
)
from nqk._runtime.jit import inline
from nqk._runtime.lookup import table
from nqk._runtime.memory import Array
from nqk._runtime.vector import Vector

NVFP4_LARGEST = 6 * 448
NVFP4_SATURATES = 6 * 464

_MAGNITUDES = (0, 1, 2, 3, 4, 6, 8, 12)
_TOP_IN_HALF_STEPS = 2 * _MAGNITUDES[-1]
_BITS_OF_TWO = 0x40000000
_LOG2_E = math.log2(math.e)
_level = table([*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)])


@inline
def fp4_levels(codes: Vector, scheme: Scheme) -> Vector:
    return _level(codes)


@inline
def fp4_code(values: Vector, half_step: Vector, reach: Vector) -> Vector:
    """The nearest level to a magnitude of at most `reach` half steps. A tie takes the smaller."""
    # A quotient rounds to a whole number only from below, so the ceiling is exact.
    halves = ceil(minimum(absolute(values) / half_step, reach))
    # With 0 and 2 moved to 2 and 3, the levels are the floats from 2 that have one mantissa bit.
    bits = bitcast(maximum(halves, halves * 0.5 + 2), np.int32)
    code = bits + ((1 << 21) - 1 - _BITS_OF_TWO) >> 22
    return code | select(values < -half_step, splat(8, code), 0)


@inline
def power_scale(exponent: Vector) -> Vector:
    return bitcast(select(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23), np.float32)


@inline
def power_steps(fields: Array, sub_block: int, scheme: Scheme) -> tuple[Vector, Vector]:
    return power_scale(row(fields, SUB_SCALES)), splat(0, np.float32)


@inline
def mxfp4_exponent(largest: Vector) -> Vector:
    bits = bitcast(largest, np.int32)
    # Just under a power of two, the logarithm rounds up to that power's exponent.
    power = convert((bits >> 23) - 126, np.float32)
    shortfall = convert(0x800000 - (bits & 0x7FFFFF), np.float32) * (_LOG2_E * 2**-24)
    return maximum(select(power - shortfall == power, (bits >> 23) - 1, (bits >> 23) - 2), 0)


@inline
def mxfp4_reach(exponent: Vector) -> Vector:
    return select(exponent == 253, 12, splat(_TOP_IN_HALF_STEPS, np.float32))  # else it overflows


@inline
def float8_steps(fields: Array, sub_block: int, scheme: Scheme) -> tuple[Vector, Vector]:
    """The scale is a float8_e4m3fn whose sign is not read, and whose NaN stands for 0."""
    stored = row(fields, SUB_SCALES + sub_block)
    code = stored & 0x7F
    normal = bitcast((code << 20) + (119 << 23), np.float32)
    scale = select(code < 8, convert(code, np.float32) * 2**-10, normal)
    return select(stored == 0x7F, 0, scale), splat(0, np.float32)


@inline
def fit_nvfp4(x: Array, weights: Array, fields: Array, scheme: Scheme, upcoming: Array) -> None:
    for i in range(scheme.size // scheme.sub):
        wanted = largest_magnitude(x, i * scheme.sub, scheme.sub) / 6
        # Ties round up, a subnormal never carries, and the whole top binade becomes 448.
        normal = (bitcast(wanted, np.int32) + (1 << 19) >> 20) - (120 << 3)
        subnormal = convert(minimum(wanted * 512 + 0.5, 7), np.int32)
        code = select(wanted < 2**-6, subnormal, select(normal >= 0x78, 0x7E, normal))
        set_row(fields, SUB_SCALES + i, code)
        half_step = select(code == 0, np.inf, float8_steps(fields, i, scheme)[0] / 2)
        for at in range(i * scheme.sub, (i + 1) * scheme.sub):
            fetch_row(upcoming, at)
            set_row(fields, at, fp4_code(row(x, at), half_step, _TOP_IN_HALF_STEPS))
