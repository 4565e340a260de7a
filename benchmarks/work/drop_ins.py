"""coremltools and Keras through their own functions, with and without `nqk.patch`."""

import os
from collections.abc import Callable
from functools import cache, partial

import numpy as np

import nqk
from benchmarks.case import Call, Setup, Work
from benchmarks.inputs import as_tensor, hessian, weights

os.environ["KERAS_BACKEND"] = "torch"  # Keras reads this once, as it is imported.


def _both_ways(
    host: str, function: Callable[[], Callable], arguments: Callable
) -> dict[str, Setup]:
    """`function` looks the host's function up, and `arguments` binds it for a side."""

    def patched(side: int) -> Call:
        with nqk.patch(host):
            return arguments(function(), side)

    return {"nqk": patched, host: lambda side: arguments(function(), side)}


def _in_coremltools(name: str, arguments: Callable[[int], tuple]) -> Work:
    def function() -> Callable:
        from coremltools.optimize import _utils

        return getattr(_utils, name)

    return Work(_both_ways("coremltools", function, lambda f, side: partial(f, *arguments(side))))


def compute_qparams(dtype: str, bits: int, mode: str, block_sizes: list[int]) -> Work:
    options = bits, True, mode, np.int8, block_sizes
    return _in_coremltools("compute_qparams", lambda side: (weights(side, dtype), *options))


def quantize_weight() -> Work:
    options = 1, 8, True, "LINEAR", np.int8
    return _in_coremltools("quantize_weight", lambda side: (weights(side), *options))


def quantize_weight_by_dtype() -> Work:
    def arguments(side: int) -> tuple:
        from coremltools.converters.mil.mil import types

        return weights(side), 1, types.int8, "LINEAR"

    return _in_coremltools("quantize_weight_by_dtype", arguments)


def dequantize_by_scale_and_zp() -> Work:
    def arguments(side: int) -> tuple:
        q = nqk.quantize(weights(side), "int8", block=-1)
        return q.codes, q.scale, q.zero_point

    return _in_coremltools("dequantize_by_scale_and_zp", arguments)


@cache
def _damped_hessian(side: int) -> np.ndarray:
    return hessian(side) + np.eye(side, dtype=np.float32) * (hessian(side).diagonal().mean() / 100)


def _layer_error(side: int, result: tuple) -> float:
    codes, scale, zero, groups = (tensor.numpy() for tensor in result)
    error = weights(side) - (codes - zero[:, groups]) * scale[:, groups]
    return float(np.sum(error @ hessian(side) * error, dtype=np.float64))


def gptq_quantize_matrix(group_size: int, activation_order: bool = False) -> Work:
    def function() -> Callable:
        from keras.src.quantizers import gptq

        return gptq.gptq_quantize_matrix

    def arguments(solve: Callable, side: int) -> Call:
        from keras.src.quantizers.quantizers import compute_quantization_parameters

        return partial(
            solve,
            as_tensor(weights(side)),
            hessian=as_tensor(_damped_hessian(side)),
            group_size=group_size,
            activation_order=activation_order,
            compute_scale_zero=partial(compute_quantization_parameters, bits=4, per_channel=True),
        )

    return Work(_both_ways("keras", function, arguments), error=_layer_error)
