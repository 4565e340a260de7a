"""Packing codes of up to 8 bits, low bits first. A 64-bit lane holds eight codes."""

import math
from collections.abc import Callable

import numpy as np

from nqk._runtime.arithmetic import bitcast, splat
from nqk._runtime.jit import specialized
from nqk._runtime.lanes import greatest_lane, shuffler
from nqk._runtime.memory import Array, load_lanes, store

CODES_IN_A_STEP = 64


def _in_each_field(bits: int, field: int) -> np.uint64:
    """A word with the low `bits` bits of each `field` bits set."""
    return np.uint64(sum((1 << bits) - 1 << start for start in range(0, 64, field)))


@specialized
def packer(bits: int) -> Callable[..., tuple[int, int]]:
    ones, twos, fours = (_in_each_field(bits * n, 16 * n) for n in (1, 2, 4))
    run = 8 // math.gcd(bits, 8)  # the fewest codes that fill whole bytes
    firsts, half = range(0, CODES_IN_A_STEP, run), 1 << bits - 1
    close_gaps = shuffler(first + byte for first in firsts for byte in range(run * bits // 8))

    def pack(codes: Array, data: Array, start: int, stop: int) -> tuple[int, int]:
        """Returns bytes whose top bit is the highest of any code, and of any code plus `half`."""
        plain = raised = splat(0, load_lanes(CODES_IN_A_STEP, codes, start, 0))
        for at in range(start, stop, CODES_IN_A_STEP):
            given = load_lanes(CODES_IN_A_STEP, codes, at, stop - at)
            plain, raised, words = plain | given, raised | (given + half), bitcast(given, np.uint64)
            if run > 1:
                words = (words & ones) | ((words >> 8) & ones) << bits
            if run > 2:
                words = (words & twos) | ((words >> 16) & twos) << 2 * bits
            if run > 4:
                words = (words & fours) | ((words >> 32) & fours) << 4 * bits
            first = (at >> 3) * bits
            store(data, first, close_gaps(bitcast(words, np.uint8)), len(data) - first)
        return greatest_lane(plain), greatest_lane(raised)

    return pack


@specialized
def unpacker(bits: int) -> Callable[..., None]:
    ones, twos, fours = (_in_each_field(bits * n, 16 * n) for n in (1, 2, 4))
    open_gaps = shuffler(
        bits * word + min(byte, bits - 1) for word in range(8) for byte in range(8)
    )
    bytes_in_a_step = 8 * bits

    def unpack(data: Array, codes: Array, sign_bit: int, start: int, stop: int) -> None:
        for at in range(start, stop, CODES_IN_A_STEP):
            first = (at >> 3) * bits
            packed = load_lanes(bytes_in_a_step, data, first, len(data) - first)
            words = bitcast(open_gaps(packed), np.uint64)
            words = (words & fours) | ((words >> 4 * bits) & fours) << 32
            words = (words & twos) | ((words >> 2 * bits) & twos) << 16
            words = (words & ones) | ((words >> bits) & ones) << 8
            store(codes, at, (bitcast(words, np.uint8) ^ sign_bit) - sign_bit, stop - at)

    return unpack
