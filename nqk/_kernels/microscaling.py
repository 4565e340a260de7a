"""Minifloats under 8-bit scales: the OCP's MX formats, NVFP4, and casts to and from E8M0."""

from collections.abc import Callable

import numpy as np

from nqk._kernels.floats import NO_CODE, Encoding, load_float32, load_floats
from nqk._kernels.minifloats import from_minifloat, to_minifloat
from nqk._runtime.arithmetic import (
    bitcast,
    clip,
    convert,
    maximum,
    minimum,
    select,
    splat,
)
from nqk._runtime.jit import inline, kernel, specialized
from nqk._runtime.lanes import any_lane, greatest_of_rows
from nqk._runtime.memory import READ_AHEAD, Array, element, load, prefetch, scratch, store, stream
from nqk._runtime.vector import LANES, Vector

_E4M3 = Encoding(3, 7, 7, 0x7E, 0x7F, NO_CODE, 0x7F, 0)
_LARGEST_WANTED_SCALE = 464  # Anything more rounds past 448.
_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000


@inline
def block_peaks(x: Array, tile: Array, first: int, count: int, length: int) -> Vector:
    """The bits of up to 16 blocks' largest magnitudes. As bits, a NaN is the largest of all."""
    for block in range(LANES):
        peak, start = splat(0, np.int32), (first + min(block, count - 1)) * length
        for offset in range(0, length, LANES):
            peak = maximum(bitcast(load_float32(x, start + offset), np.int32) & _MAGNITUDE, peak)
        store(tile, block * LANES, peak)
    return greatest_of_rows(tile)


@inline
def _finite_code(values: Vector, encoding: Encoding, largest: int) -> Vector:
    """Adding a power of two whose last bit is worth one step does the rounding."""
    bits, dropped = bitcast(values, np.int32), 23 - encoding.mantissa_bits
    magnitude, least_normal = minimum(bits & _MAGNITUDE, largest), (128 - encoding.bias) << 23
    exponent = maximum(magnitude & _INFINITY, least_normal)
    power = exponent + (dropped << 23)
    total = bitcast(bitcast(magnitude, np.float32) + bitcast(power, np.float32), np.int32)
    code = total - power + ((exponent - least_normal) >> dropped)
    return code | ((bits >> 31) & (1 << encoding.sign_position))


@specialized
def microscaler(usual_length: int, has_two_levels: bool) -> Callable[..., bool]:
    """For blocks of `usual_length`, or if that is 0, of any multiple of 16."""

    def encode(
        x: Array,
        scales: Array,
        codes: Array,
        other_length: int,
        encoding: Encoding,
        largest: int,
        global_scale: float,
        start: int,
        stop: int,
    ) -> bool:
        """`largest` is the bits of the largest level. True after a NaN or an overflow."""
        length, failed = usual_length if usual_length else other_length, False
        tile, factors = scratch(256, np.int32), scratch(LANES, np.float32)
        for first in range(start, stop, LANES):
            count = min(LANES, stop - first)
            peaks = block_peaks(x, tile, first, count, length)
            if has_two_levels:
                wanted = bitcast(peaks, np.float32) / 6 * global_scale
                failed |= any_lane(~(wanted <= _LARGEST_WANTED_SCALE))
                stored = maximum(to_minifloat(wanted, _E4M3, True), 1)
                store(factors, 0, from_minifloat(stored, _E4M3) / global_scale)
            else:
                failed |= any_lane(peaks >= _INFINITY)
                exponents = maximum((peaks >> 23) - ((largest >> 23) - 127), 0)
                stored = convert(exponents, np.uint8)
                store(factors, 0, bitcast((254 - exponents) << 23, np.float32))
            store(scales, first, stored, count)
            for block in range(count):
                factor, at = element(factors, block), (first + block) * length
                for offset in range(0, length, LANES):
                    prefetch(x, at + offset + READ_AHEAD)
                    values = load_float32(x, at + offset)
                    steps = values / factor if has_two_levels else values * factor
                    code = _finite_code(steps, encoding, largest)
                    stream(codes, at + offset, convert(code, codes))
        return failed

    return encode


@kernel
def to_exponents(
    x: Array, out: Array, is_nearest: bool, saturate: bool, start: int, stop: int
) -> None:
    past = 254 if saturate else 255
    for at in range(start, stop, LANES):
        values = convert(load_floats(x, at, stop - at), np.float64)  # which has no subnormal here
        bits = bitcast(values, np.int64) + (1 << 51 if is_nearest else 0)
        code = clip((bits >> 52) - (1023 - 127), 0, past if is_nearest else 254)
        code = select(values > 0, select(values < np.inf, code, past), 255)
        code = select(values == 0, 0 if saturate else 255, code)
        store(out, at, convert(code, out), stop - at)


@kernel
def from_exponents(codes: Array, out: Array, start: int, stop: int) -> None:
    for at in range(start, stop, LANES):
        code = convert(load(codes, at, stop - at), np.int32)
        bits = select((code == 0) | (code == 255), code << 23 | 1 << 22, code << 23)
        store(out, at, bitcast(bits, np.float32), stop - at)
