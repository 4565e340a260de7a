"""`nqk.quantize_linear` and `nqk.dequantize_linear`: ONNX's operators, on plain arrays."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from nqk._api.affine import decode, encode
from nqk._api.arrays import (
    FLOAT32,
    FLOAT64,
    MINIFLOATS,
    Array,
    as_array,
    as_floats,
    as_integers,
    clean,
    is_plain_python,
    native,
    working_type,
)
from nqk._api.blocks import Shape, block_shape, grid_shape
from nqk._api.encodings import CodeFormat, grid_of, holds_nan
from nqk._api.output import Output
from nqk._api.parameters import check_range, check_scales, check_zero_points
from nqk._api.values import refuse_first
from nqk._errors import whole_number
from nqk._formats import IntegerFormat, MinifloatFormat, find_format
from nqk._runtime.float_mode import in_standard_float_mode

_FORMAT_OF_TYPE = {
    np.dtype(getattr(np, name, None) or getattr(ml_dtypes, name)): name
    for name in ("int2", "uint2", "int4", "uint4", "int8", "uint8", "int16", "uint16")
} | {dtype: row.name for dtype, row in MINIFLOATS.items()}
_FAMILIES: tuple[type[IntegerFormat | MinifloatFormat], ...] = (IntegerFormat, MinifloatFormat)
_INT32 = IntegerFormat("int32", 32, "what DequantizeLinear takes for biases", signed=True)


def _block_of(shape: Shape, scale: Array, axis: int, block_size: int) -> Shape:
    """The blocks that a scale's shape implies. One element is per-tensor, whatever the axis."""
    axis, block_size = whole_number(axis, "axis"), whole_number(block_size, "block_size")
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


def _format_of(value: object) -> str | None:
    """The format that an array's own type names."""
    if value is None or is_plain_python(value):
        return None
    return _FORMAT_OF_TYPE.get(native(as_array(value).dtype))


def _as_array_once(value: Any) -> Any:
    """Spares each later check a conversion. Python's numbers stay, having no type of their own."""
    return value if value is None or is_plain_python(value) else as_array(value)


def _default_format(zero_point: object) -> str:
    if zero_point is None or is_plain_python(zero_point):
        return "uint8"
    if (format := _format_of(zero_point)) is None:
        dtype = as_integers(zero_point, "zero_point").dtype
        raise ValueError(f"a zero point of type {dtype} names no format of codes; pass format=")
    return format


def _zero_points(zero_point: object, scale: Array, row: CodeFormat, dtype: Any) -> Array:
    given = None if zero_point is None else clean(as_array(zero_point))
    if given is None:
        return np.zeros(1, dtype)
    if given.size != 1 and given.shape != scale.shape:
        raise ValueError(
            f"zero_point has shape {given.shape}; it needs the scale's, {scale.shape}, "
            "or a single element"
        )
    if isinstance(row, MinifloatFormat):
        check_zero_points(given, row)
        return np.zeros(1, dtype)
    if _FORMAT_OF_TYPE.get(given.dtype) == row.name and given.dtype == dtype:
        return given
    integers = as_integers(zero_point, "zero_point")
    check_zero_points(integers, row)
    return integers.astype(dtype, copy=False)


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
    Integer codes always saturate, infinities too. A NaN raises `QuantizationError`, unless the
    format is a float8, which has one.

    >>> nqk.quantize_linear(np.float32([-1, 0.3, 99]), 0.5, format="int8").tolist()
    [-2, 1, 127]
    """
    if getattr(x, "dtype", None) == np.int32:
        x = np.asarray(x, FLOAT32)
    values, zero_point = as_floats(x, "x"), _as_array_once(zero_point)
    row = find_format(_default_format(zero_point) if format is None else format, _FAMILIES)
    scales = _scales(as_floats(scale, "scale"), working_type(values))
    block = _block_of(values.shape, scales, axis, block_size)
    zeros = _zero_points(zero_point, scales, row, row.dtype)
    grid = grid_of(row, saturate=saturate, adds_zero=zero_point is not None and row.bits < 8)
    output = Output(out, values.shape, zeros.dtype, x, (scale, zero_point), can_fail=True)
    if encode(values, scales, zeros, output.buffer, block, grid) and not holds_nan(row):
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

    >>> nqk.dequantize_linear(np.uint8([0, 3]), 0.5, 1).tolist()
    [-0.5, 1.0]
    """
    format, zero_point = _format_of(codes), _as_array_once(zero_point)
    row = find_format(format, _FAMILIES) if format else _INT32
    stored = (
        clean(as_array(codes)) if isinstance(row, MinifloatFormat) else as_integers(codes, "codes")
    )
    if format is None and stored.dtype != np.int32:
        check_range(stored, "codes", _INT32.lowest, _INT32.highest, _INT32.name)
        stored = stored.astype(np.int32)
    scales = _scales(as_floats(scale, "scale"), FLOAT32 if is_plain_python(scale) else FLOAT64)
    block = _block_of(stored.shape, scales, axis, block_size)
    zeros = _zero_points(zero_point, scales, row, stored.dtype)
    output = Output(out, stored.shape, scales.dtype, codes, (scale, zero_point))
    decode(stored, scales, zeros, output.buffer, block, grid_of(row), clamp=False)
    return output.deliver()
