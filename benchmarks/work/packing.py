"""Packing 4-bit codes two to a byte. The copy is of the codes."""

from functools import partial

import numpy as np

import nqk
from benchmarks.case import Call, Work
from benchmarks.inputs import weights
from benchmarks.peers.threaded_copy import copy_of


def _codes(side: int) -> np.ndarray:
    return weights(side, "int8").view(np.uint8).ravel() & 15


def _packed(codes: np.ndarray) -> np.ndarray:
    return codes[::2] | codes[1::2] << 4


def _unpacked(data: np.ndarray) -> np.ndarray:
    codes = np.empty(2 * data.size, np.uint8)
    codes[::2], codes[1::2] = data & 15, data >> 4
    return codes


def pack_nibbles() -> Work:
    return Work(
        {
            "nqk": lambda side: partial(nqk.pack_bits, _codes(side), 4),
            "copy": copy_of("int8"),
            "numpy": lambda side: partial(_packed, _codes(side)),
        }
    )


def unpack_nibbles() -> Work:
    def in_nqk(side: int) -> Call:
        return partial(nqk.unpack_bits, _packed(_codes(side)), 4, count=side * side)

    def in_numpy(side: int) -> Call:
        return partial(_unpacked, _packed(_codes(side)))

    return Work({"nqk": in_nqk, "copy": copy_of("int8"), "numpy": in_numpy})
