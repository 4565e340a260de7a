"""Microscaling, and the work of bitsandbytes', ONNX Runtime's and torch's users."""

import atexit
import copy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import nqk
from benchmarks.case import Arranged, Call, Work
from benchmarks.inputs import as_tensor, weights
from benchmarks.peers.threaded_copy import copy_of

_BLOCK = 32


def spelled(format: str) -> Work:
    return Work(
        {"nqk": lambda side: partial(nqk.quantize, weights(side), format), "copy": copy_of()}
    )


def bitsandbytes(*, restores: bool) -> Work:
    def setup(is_ours: bool, side: int) -> Call:
        from bitsandbytes import functional

        from nqk.compat import bitsandbytes as drop_in

        module, x = drop_in if is_ours else functional, as_tensor(weights(side))
        if restores:
            return partial(module.dequantize_4bit, *drop_in.quantize_4bit(x, quant_type="nf4"))
        return partial(module.quantize_4bit, x, quant_type="nf4")

    return Work({"nqk": partial(setup, True), "bitsandbytes": partial(setup, False)})


def _nbits_error(side: int, arrays: tuple) -> float:
    codes, scales, zeros = (np.asarray(array).reshape(side, -1) for array in arrays)

    def unpacked(data: np.ndarray) -> np.ndarray:
        return np.stack([data & 15, data >> 4], -1).astype(np.float32).reshape(side, -1)

    zeros = unpacked(zeros) if zeros.dtype == np.uint8 else zeros
    restored = (unpacked(codes).reshape(side, -1, _BLOCK) - zeros[..., None]) * scales[..., None]
    return float(
        np.linalg.norm(restored.reshape(side, -1).T - weights(side)) / np.linalg.norm(weights(side))
    )


def matmul_nbits(*, searches: bool) -> Work:
    """From an array in ONNX's order to the operator's packed inputs."""

    def in_nqk(side: int) -> Call:
        importance = np.ones(side) if searches else None
        quantize = partial(
            nqk.quantize, weights(side).T, "uint4", block=_BLOCK, importance=importance
        )
        return lambda: tuple(nqk.pack(quantize(), "matmul_nbits").values())

    def by_default(side: int) -> Call:
        from onnxruntime.quantization import matmul_nbits_quantizer as host

        quantizer = host.DefaultWeightOnlyQuantizer(host.DefaultWeightOnlyQuantConfig(_BLOCK))
        return partial(quantizer.qbits_block_quant, weights(side))

    def by_hqq(side: int) -> Call:
        import torch
        from onnxruntime.quantization import matmul_nbits_quantizer as host

        quantizer = host.HQQWeightOnlyQuantizer(host.HQQWeightOnlyQuantConfig(_BLOCK))

        def run() -> tuple:
            codes, scales, zeros = quantizer.quantize_internal(
                as_tensor(weights(side)).T, group_size=_BLOCK
            )
            packed = torch.zeros((side, side // 2), dtype=torch.uint8)
            quantizer.pack_on_row_fast_248bit(packed, codes.contiguous(), 4)
            return packed, scales, zeros

        return run

    peer = {"hqq": by_hqq} if searches else {"onnxruntime": by_default}
    return Work({"nqk": in_nqk, **peer}, _nbits_error)


def quantize_matmuls() -> Work:
    def in_nqk(side: int) -> Call:
        from devtools.onnx_models import matmul_model
        from nqk.compat import onnx

        original, fresh = matmul_model(weights(side)), []

        def reset() -> None:
            fresh[:] = [copy.deepcopy(original)]

        return Arranged(lambda: onnx.quantize_matmuls(fresh[0]), reset=reset)

    return Work({"nqk": in_nqk, "copy": copy_of()})


def handing_over(function: str) -> Work:
    """`nqk.pack`, `nqk.save`, `nqk.load` or `nqk.concatenate`."""

    def in_nqk(side: int) -> Call:
        atexit.register((folder := TemporaryDirectory(prefix="nqk-bench-")).cleanup)
        q, path = nqk.quantize(weights(side), "uint4", block=_BLOCK), Path(folder.name, "saved")
        nqk.save(path, {"q": q})
        arguments = {"pack": (q, "compressed-tensors"), "save": (path, {"q": q}), "load": (path,)}
        arguments["concatenate"] = ([q[: side // 2], q[side // 2 :]],)
        return partial(getattr(nqk, function), *arguments[function])

    return Work({"nqk": in_nqk, "copy": copy_of()})


def in_torch(function: str) -> Work:
    def in_nqk(side: int) -> Call:
        import torch

        from nqk.compat import torch as ours

        x, layer = as_tensor(weights(side)), torch.nn.Linear(side, side)
        arguments = {
            "cast": (x, "bf16"),
            "round": (x,),
            "quantize": (x, "uint4:32"),
            "dequantize": (nqk.quantize(x, "uint4:32"),),
            "fake_quantize": (x, "uint4:32"),
            "round_weights": (layer, "uint4:32"),
        }
        return partial(getattr(ours, function), *arguments[function])

    return Work({"nqk": in_nqk, "copy": copy_of()})
