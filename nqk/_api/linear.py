"""`nqk.quantize_linear` and `nqk.dequantize_linear`: ONNX's operators, on plain arrays."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from nqk._api.affine import arranged, decode, encode
from nqk._api.arrays import (
    FLOAT32,
    FLOAT64,
    MINIFLOATS,
    Array,
    as_array,
    as_array_once,
    as_floats,
    as_integers,
    clean,
    floats_in_any_order,
    is_plain_python,
    native,
    working_type,
)
from nqk._api.blocks import Block, Shape, block_shape, grid_shape
from nqk._api.cast import cast
from nqk._api.encodings import CODE_FORMATS, CodeFormat, grid_of, holds_nan
from nqk._api.microscaling import checked_global_scale, has_two_levels, widened_scales
from nqk._api.output import Output
from nqk._api.parameters import check_range, check_scales, check_zero_points, scale_type
from nqk._api.values import refuse_first
from nqk._errors import whole_number
from nqk._formats import MICROSCALED, IntegerFormat, MinifloatFormat, find_format, with_options
from nqk._runtime.float_mode import in_standard_float_mode

_FORMAT_OF_TYPE = {
    np.dtype(getattr(np, name, None) or getattr(ml_dtypes, name)): name
    for name in ("int2", "uint2", "int4", "uint4", "int8", "uint8", "int16", "uint16")
} | {dtype: row.name for dtype, row in MINIFLOATS.items()}
_FAMILIES: tuple[type[IntegerFormat | MinifloatFormat], ...] = (IntegerFormat, MinifloatFormat)
_INT32 = IntegerFormat("int32", 32, "what DequantizeLinear takes for biases", signed=True)


def _only_block(shape: Shape, grid: Shape) -> Shape:
    """The one size of blocks that gives `grid`. A guess among several would give wrong codes."""
    pairs = list(zip(shape, grid, strict=True))
    least = tuple(-(-n // max(count, 1)) or 1 for n, count in pairs)
    if grid_shape(shape, least) != grid:
        raise ValueError(f"scale has shape {grid}, which no blocks of shape {shape} give")
    if any(
        count > 1 and (size + 1) * (count - 1) < n
        for (n, count), size in zip(pairs, least, strict=True)
    ):
        raise ValueError(
            f"scale has shape {grid}, which blocks of several sizes give for shape {shape}; "
            "pass block=q.block, or block_size"
        )
    return least


def _block_of(shape: Shape, scale: Array, axis: int, block_size: int, given: Block) -> Shape:
    """The blocks that a scale's shape implies. One element is per-tensor, whatever the axis."""
    axis, block_size = whole_number(axis, "axis"), whole_number(block_size, "block_size")
    if block_size < 0:
        raise ValueError(f"block_size cannot be negative, but is {block_size}")
    if given is not None:
        if block_size:
            raise ValueError("the blocks are given twice; leave out block_size")
        block = block_shape(given, shape)
        if scale.shape != (grid := grid_shape(shape, block)):
            raise ValueError(
                f"scale has shape {scale.shape}; shape {shape} in blocks of {block} needs {grid}"
            )
        return block
    if scale.size == 1:
        return block_shape(None, shape)
    if not block_size and scale.ndim == len(shape) > 1:
        return _only_block(shape, scale.shape)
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
    if not isinstance(row, IntegerFormat):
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


def _microscales(scale: Array, row: CodeFormat, global_scale: float | None) -> Array:
    """The 8-bit scales of MX or NVFP4, as the numbers that divide the values."""
    if has_two_levels(scale_type(scale.dtype, row)) and global_scale is None:
        raise ValueError("NVFP4's scales need their global scale; pass global_scale=q.global_scale")
    return widened_scales(scale, checked_global_scale(global_scale, scale.dtype))


@in_standard_float_mode
def quantize_linear(
    x: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike | None = None,
    *,
    format: str | None = None,
    axis: int = 1,
    block_size: int = 0,
    block: Block = None,
    global_scale: float | None = None,
    saturate: bool = True,
    out: Array | None = None,
) -> Array:
    """`clip(round_half_even(x / scale) + zero_point)`, as ONNX's QuantizeLinear.

    A scale of one element is for the whole tensor, a 1-D one lies along `axis`, and with
    `block_size` it has `x`'s rank. `format` defaults to the zero point's type, or else uint8.
    Integer codes always saturate, infinities too. A NaN raises `QuantizationError`, unless the
    format is a float8, which has one.

    For the scales of a result of `quantize`, pass its `format`, `block` and `global_scale`. If it
    is symmetric, add `:symmetric` to the format, which leaves out the lowest code as it did.

    >>> nqk.quantize_linear(np.float32([-1, 0.3, 99]), 0.5, format="int8").tolist()
    [-2, 1, 127]
    """
    x, scale, zero_point = as_array_once(x), as_array_once(scale), as_array_once(zero_point)
    if getattr(x, "dtype", None) == np.int32:
        x = np.asarray(x, FLOAT32)
    format = _default_format(zero_point) if format is None else format
    format, block, symmetric, spelled_scales = with_options(format, block, False, None)
    if block is None and not block_size and spelled_scales in MICROSCALED:
        block = MICROSCALED[spelled_scales].block
    values, row, scales = floats_in_any_order(x, "x"), find_format(format, CODE_FORMATS), scale
    values = values if values.dtype.isnative else clean(values)
    is_onnx = block is None  # Only ONNX's operator adds a minifloat's zero point.
    if isinstance(scale, np.ndarray) and scale.itemsize == 1 and scale.dtype.name in MICROSCALED:
        values = cast(values, FLOAT32) if values.dtype == FLOAT64 else values
        scales, is_onnx = _microscales(scale, row, global_scale), False
    else:
        checked_global_scale(global_scale, FLOAT32)
    scales = _scales(as_floats(scales, "scale"), working_type(values))
    sizes = _block_of(values.shape, scales, axis, block_size, block)
    zeros = _zero_points(zero_point, scales, row, row.dtype)
    adds_zero = is_onnx and zero_point is not None and row.bits < 8
    grid = grid_of(row, symmetric, saturate=saturate, adds_zero=adds_zero)
    output = Output(out, values.shape, zeros.dtype, x, (scale, zero_point), can_fail=True)
    if encode(*arranged(values, scales, zeros, output, sizes), grid) and not holds_nan(row):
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
    block: Block = None,
    out: Array | None = None,
) -> Array:
    """`(codes - zero_point) * scale` in the scale's type, as ONNX's DequantizeLinear.

    The scale's shape is read as in `quantize_linear`. Python numbers give float32.

    >>> nqk.dequantize_linear(np.uint8([0, 3]), 0.5, 1).tolist()
    [-0.5, 1.0]
    """
    format, zero_point = _format_of(codes), as_array_once(zero_point)
    row = find_format(format, _FAMILIES) if format else _INT32
    if not format or (stored := as_array(codes)).dtype != row.dtype:
        is_float = isinstance(row, MinifloatFormat)
        stored = clean(stored) if is_float else as_integers(codes, "codes")
    if format is None and stored.dtype != np.int32:
        check_range(stored, "codes", _INT32.lowest, _INT32.highest, _INT32.name)
        stored = stored.astype(np.int32)
    scales = _scales(as_floats(scale, "scale"), FLOAT32 if is_plain_python(scale) else FLOAT64)
    sizes = _block_of(
        stored.shape, scales, axis, block_size, with_options(None, block, False, None)[1]
    )
    zeros = _zero_points(zero_point, scales, row, np.dtype(stored.dtype.type))
    output = Output(out, stored.shape, scales.dtype, codes, (scale, zero_point))
    decode(*arranged(stored, scales, zeros, output, sizes), grid_of(row), clamp=False)
    return output.deliver()
