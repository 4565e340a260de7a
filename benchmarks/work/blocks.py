"""ggml's block formats."""

from functools import partial

import numpy as np

import nqk
from benchmarks.case import Arranged, Call, Work
from benchmarks.inputs import importance, ready_buffer, weights
from benchmarks.peers.threaded_copy import copy_of

_SEARCHED_SHARE = 8
_SEARCHED = {"q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"}


def encode(format: str, *, weighted: bool = False, beside_copy: bool = False) -> Work:
    """ggml's searches take seconds, and the same time for each row, so they get an eighth."""

    def column_weights(side: int) -> np.ndarray | None:
        return importance(side) if weighted else None

    def in_nqk(side: int) -> Call:
        return partial(nqk.quantize, weights(side), format, importance=column_weights(side))

    def in_ggml(side: int) -> Call:
        from benchmarks.peers.ggml import threaded_ggml

        rows = side // _SEARCHED_SHARE if weighted or format in _SEARCHED else side
        call = threaded_ggml(weights(side)[:rows], format, column_weights(side), side * side)
        return Arranged(call, share=rows / side)

    return Work({"nqk": in_nqk, "ggml": in_ggml} | ({"copy": copy_of()} if beside_copy else {}))


def encode_float8() -> Work:
    """ggml's F8_E4M3 has no blocks or scales, so it is a cast."""

    def in_nqk(side: int) -> Call:
        return lambda: nqk.cast(weights(side), "float8_e4m3fn").view(np.uint8)

    return Work(encode("f8_e4m3", beside_copy=True).contenders | {"nqk": in_nqk})


def decode(format: str) -> Work:
    def in_nqk(side: int) -> Call:
        q = nqk.quantize(weights(side), format)
        return partial(nqk.dequantize, q, out=ready_buffer(side, np.float32))

    return Work({"nqk": in_nqk, "copy": copy_of()})
