"""MXFP4 and NVFP4: 4-bit floats under an 8-bit scale. Levels are doubled, and scales halved."""

import bisect
import itertools
import math

import numpy as np

from nqk._kernels.blocks.fields import SUB_SCALES, Scheme, row, set_row
from nqk._kernels.blocks.statistics import largest_magnitude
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
_MIDPOINTS = [a + b for a, b in itertools.pairwise(_MAGNITUDES)]  # in half steps
# Each entry's low bits are the code.
_code_for_halves = table([2**23 + bisect.bisect_left(_MIDPOINTS, n) for n in range(32)])
_LOG2_E = math.log2(math.e)
_level = table([*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)])


@inline
def fp4_levels(codes: Vector, scheme: Scheme) -> Vector:
    return _level(codes)


@inline
def _encode(x: Array, fields: Array, first: int, count: int, scale: Vector, reach: Vector) -> None:
    """The nearest level to a magnitude of at most `reach` half steps. A tie takes the smaller."""
    half_step = scale / 2
    for i in range(first, first + count):
        # A quotient rounds to a whole number only from below, so the ceiling is exact.
        halves = ceil(minimum(absolute(row(x, i)) / half_step, reach))
        code = bitcast(_code_for_halves(convert(halves, np.int32)), np.int32) & 7
        set_row(fields, i, select((row(x, i) < 0) & (halves > 1), code + 8, code))


@inline
def power_steps(fields: Array, sub_block: int, scheme: Scheme) -> tuple[Vector, Vector]:
    exponent = row(fields, SUB_SCALES)
    bits = select(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)
    return bitcast(bits, np.float32), splat(0, np.float32)


@inline
def fit_mxfp4(x: Array, weights: Array, fields: Array, scheme: Scheme) -> None:
    bits = bitcast(largest_magnitude(x, 0, scheme.size), np.int32)
    # Just under a power of two, the logarithm rounds up to that power's exponent.
    power = convert((bits >> 23) - 126, np.float32)
    shortfall = convert(0x800000 - (bits & 0x7FFFFF), np.float32) * (_LOG2_E * 2**-24)
    exponent = maximum(select(power - shortfall == power, (bits >> 23) - 1, (bits >> 23) - 2), 0)
    set_row(fields, SUB_SCALES, exponent)
    reach = select(exponent == 253, 12, splat(31, x))  # the higher levels would overflow
    _encode(x, fields, 0, scheme.size, power_steps(fields, 0, scheme)[0], reach)


@inline
def float8_steps(fields: Array, sub_block: int, scheme: Scheme) -> tuple[Vector, Vector]:
    """The scale is a float8_e4m3fn whose sign is not read, and whose NaN stands for 0."""
    stored = row(fields, SUB_SCALES + sub_block)
    code = stored & 0x7F
    normal = bitcast((code << 20) + (119 << 23), np.float32)
    scale = select(code < 8, convert(code, np.float32) * 2**-10, normal)
    return select(stored == 0x7F, 0, scale), splat(0, np.float32)


@inline
def fit_nvfp4(x: Array, weights: Array, fields: Array, scheme: Scheme) -> None:
    for i in range(scheme.size // scheme.sub):
        wanted = largest_magnitude(x, i * scheme.sub, scheme.sub) / 6
        # Ties round up, a subnormal never carries, and the whole top binade becomes 448.
        normal = (bitcast(wanted, np.int32) + (1 << 19) >> 20) - (120 << 3)
        subnormal = convert(minimum(wanted * 512 + 0.5, 7), np.int32)
        code = select(wanted < 2**-6, subnormal, select(normal >= 0x78, 0x7E, normal))
        set_row(fields, SUB_SCALES + i, code)
        reach = select(code == 0, 0, splat(31, x))
        _encode(x, fields, i * scheme.sub, scheme.sub, float8_steps(fields, i, scheme)[0], reach)
