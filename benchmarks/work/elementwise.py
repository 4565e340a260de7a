"""Casts and rounding, into a ready buffer."""

from functools import partial
from importlib import import_module

import numpy as np

import nqk
from benchmarks.case import Call, Work
from benchmarks.inputs import as_tensor, ready_buffer, weights
from benchmarks.peers.threaded_copy import copy_of

# The modes that NumPy and torch have as one operation.
_ROUNDERS = {"half_even": "round", "toward_zero": "trunc", "floor": "floor", "ceil": "ceil"}


def cast(dtype: str) -> Work:
    def arrays(side: int) -> tuple[np.ndarray, np.ndarray]:
        return weights(side), ready_buffer(side, nqk.FORMATS[dtype].dtype)

    def in_nqk(side: int) -> Call:
        x, out = arrays(side)
        return partial(nqk.cast, x, dtype, out=out)

    def in_torch(side: int) -> Call:
        x, out = map(as_tensor, arrays(side))
        return partial(out.copy_, x)

    def in_onnx_runtime(side: int) -> Call:
        from benchmarks.peers.onnx_runtime import bound_operator, element_type

        x, out = arrays(side)
        return bound_operator("Cast", x, out, to=element_type(out))

    def in_numpy(side: int) -> Call:
        x, out = arrays(side)

        def convert() -> np.ndarray:
            np.copyto(out, x, casting="unsafe")
            return out

        return convert

    peers = {"torch": in_torch, "onnxruntime": in_onnx_runtime, "numpy": in_numpy}
    return Work({"nqk": in_nqk, "copy": copy_of(), **peers})


def allocating_cast(dtype: str) -> Work:
    """Without a buffer, as a small array is cast."""
    return Work(
        {
            "nqk": lambda side: partial(nqk.cast, weights(side), dtype),
            "numpy": lambda side: partial(weights(side).astype, nqk.FORMATS[dtype].dtype),
        }
    )


def minifloat_cast(source: str, target: str) -> Work:
    """Either way, the yardstick is the copy of the float32 tensor."""

    def in_nqk(side: int) -> Call:
        out = ready_buffer(side, nqk.FORMATS[target].dtype)
        return partial(nqk.cast, weights(side, source), target, out=out)

    return Work({"nqk": in_nqk, "copy": copy_of()})


def rounding(mode: str) -> Work:
    seed = 0 if mode == "stochastic" else None

    def in_nqk(side: int) -> Call:
        out = ready_buffer(side, np.float32)
        return partial(nqk.round, weights(side), mode, seed=seed, out=out)

    def in_library(name: str, convert, side: int) -> Call:
        function = getattr(import_module(name), _ROUNDERS[mode])
        return partial(function, convert(weights(side)), out=convert(ready_buffer(side, "f4")))

    contenders = {"nqk": in_nqk, "copy": copy_of()}
    if mode in _ROUNDERS:
        contenders["torch"] = partial(in_library, "torch", as_tensor)
        contenders["numpy"] = partial(in_library, "numpy", np.asarray)
    return Work(contenders)
