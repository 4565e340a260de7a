"""The weight quantizers of `coremltools.optimize._utils`. See docs/drop-ins.md."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from nqk._api.arrays import Array as _Array
from nqk.compat._coremltools import quantizers as _coreml
from nqk.compat._libraries import import_library as _import_library

__all__ = [
    "compute_qparams",
    "compute_qparams_by_dtype",
    "dequantize_by_scale_and_zp",
    "quantize_weight",
    "quantize_weight_by_dtype",
]

_Quantized = tuple[_Array, _Array, _Array | None]
_FLOATS = (np.float16, np.float32, np.float64)
_SYMMETRIC, _MODES = "LINEAR_SYMMETRIC", ("LINEAR", "LINEAR_SYMMETRIC")


def _library() -> Any:
    return _import_library("coremltools.optimize._utils", "coremltools")


def _in_library(name: str, *arguments: object) -> Any:
    """Calls coremltools' own function, even while it is patched."""
    return inspect.unwrap(getattr(_library(), name))(*arguments)


def _is_served(weight: object, dtype: Any, mode: str) -> bool:
    return (
        isinstance(weight, np.ndarray)
        and weight.dtype.type in _FLOATS
        and weight.size > 0
        and mode in _MODES
        and _library().types.is_int(dtype)
        and dtype.get_bitwidth() <= _coreml.MOST_BITS
    )


def _quantize(
    weight: _Array, block: Sequence[int], dtype: Any, mode: str, *, float_codes: bool
) -> _Quantized:
    grid = dtype.get_bitwidth(), not dtype.is_unsigned(), mode == _SYMMETRIC
    sizes = tuple(map(int, block))
    return _coreml.quantize(np.asarray(weight), sizes, *grid, float_codes=float_codes)


def quantize_weight(
    weight: _Array,
    axes: int | tuple[int, ...],
    nbits: int,
    signed: bool,
    quantization_mode: str,
    dtype: Any,
) -> _Quantized:
    """`quantize_weight_by_dtype`, with codes and zero points of the NumPy type `dtype`.

    >>> quantize_weight(np.float32([[0, 255]]), 1, 8, False, "LINEAR", np.uint8)[0].tolist()
    [[0, 255]]
    """
    builtin = _library().types.get_nbits_int_builtin_type(nbits, signed)
    codes, scale, zero_point = quantize_weight_by_dtype(weight, axes, builtin, quantization_mode)
    return codes.astype(dtype), scale, None if zero_point is None else zero_point.astype(dtype)


def quantize_weight_by_dtype(
    weight: _Array, axes: int | tuple[int, ...], dtype: Any, quantization_mode: str
) -> _Quantized:
    """Float codes, and a squeezed scale and zero point for each slice that spans `axes`.

    >>> from coremltools.converters.mil.mil import types
    >>> quantize_weight_by_dtype(np.float32([[0, 255]]), 1, types.uint8, "LINEAR")[0].tolist()
    [[0.0, 255.0]]
    """
    if not _is_served(weight, dtype, quantization_mode):
        theirs: _Quantized = _in_library(
            "quantize_weight_by_dtype", weight, axes, dtype, quantization_mode
        )
        return theirs
    # NumPy reads `axes` as it does for coremltools, with the same exceptions.
    spanned = np.zeros((2,) * weight.ndim, bool).any(axis=axes, keepdims=True).shape
    block = [n if kept == 1 else 1 for n, kept in zip(weight.shape, spanned, strict=True)]
    codes, scale, zero_point = _quantize(weight, block, dtype, quantization_mode, float_codes=True)
    if zero_point is not None and quantization_mode == _SYMMETRIC:
        zero_point = zero_point.astype(np.float64)
    return codes, scale.squeeze(), None if zero_point is None else zero_point.squeeze()


def compute_qparams(
    weight: _Array,
    nbits: int,
    signed: bool,
    quantization_mode: str,
    dtype: Any,
    block_sizes: Sequence[int],
) -> _Quantized | None:
    """`compute_qparams_by_dtype` for codes of `nbits`. As in coremltools, `dtype` is not read.

    >>> compute_qparams(np.float32([[0, 15]]), 4, False, "LINEAR", None, [1, 2])[0].tolist()
    [[0, 15]]
    """
    builtin = _library().types.get_nbits_int_builtin_type(nbits, signed)
    return compute_qparams_by_dtype(weight, builtin, quantization_mode, block_sizes)


def compute_qparams_by_dtype(
    weight: _Array, dtype: Any, quantization_mode: str, block_sizes: Sequence[int]
) -> _Quantized | None:
    """Codes, scales and zero points by blocks, or None if those do not divide the weight.

    A block size of 0 is a whole axis.

    >>> from coremltools.converters.mil.mil import types
    >>> compute_qparams_by_dtype(np.float32([[0, 15]]), types.uint4, "LINEAR", [1, 0])[1].tolist()
    [[1.0]]
    """
    if not (
        _is_served(weight, dtype, quantization_mode)
        and len(block_sizes) == weight.ndim
        and all(isinstance(size, int | np.integer) for size in block_sizes)
        and not any(
            n % max(int(size), 1) for n, size in zip(weight.shape, block_sizes, strict=True)
        )
    ):
        theirs: _Quantized | None = _in_library(
            "compute_qparams_by_dtype", weight, dtype, quantization_mode, block_sizes
        )
        return theirs
    block = [size if size > 0 else n for n, size in zip(weight.shape, block_sizes, strict=True)]
    codes, scale, zero_point = _quantize(weight, block, dtype, quantization_mode, float_codes=False)
    tagged = _library().types.nptype_from_builtin(dtype)  # its metadata tells 4 bits from 8
    return codes.view(tagged), scale, None if zero_point is None else zero_point.view(tagged)


def _covers(parameters: _Array, codes: _Array) -> bool:
    return parameters.ndim == codes.ndim and all(
        0 < count <= length and length % count == 0
        for count, length in zip(parameters.shape, codes.shape, strict=True)
    )


def dequantize_by_scale_and_zp(
    quantized_data: _Array, scale: _Array, zero_point: _Array | None, axis: int | None = None
) -> _Array:
    """`(quantized_data - zero_point) * scale`, in the scale's type.

    The parameters are scalars, vectors along `axis`, or one for each block.

    >>> dequantize_by_scale_and_zp(np.int8([[-2, 4]]), np.float32([[0.5]]), None).tolist()
    [[-1.0, 2.0]]
    """
    promote = _library().promote_rank_to_same_as_data
    scales = promote(scale, quantized_data, axis)
    zeros = None if zero_point is None else promote(zero_point, quantized_data, axis)
    if (
        isinstance(quantized_data, np.ndarray)
        and scales.dtype.type in _FLOATS
        and all(_covers(given, quantized_data) for given in (scales, zeros) if given is not None)
    ):
        return _coreml.dequantize(np.asarray(quantized_data), np.asarray(scales), zeros)
    theirs: _Array = _in_library(
        "dequantize_by_scale_and_zp", quantized_data, scale, zero_point, axis
    )
    return theirs
