"""Q4_0, Q5_0, Q8_0, Q2_0, TQ2_0 and MXFP4 without importance.

They do so little arithmetic that turning blocks on their side would double it. So only the scales
of 16 blocks share a vector, and each block is then encoded where it lies.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nqk._kernels.blocks.direct import finite_reciprocal, steps_away_from_ties
from nqk._kernels.blocks.microscaled import fp4_code, mxfp4_exponent, mxfp4_reach, power_scale
from nqk._kernels.floats import load_float32, to_stored, to_working
from nqk._runtime.arithmetic import bitcast, bits_of, convert, maximum, minimum, select, splat
from nqk._runtime.jit import inline
from nqk._runtime.lanes import any_lane, greatest_of_rows, lane, mask_bits
from nqk._runtime.memory import Array, element, load, load_lanes, prefetch, scratch, store
from nqk._runtime.vector import LANES, Vector

_AHEAD = 2048


class _Stream(NamedTuple):
    measure: Callable[..., Vector]
    prepare: Callable[..., tuple[Vector, Vector, Vector]]
    """From what was measured to the stored scales, and to two factors for `put`."""
    put: Callable[..., None]
    scale_bytes: int = 2
    scale_at: int = 0
    codes_at: int = 2


@inline
def _fetched(x: Array, at: int) -> Vector:
    prefetch(x, at + _AHEAD)
    return load_float32(x, at)


@inline
def magnitudes(x: Array, first: int, count: int, size: int) -> Vector:
    """Each block's largest magnitude, or a NaN if it has one."""
    rows = scratch(256, np.int32)
    for block in range(LANES):
        at, largest = (first + min(block, count - 1)) * size, splat(0, rows)
        for part in range(0, size, LANES):
            largest = maximum(bitcast(load_float32(x, at + part), rows) & 0x7FFFFFFF, largest)
        store(rows, block * LANES, largest)
    return bitcast(greatest_of_rows(rows), np.float32)


@inline
def peaks(x: Array, first: int, count: int, size: int) -> Vector:
    """For blocks of 32: the first value of the largest magnitude, or +0; a NaN if there is one."""
    signed, unsigned = scratch(256, np.int32), scratch(256, np.uint32)
    for block in range(LANES):
        at = (first + min(block, count - 1)) * size
        low, high = load_float32(x, at), load_float32(x, at + LANES)
        store(signed, block * LANES, maximum(bitcast(low, signed), bitcast(high, signed)))
        store(unsigned, block * LANES, maximum(bits_of(low), bits_of(high)))
    # As signed integers the positive floats are greatest, and as unsigned the negative ones.
    above = maximum(greatest_of_rows(signed), 0)
    below = maximum(bitcast(greatest_of_rows(unsigned) ^ 0x80000000, signed), 0)
    store(signed, 0, select(below > above, below | 0x80000000, above))
    is_tie = (below == above) & (above > 0)
    for block in range(count if any_lane(is_tie) else 0):
        at, place = (first + block) * size, 0
        while lane(is_tie, block) and place < size:
            bits = lane(bitcast(load_float32(x, at + (place & LANES)), signed), place % LANES)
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


def _by_peak(zero: int) -> _Stream:
    """The largest magnitude takes the lowest code, and ties round up."""

    def prepare(peak: Vector) -> tuple[Vector, Vector, Vector]:
        inverse, is_finite = finite_reciprocal(peak / -zero)
        return _halves(peak / -zero), inverse, select(is_finite, splat(zero + 0.5, peak), 0)

    def put(x: Array, source: int, gain: float, shift: float, data: Array, at: int) -> None:
        low, high = _fetched(x, source), _fetched(x, source + LANES)
        first = minimum(convert(low * gain + shift, np.int32), 2 * zero - 1)
        second = minimum(convert(high * gain + shift, np.int32), 2 * zero - 1)
        if zero == 16:
            _put_bytes(data, at, mask_bits(first > 15) | mask_bits(second > 15) << 16, 4)
            at += 4
        _put_nibbles(data, at, first, second)

    return _Stream(peaks, inline(prepare), inline(put))


@inline
def _prepare_q8(largest: Vector) -> tuple[Vector, Vector, Vector]:
    return _halves(largest / 127), finite_reciprocal(largest / 127)[0], largest


@inline
def _put_q8(x: Array, source: int, gain: float, _: float, data: Array, at: int) -> None:
    for part in range(0, 32, LANES):
        store(
            data, at + part, convert(steps_away_from_ties(_fetched(x, source + part) * gain), data)
        )


@inline
def _prepare_ternary(largest: Vector) -> tuple[Vector, Vector, Vector]:
    return _halves(largest), finite_reciprocal(largest)[0], largest


@inline
def _put_q2(x: Array, source: int, gain: float, _: float, data: Array, at: int) -> None:
    """The four codes in a byte are neighbours. No weight is above the scale, so none is 3."""
    for part in range(0, 64, LANES):
        prefetch(x, source + part + _AHEAD)
    values = convert(to_working(load_lanes(64, x, source)), np.float32)
    fours = bitcast(convert(steps_away_from_ties(values * gain) + 1, data), np.uint32)
    # The product has the low two bits of each of a word's bytes in its top byte.
    store(data, at, convert(fours * 0x01041040 >> 24, data))


@inline
def _put_tq2(x: Array, source: int, gain: float, _: float, data: Array, at: int) -> None:
    """The four codes in a byte lie 32 apart."""
    for byte in range(0, 64, LANES):
        first, packed = source + byte // 32 * 128 + byte % 32, splat(0b01010101, np.int32)
        for plane in range(4):
            prefetch(x, source + LANES * 256 + 4 * byte + plane * LANES)  # the next 16 blocks
            packed += steps_away_from_ties(load_float32(x, first + 32 * plane) * gain) << 2 * plane
        store(data, at + byte, convert(packed, data))


@inline
def _prepare_mxfp4(largest: Vector) -> tuple[Vector, Vector, Vector]:
    exponent = mxfp4_exponent(largest)
    return exponent, power_scale(exponent) / 2, mxfp4_reach(exponent)


@inline
def _put_mxfp4(x: Array, source: int, half: float, reach: float, data: Array, at: int) -> None:
    low, high = _fetched(x, source), _fetched(x, source + LANES)
    _put_nibbles(data, at, fp4_code(low, half, reach), fp4_code(high, half, reach))


_STREAMS = {
    "q4_0": _by_peak(8),
    "q5_0": _by_peak(16),
    "q8_0": _Stream(magnitudes, _prepare_q8, _put_q8),
    "q2_0": _Stream(magnitudes, _prepare_ternary, _put_q2),
    "tq2_0": _Stream(magnitudes, _prepare_ternary, _put_tq2, scale_at=64, codes_at=0),
    "mxfp4": _Stream(magnitudes, _prepare_mxfp4, _put_mxfp4, scale_bytes=1, codes_at=1),
}


def batch_encoder(format: str, size: int, block_bytes: int) -> Callable[..., tuple[Vector, Vector]]:
    """A helper that encodes up to 16 blocks. It returns their peaks and which scales overflowed."""
    measure, prepare, put, scale_bytes, scale_at, codes_at = _STREAMS[format]

    def encode_batch(
        x: Array,
        kind: int,
        importance: Array,
        variances: Array,
        data: Array,
        first: int,
        count: int,
    ) -> tuple[Vector, Vector]:
        scales, factors = scratch(16, np.int32), scratch(32, np.float32)
        peak = measure(x, first, count, size)
        stored, gain, shift = prepare(peak)
        store(scales, 0, stored)
        store(factors, 0, gain)
        store(factors, LANES, shift)
        for block in range(count):
            place = (first + block) * block_bytes
            _put_bytes(data, place + scale_at, element(scales, block), scale_bytes)
            first_factor, second_factor = element(factors, block), element(factors, LANES + block)
            put(x, (first + block) * size, first_factor, second_factor, data, place + codes_at)
        return peak, stored & 0x7C00 == 0x7C00

    return inline(encode_batch)
