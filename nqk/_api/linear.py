"""`nqk.quantize_linear` and `nqk.dequantize_linear`: ONNX's operators, on plain arrays."""

import operator
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from nqk._api.affine import decode, encode
from nqk._api.arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    as_array,
    as_floats,
    as_integers,
    clean,
    is_plain_python,
    refuse_first,
)
from nqk._api.blocks import Shape, block_shape, grid_shape
from nqk._api.output import Output
from nqk._api.parameters import check_range, check_scales, grid_of
from nqk._formats import IntegerFormat, find_format
from nqk._runtime.float_mode import in_standard_float_mode

_FORMAT_OF_TYPE = {
    np.dtype(getattr(np, name, None) or getattr(ml_dtypes, name)): name
    for name in ("int2", "uint2", "int4", "uint4", "int8", "uint8", "int16", "uint16")
}
_INT32 = IntegerFormat("int32", 32, "what DequantizeLinear takes for biases", signed=True)


def _block_of(shape: Shape, scale: Array, axis: int, block_size: int) -> Shape:
    """The blocks that a scale's shape implies. One element is per-tensor, whatever the axis."""
    axis, block_size = operator.index(axis), operator.index(block_size)
    if block_size < 0:
        raise ValueError(f"block_size cannot be negative, but is {block_size}")
    if scale.size == 1:
        return block_shape(None, shape)
    if not -len(shape) <= axis < len(shape):
        raise ValueError(
            f"axis {axis} does not fit shape {shape}; it needs {-len(shape)}..{len(shape) - 1}"
        )
    sizes = [1 if block_size else -1] * len(shape)
    sizes[axis] = block_size or 1
    block = block_shape(sizes, shape)
    needed = grid_shape(shape, block) if block_size else (shape[axis],)
    if scale.shape != needed:
        raise ValueError(
            f"scale has shape {scale.shape}; shape {shape} with axis={axis} and "
            f"block_size={block_size} needs {needed}, or a single element"
        )
    return block


def _as_codes(value: object, name: str) -> tuple[Array, str | None]:
    """An array of one of NumPy's integer types, and the format that its own type names."""
    format = None if is_plain_python(value) else _FORMAT_OF_TYPE.get(clean(as_array(value)).dtype)
    return as_integers(value, name), format


def _zero_points(given: Array | None, scale: Array, row: IntegerFormat, dtype: Any) -> Array:
    if given is None:
        return np.zeros(1, dtype)
    if given.size != 1 and given.shape != scale.shape:
        raise ValueError(
            f"zero_point has shape {given.shape}; it needs the scale's, {scale.shape}, "
            "or a single element"
        )
    if _FORMAT_OF_TYPE.get(given.dtype) != row.name:
        check_range(given, "zero_point", row.lowest, row.highest, row.name)
    return given.astype(dtype, copy=False)


def _scales(scale: Array, dtype: np.dtype[Any]) -> Array:
    """Checked scales, made no wider than `dtype`."""
    if scale.itemsize > dtype.itemsize:
        with np.errstate(all="ignore"):
            scale = scale.astype(dtype)
    check_scales(scale)
    return scale


@in_standard_float_mode
def quantize_linear(
    x: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike | None = None,
    *,
    format: str | None = None,
    axis: int = 1,
    block_size: int = 0,
    saturate: bool = True,
    out: Array | None = None,
) -> Array:
    """`clip(round_half_even(x / scale) + zero_point)`, as ONNX's QuantizeLinear.

    A scale of one element is for the whole tensor, a 1-D one lies along `axis`, and with
    `block_size` it has `x`'s rank. `format` defaults to the zero point's type, or else uint8.
    Integer codes always saturate, infinities too. A NaN raises `QuantizationError`.
    """
    if getattr(x, "dtype", None) == np.int32:
        x = np.asarray(x, FLOAT32)
    values = as_floats(x, "x")
    zeros, implied = (None, None) if zero_point is None else _as_codes(zero_point, "zero_point")
    row = find_format(implied or "uint8" if format is None else format, IntegerFormat)
    scales = _scales(as_floats(scale, "scale"), FLOAT64 if values.dtype == FLOAT64 else FLOAT32)
    block = _block_of(values.shape, scales, axis, block_size)
    zeros = _zero_points(zeros, scales, row, row.dtype)
    output = Output(out, values.shape, row.dtype, x, (scale, zero_point), can_fail=True)
    if encode(values, scales, zeros, output.buffer, block, grid_of(row, symmetric=False)):
        refuse_first(values, np.isnan, "x", f"which has no {row.name} code")
    return output.deliver()


@in_standard_float_mode
def dequantize_linear(
    codes: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    out: Array | None = None,
) -> Array:
    """`(codes - zero_point) * scale` in the scale's type, as ONNX's DequantizeLinear.

    The scale's shape is read as in `quantize_linear`. Python numbers give float32.
    """
    integers, format = _as_codes(codes, "codes")
    row = find_format(format, IntegerFormat) if format else _INT32
    if format is None and integers.dtype != np.int32:
        check_range(integers, "codes", row.lowest, row.highest, row.name)
        integers = integers.astype(np.int32)
    scales = _scales(as_floats(scale, "scale"), FLOAT32 if is_plain_python(scale) else FLOAT64)
    block = _block_of(integers.shape, scales, axis, block_size)
    zeros = None if zero_point is None else _as_codes(zero_point, "zero_point")[0]
    zeros = _zero_points(zeros, scales, row, integers.dtype)
    output = Output(out, integers.shape, scales.dtype, codes, (scale, zero_point))
    decode(integers, scales, zeros, output.buffer, block, clamp=False)
    return output.deliver()
