"""QuantizeLinear and DequantizeLinear of int8 with given parameters, into a ready buffer."""

from functools import partial

import numpy as np

import nqk
from benchmarks.case import Call, Work
from benchmarks.inputs import as_tensor, ready_buffer, weights
from benchmarks.peers.threaded_copy import copy_of


def _parameters(per_row: bool, side: int) -> tuple[np.ndarray, np.ndarray]:
    scale = np.linspace(0.11, 0.17, side) if per_row else 0.13
    return np.array(scale, np.float32), np.full(np.shape(scale), 3, np.int8)


def quantize_linear(per_row: bool) -> Work:
    parameters = partial(_parameters, per_row)

    def in_nqk(side: int) -> Call:
        out = ready_buffer(side, np.int8)
        return partial(nqk.quantize_linear, weights(side), *parameters(side), axis=0, out=out)

    def in_onnx_runtime(side: int) -> Call:
        from benchmarks.peers.onnx_runtime import bound_operator

        out = ready_buffer(side, np.int8)
        return bound_operator("QuantizeLinear", weights(side), out, *parameters(side), axis=0)

    def in_torch(side: int) -> Call:
        import torch

        x, (scale, zero) = as_tensor(weights(side)), map(as_tensor, parameters(side))
        if per_row:
            # This form cannot write to a given tensor, so its time includes allocating one.
            return partial(torch.quantize_per_channel, x, scale, zero, 0, torch.qint8)
        # Copying floats into a quantized tensor runs torch's fused kernel in place.
        out = torch.quantize_per_tensor(x, scale.item(), zero.item(), torch.qint8)
        return partial(out.copy_, x)

    return Work(
        {"nqk": in_nqk, "copy": copy_of(), "torch": in_torch, "onnxruntime": in_onnx_runtime}
    )


def dequantize_linear(per_row: bool) -> Work:
    def arrays(side: int) -> tuple[np.ndarray, ...]:
        codes = weights(side).astype(np.int8)
        return codes, ready_buffer(side, np.float32), *_parameters(per_row, side)

    def in_nqk(side: int) -> Call:
        codes, out, *parameters = arrays(side)
        return partial(nqk.dequantize_linear, codes, *parameters, axis=0, out=out)

    def in_onnx_runtime(side: int) -> Call:
        from benchmarks.peers.onnx_runtime import bound_operator

        return bound_operator("DequantizeLinear", *arrays(side), axis=0)

    return Work({"nqk": in_nqk, "copy": copy_of(), "onnxruntime": in_onnx_runtime})
