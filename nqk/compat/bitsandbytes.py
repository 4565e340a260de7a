"""bitsandbytes' `quantize_4bit` and `dequantize_4bit`, for tensors on the CPU."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import numpy as np

from nqk._api import arrays as _arrays
from nqk._api.output import Output as _Output
from nqk._kernels.normal_floats import LEVELS as _NF4_LEVELS
from nqk.compat._bitsandbytes import blocks as _blocks
from nqk.compat._libraries import import_library as _import_library

_torch: Any = _import_library("torch", "torch")
_library: Any = _import_library("bitsandbytes.functional", "bitsandbytes")

__all__ = ["dequantize_4bit", "quantize_4bit"]

_LENGTHS = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_FP4_MAGNITUDES = (0, 0.0625, 8, 12, 4, 6, 2, 3)
_DTYPES = {
    _torch.float32: _arrays.FLOAT32,
    _torch.float16: _arrays.FLOAT16,
    _torch.bfloat16: _arrays.BFLOAT16,
}


def _is_served(tensor: Any, dtype: Any, length: object, kind: object) -> bool:
    """Whether nqk handles this call. bitsandbytes takes the rest, or gives its own error."""
    return (
        not _torch.compiler.is_compiling()
        and isinstance(tensor, _torch.Tensor)
        and tensor.device.type == "cpu"
        and tensor.numel() > 0
        and dtype in _DTYPES
        and length in _LENGTHS
        and kind in ("nf4", "fp4")
    )


@functools.cache
def _levels(kind: str) -> tuple[_arrays.Array, _arrays.Array]:
    """The float32 levels and their sorted order, which is torch's since FP4 has two zeros."""
    fp4 = np.array([*_FP4_MAGNITUDES, *(-size for size in _FP4_MAGNITUDES)], np.float32)
    levels = _NF4_LEVELS.copy() if kind == "nf4" else fp4 / fp4.max()
    return levels, _torch.from_numpy(levels).argsort().numpy()


def quantize_4bit(
    A: Any,
    absmax: Any = None,
    out: Any = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_type: str = "fp4",
    quant_storage: Any = _torch.uint8,
) -> tuple[Any, Any]:
    """The packed codes of `A`, and bitsandbytes' `QuantState`. A NaN raises `QuantizationError`.

    >>> packed, state = quantize_4bit(torch.ones(2, 64), quant_type="nf4")
    >>> packed.shape, state.absmax
    (torch.Size([64, 1]), tensor([1., 1.]))
    """
    length = 64 if blocksize is None else blocksize
    if not _is_served(A, getattr(A, "dtype", None), length, quant_type):
        options = blocksize, compress_statistics, quant_type, quant_storage
        theirs: tuple[Any, Any] = inspect.unwrap(_library.quantize_4bit)(A, absmax, out, *options)
        return theirs
    values, (levels, order) = _arrays.as_floats(A, "A"), _levels(quant_type)
    arrays = _blocks.quantize(values, int(length), levels, order, quant_storage.itemsize)
    packed, peaks = map(_torch.from_numpy, arrays)
    packed, offset, inner = packed.view(quant_storage)[:, None], None, None
    if compress_statistics:
        offset = peaks.mean()
        peaks, inner = _library.quantize_blockwise(peaks - offset, blocksize=256)
    peaks = peaks if absmax is None else absmax.copy_(peaks)
    code = _torch.from_numpy(levels.copy())
    state = _library.QuantState(peaks, A.shape, code, length, quant_type, A.dtype, offset, inner)
    return packed if out is None else out.copy_(packed), state


def _unrepacked(data: _arrays.Array, rows: int, columns: int) -> _arrays.Array:
    """The usual bytes, from the tiles of 32 rows that bitsandbytes makes for its CPU kernel.

    In a tile, the low halves of the bytes hold 16 rows of two columns, and the high halves 16 more.
    """
    tiles = data.reshape(rows // 32, 1, columns // 2, 16, 2)
    codes = np.concatenate([tiles & 15, tiles >> 4], axis=1)
    return np.ravel((codes[..., 0] << 4 | codes[..., 1]).transpose(0, 1, 3, 2))


def _restored(packed: Any, state: Any, dtype: Any, out: Any = None) -> Any:
    peaks = state.absmax
    if state.nested:
        peaks = _library.dequantize_blockwise(peaks, state.state2) + state.offset
    data = _arrays.clean(_arrays.as_array(packed)).reshape(-1).view(np.uint8)
    if getattr(state, "packing_format_for_cpu", False):
        data = _unrepacked(data, *state.shape)
    # The repack transposes the scales too, and bitsandbytes leaves them so when it undoes the rest.
    if peaks.dtype == _torch.bfloat16 and peaks.ndim == 2 and peaks.shape[1] == state.shape[0]:
        peaks = peaks.T.flatten()
    scales, levels = _arrays.as_floats(peaks.float(), "absmax"), _levels(state.quant_type)[0]
    output = _Output(out, tuple(state.shape), _DTYPES[dtype], others=[data, scales])
    _blocks.dequantize(data, scales, int(state.blocksize), levels, output.buffer)
    return _arrays.as_tensor(output.deliver(), _torch)


def dequantize_4bit(
    A: Any,
    quant_state: Any = None,
    absmax: Any = None,
    out: Any = None,
    blocksize: int | None = None,
    quant_type: str = "fp4",
) -> Any:
    """The values that the packed codes `A` stand for. With no state, pass `absmax` and `out`.

    >>> dequantize_4bit(*quantize_4bit(torch.tensor([[2.0, -2.0, 0.0]])))
    tensor([[ 2., -2.,  0.]])
    """
    state = quant_state
    if state is None and absmax is not None and out is not None:
        length = 64 if blocksize is None else blocksize
        state = _library.QuantState(absmax, out.shape, None, length, quant_type, out.dtype)
    if state is None or not _is_served(A, state.dtype, state.blocksize, state.quant_type):
        options = absmax, out, blocksize, quant_type
        return inspect.unwrap(_library.dequantize_4bit)(A, quant_state, *options)
    if getattr(state, "packing_format_for_cpu", False) and not A.is_contiguous():
        return _restored(A.t(), state, state.dtype, out).t()
    values = _restored(A, state, state.dtype, out)
    return values.t() if A.shape[0] == 1 else values


def _plain_product(inputs: Any, packed: Any, state: Any, bias: Any) -> Any:
    """A layer's output, or None where bitsandbytes has its own way: for gradients, say."""
    is_plain = (
        state is not None
        and _is_served(packed, inputs.dtype, state.blocksize, state.quant_type)
        and tuple(state.shape[1:]) == tuple(inputs.shape[-1:])
        and not getattr(state, "packing_format_for_cpu", False)
    )
    is_trained = inputs.requires_grad or (bias is not None and bias.requires_grad)
    if not is_plain or (is_trained and _torch.is_grad_enabled()):
        return None
    return _torch.nn.functional.linear(inputs, _restored(packed, state, inputs.dtype), bias)
