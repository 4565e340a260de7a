"""Q4_0, Q5_0, Q8_0 and MXFP4 without importance.

They do so little arithmetic that turning blocks on their side would double it. So only the scales
of 16 blocks share a vector, and each block is then encoded where it lies, as two halves.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from nqk._kernels.blocks.direct import finite_reciprocal, steps_away_from_ties
from nqk._kernels.blocks.microscaled import fp4_code, mxfp4_exponent, mxfp4_reach, power_scale
from nqk._kernels.floats import to_stored, to_working
from nqk._runtime.arithmetic import bitcast, bits_of, convert, maximum, minimum, select, splat
from nqk._runtime.jit import inline
from nqk._runtime.lanes import any_lane, greatest_of_rows, lane, mask_bits
from nqk._runtime.memory import Array, element, load, prefetch, scratch, store
from nqk._runtime.vector import LANES, Vector

_SIZE = 32
_AHEAD = 2048


@inline
def _half_block(x: Array, at: int) -> Vector:
    return convert(to_working(load(x, at)), np.float32)


@inline
def magnitudes(x: Array, first: int, count: int) -> Vector:
    """Each block's largest magnitude, or a NaN if it has one."""
    rows = scratch(256, np.int32)
    for block in range(LANES):
        at = (first + min(block, count - 1)) * _SIZE
        low, high = bitcast(_half_block(x, at), rows), bitcast(_half_block(x, at + LANES), rows)
        store(rows, block * LANES, maximum(low & 0x7FFFFFFF, high & 0x7FFFFFFF))
    return bitcast(greatest_of_rows(rows), np.float32)


@inline
def peaks(x: Array, first: int, count: int) -> Vector:
    """Each block's first value of the largest magnitude, or +0; a NaN if it has one."""
    signed, unsigned = scratch(256, np.int32), scratch(256, np.uint32)
    for block in range(LANES):
        at = (first + min(block, count - 1)) * _SIZE
        low, high = _half_block(x, at), _half_block(x, at + LANES)
        store(signed, block * LANES, maximum(bitcast(low, signed), bitcast(high, signed)))
        store(unsigned, block * LANES, maximum(bits_of(low), bits_of(high)))
    # As signed integers the positive floats are greatest, and as unsigned the negative ones.
    above = maximum(greatest_of_rows(signed), 0)
    below = maximum(bitcast(greatest_of_rows(unsigned) ^ 0x80000000, signed), 0)
    store(signed, 0, select(below > above, below | 0x80000000, above))
    is_tie = (below == above) & (above > 0)
    for block in range(count if any_lane(is_tie) else 0):
        at, place = (first + block) * _SIZE, 0
        while lane(is_tie, block) and place < _SIZE:
            bits = lane(bitcast(_half_block(x, at + (place & LANES)), signed), place % LANES)
            if bits & 0x7FFFFFFF == signed[block]:
                signed[block] = bits
                break
            place += 1
    return bitcast(load(signed, 0), np.float32)


@inline
def _put_bytes(data: Array, at: int, number: int, count: int) -> None:
    for byte in range(count):
        data[np.uint64(at + byte)] = number >> 8 * byte


@inline
def _put_nibbles(data: Array, at: int, low: Vector, high: Vector) -> None:
    store(data, at, convert(low & 15 | high << 4, data))


@inline
def _halves(scale: Vector) -> Vector:
    return convert(to_stored(scale, scratch(1, np.int16)), np.int32)


def _by_peak(zero: int) -> tuple[Any, ...]:
    """The largest magnitude takes the lowest code, and ties round up."""

    def prepare(peak: Vector) -> tuple[Vector, Vector, Vector]:
        inverse, is_finite = finite_reciprocal(peak / -zero)
        return _halves(peak / -zero), inverse, select(is_finite, splat(zero + 0.5, peak), 0)

    def put(low: Vector, high: Vector, gain: float, shift: float, data: Array, at: int) -> None:
        first = minimum(convert(low * gain + shift, np.int32), 2 * zero - 1)
        second = minimum(convert(high * gain + shift, np.int32), 2 * zero - 1)
        if zero == 16:
            _put_bytes(data, at, mask_bits(first > 15) | mask_bits(second > 15) << 16, 4)
            at += 4
        _put_nibbles(data, at, first, second)

    return peaks, 2, inline(prepare), inline(put)


@inline
def _prepare_q8(largest: Vector) -> tuple[Vector, Vector, Vector]:
    return _halves(largest / 127), finite_reciprocal(largest / 127)[0], largest


@inline
def _put_q8(low: Vector, high: Vector, gain: float, _: float, data: Array, at: int) -> None:
    store(data, at, convert(steps_away_from_ties(low * gain), data))
    store(data, at + LANES, convert(steps_away_from_ties(high * gain), data))


@inline
def _prepare_mxfp4(largest: Vector) -> tuple[Vector, Vector, Vector]:
    exponent = mxfp4_exponent(largest)
    return exponent, power_scale(exponent) / 2, mxfp4_reach(exponent)


@inline
def _put_mxfp4(low: Vector, high: Vector, half: float, reach: float, data: Array, at: int) -> None:
    _put_nibbles(data, at, fp4_code(low, half, reach), fp4_code(high, half, reach))


# For each format: what it measures, its scale's bytes, and how it prepares and writes a block.
STREAMED = {
    "q4_0": _by_peak(8),
    "q5_0": _by_peak(16),
    "q8_0": (magnitudes, 2, _prepare_q8, _put_q8),
    "mxfp4": (magnitudes, 1, _prepare_mxfp4, _put_mxfp4),
}


def batch_encoder(format: str, block_bytes: int) -> Callable[..., tuple[Vector, Vector]]:
    """A helper that encodes up to 16 blocks. It returns their peaks and which scales overflowed."""
    measure, scale_bytes, prepare, put = STREAMED[format]

    def encode_batch(
        x: Array, importance: Array, variances: Array, data: Array, first: int, count: int
    ) -> tuple[Vector, Vector]:
        scales, factors = scratch(16, np.int32), scratch(32, np.float32)
        peak = measure(x, first, count)
        stored, gain, shift = prepare(peak)
        store(scales, 0, stored)
        store(factors, 0, gain)
        store(factors, LANES, shift)
        for block in range(count):
            at, place = (first + block) * _SIZE, (first + block) * block_bytes
            prefetch(x, at + _AHEAD)
            prefetch(x, at + _AHEAD + LANES)
            _put_bytes(data, place, element(scales, block), scale_bytes)
            low, high = _half_block(x, at), _half_block(x, at + LANES)
            first_factor, second_factor = element(factors, block), element(factors, LANES + block)
            put(low, high, first_factor, second_factor, data, place + scale_bytes)
        return peak, stored & 0x7C00 == 0x7C00

    return inline(encode_batch)
