"""ggml's block formats."""

from functools import partial

import numpy as np

import nqk
from benchmarks.case import Call, Work
from benchmarks.inputs import importance, ready_buffer, weights
from benchmarks.peers.ggml import threaded_ggml
from benchmarks.peers.threaded_copy import copy_of


def encode(format: str, *, weighted: bool = False, beside_copy: bool = False) -> Work:
    def column_weights(side: int) -> np.ndarray | None:
        return importance(side) if weighted else None

    def in_nqk(side: int) -> Call:
        return partial(nqk.quantize, weights(side), format, importance=column_weights(side))

    def in_ggml(side: int) -> Call:
        return threaded_ggml(weights(side), format, column_weights(side))

    return Work({"nqk": in_nqk, "ggml": in_ggml} | ({"copy": copy_of()} if beside_copy else {}))


def decode(format: str) -> Work:
    def in_nqk(side: int) -> Call:
        q = nqk.quantize(weights(side), format)
        return partial(nqk.dequantize, q, out=ready_buffer(side, np.float32))

    return Work({"nqk": in_nqk, "copy": copy_of()})
