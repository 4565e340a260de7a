"""The drop-in for TinyTorch, on plain arrays. The copy is of the float32 tensor."""

from functools import partial

from benchmarks.case import Call, Work
from benchmarks.inputs import weights
from benchmarks.peers.threaded_copy import copy_of


def quantize_int8() -> Work:
    def in_nqk(side: int) -> Call:
        from nqk.compat import tinytorch

        return partial(tinytorch.quantize_int8, weights(side))

    return Work({"nqk": in_nqk, "copy": copy_of()})


def dequantize_int8() -> Work:
    def in_nqk(side: int) -> Call:
        from nqk.compat import tinytorch

        return partial(tinytorch.dequantize_int8, weights(side, "int8"), 0.13, 3)

    return Work({"nqk": in_nqk, "copy": copy_of()})
