"""Quantizing with scales found from the data, and restoring."""

from functools import partial
from importlib import import_module

import numpy as np

import nqk
from benchmarks.case import Call, Work
from benchmarks.inputs import as_tensor, importance, ready_buffer, weights
from benchmarks.peers.threaded_copy import copy_of

Block = int | tuple[int, int] | None


def _in_blocks(array: np.ndarray, block: Block) -> np.ndarray:
    """A view whose axes 1 and 3 run within a block."""
    sizes = (-1, -1) if block is None else block if isinstance(block, tuple) else (1, block)
    (rows, columns), (height, width) = array.shape, sizes
    height, width = rows if height < 0 else height, columns if width < 0 else width
    return array.reshape(rows // height, height, columns // width, width)


def _by_array_operations(xp, x, format: str, symmetric: bool):
    """Affine quantization as NumPy or torch users write it, reusing one temporary."""
    grid = nqk.FORMATS[format]
    x = xp.asarray(x, dtype=xp.float32)
    low, high = xp.amin(x, (1, 3), keepdims=True), xp.amax(x, (1, 3), keepdims=True)
    low, high = low.clip(max=0), high.clip(min=0)
    if symmetric:
        scale, zero_point = xp.maximum(high, -low) / grid.highest, None
    else:
        scale = (high - low) / (grid.highest - grid.lowest)
        zero_point = grid.lowest - xp.round(low / scale)
    codes = x / scale
    xp.round(codes, out=codes)
    if not symmetric:
        codes += zero_point
    xp.clip(codes, grid.lowest, grid.highest, out=codes)
    return xp.asarray(codes, dtype=getattr(xp, grid.dtype.name)), scale, zero_point


def quantize(format: str, block: Block, source: str = "float32", symmetric: bool = False) -> Work:
    def in_nqk(side: int) -> Call:
        x = weights(side, source)
        return partial(nqk.quantize, x, format, block=block, symmetric=symmetric)

    def in_library(name: str, convert):
        return lambda side: partial(
            _by_array_operations,
            import_module(name),
            convert(_in_blocks(weights(side, source), block)),
            format,
            symmetric,
        )

    contenders = {"nqk": in_nqk, "copy": copy_of(source)}
    if source != "float32":
        contenders["float32 copy"] = copy_of()
    peers = {"torch": in_library("torch", as_tensor), "numpy": in_library("numpy", np.asarray)}
    return Work(contenders | peers)


def search(format: str, block: Block) -> Work:
    """With importance, beside the same call without."""

    def in_nqk(side: int) -> Call:
        x = weights(side)
        return partial(nqk.quantize, x, format, block=block, importance=importance(side))

    return Work({"nqk": in_nqk, "plain": quantize(format, block).contenders["nqk"]})


def dequantize(format: str, block: Block) -> Work:
    """To a ready float32 buffer. The copy is of the float32 tensor, which is the larger side."""

    def in_nqk(side: int) -> Call:
        tensor = nqk.quantize(weights(side), format, block=block)
        return partial(nqk.dequantize, tensor, out=ready_buffer(side, np.float32))

    def in_torch(side: int) -> Call:
        tensor = nqk.quantize(weights(side), format, block=block)
        arrays = (tensor.codes, ready_buffer(side, np.float32))
        codes, out = (as_tensor(_in_blocks(array.copy(), block)) for array in arrays)
        scale, zero_point = (
            as_tensor(array.astype(np.float32)[:, None, :, None])
            for array in (tensor.scale, tensor.zero_point)
        )
        return lambda: out.copy_(codes).sub_(zero_point).mul_(scale)

    return Work({"nqk": in_nqk, "copy": copy_of(), "torch": in_torch})
