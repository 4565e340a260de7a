"""nqk's calls as torch's custom operators, `torch.ops.nqk.*`, with their results' shapes.

Formats are full names, and a block has a size for each axis, with -1 for all of it. Seeds and
global scales are tensors, so that a graph can compute them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import nqk
from nqk._api.arrays import FLOATS, as_array, as_tensor, floats_in_any_order
from nqk._api.block_formats import byte_shape
from nqk._formats import E8M0, FORMATS, ROW, BlockFormat, Format, find_format

CASTS = (*(dtype.name for dtype in FLOATS), E8M0.name)
"""The formats that `quantize` does not take."""
_TORCH_FLOATS = [name for name in FORMATS if "float" in name and hasattr(torch, name)]


def float_name(dtype: object) -> str:
    """The name of a float format that torch has."""
    return find_format(dtype, Format, "dtype", _TORCH_FLOATS).name


def affine_result(
    codes: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    format: str,
    block: Sequence[int],
    group_index: Tensor | None,
    global_scale: Tensor | float | None,
) -> nqk.AffineTensor:
    """The same memory, as arrays."""
    stored, zeros = as_array(codes), as_array(zero_point)
    if format.startswith(("float4", "float6")):
        stored, zeros = stored.view(format), zeros.view(format)
    rest = format, tuple(block), group_index, _number(global_scale)
    return nqk.AffineTensor(stored, as_array(scale), zeros, *rest)


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


def _unsigned(seed: Tensor | None) -> int | None:
    return None if seed is None else int(seed) % (1 << 64)


def _operator(name: str, shapes: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """`shapes` takes the same arguments, and gives empty tensors like the results."""

    def register(function: Callable[..., Any]) -> Any:
        operator = torch.library.custom_op(f"nqk::{name}", function, mutates_args=())
        operator.register_fake(shapes)
        return operator

    return register


def _like_input(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


@_operator("cast", lambda x, dtype, *_: x.new_empty(x.shape, dtype=dtype))
def cast(
    x: Tensor, dtype: torch.dtype, rounding: str, saturate: bool, seed: Tensor | None
) -> Tensor:
    result = nqk.cast(x, dtype, rounding=rounding, saturate=saturate, seed=_unsigned(seed))
    return as_tensor(result, torch)


@_operator("round", _like_input)
def round(x: Tensor, mode: str, seed: Tensor | None) -> Tensor:
    return as_tensor(nqk.round(x, mode, seed=_unsigned(seed)), torch)


def _quantized(
    x: Tensor,
    format: str,
    block: Sequence[int] | None,
    symmetric: bool,
    scale_dtype: torch.dtype | None,
    importance: Tensor | None,
    global_scale: Tensor | None,
) -> nqk.AffineTensor | nqk.BlockTensor:
    more = {"importance": importance, "global_scale": _number(global_scale)}
    sizes = None if block is None else tuple(block)
    return nqk.quantize(
        x, format, block=sizes, symmetric=symmetric, scale_dtype=scale_dtype, **more
    )


def _like_fields(
    x: Tensor, format: str, block: Sequence[int], _: bool, scale_dtype: torch.dtype, *__: object
) -> list[Tensor]:
    row: Any = FORMATS[format]
    if isinstance(row, BlockFormat):
        return [x.new_empty(byte_shape(tuple(x.shape), row), dtype=torch.uint8)]
    pairs = zip(x.shape, block, strict=True)
    grid = [torch.sym_min(n, 1) if size == ROW else (n + size - 1) // size for n, size in pairs]
    stored = getattr(torch, row.dtype.name, torch.uint8)
    fields = [(x.shape, stored), (grid, scale_dtype), (grid, stored)]
    fields += [((), torch.float64)] if scale_dtype == torch.float8_e4m3fn else []
    return [x.new_empty(shape, dtype=dtype) for shape, dtype in fields]


@_operator("quantize", _like_fields)
def quantize(
    x: Tensor,
    format: str,
    block: Sequence[int] | None,
    symmetric: bool,
    scale_dtype: torch.dtype | None,
    importance: Tensor | None,
    global_scale: Tensor | None,
) -> list[Tensor]:
    """A block format's bytes; or the codes, scales, zero points and any global scale."""
    q = _quantized(x, format, block, symmetric, scale_dtype, importance, global_scale)
    if isinstance(q, nqk.BlockTensor):
        return [as_tensor(q.data, torch)]
    fields = [as_tensor(array, torch) for array in (q.codes, q.scale, q.zero_point)]
    if q.global_scale is not None:
        fields.append(torch.tensor(q.global_scale, dtype=torch.float64, device="cpu"))
    return fields


@_operator("dequantize", lambda codes, *rest: codes.new_empty(codes.shape, dtype=rest[-1]))
def dequantize(
    codes: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    format: str,
    block: Sequence[int],
    group_index: Tensor | None,
    global_scale: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    q = affine_result(codes, scale, zero_point, format, block, group_index, global_scale)
    return as_tensor(nqk.dequantize(q, dtype=dtype), torch)


def _like_restored_blocks(data: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    row, (*rows, width) = find_format(format, BlockFormat), data.shape
    return data.new_empty((*rows, width // row.block_bytes * row.block_size), dtype=dtype)


@_operator("dequantize_blocks", _like_restored_blocks)
def dequantize_blocks(data: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    return as_tensor(nqk.dequantize(nqk.BlockTensor(data, format), dtype=dtype), torch)


@_operator("fake_quantize", _like_input)
def fake_quantize(
    x: Tensor,
    format: str,
    block: Sequence[int] | None,
    symmetric: bool,
    scale_dtype: torch.dtype | None,
    importance: Tensor | None,
    global_scale: Tensor | None,
) -> Tensor:
    values = floats_in_any_order(x, "tensor")
    if format in CASTS:
        return as_tensor(nqk.cast(nqk.cast(values, format), values.dtype), torch)
    q = _quantized(values, format, block, symmetric, scale_dtype, importance, global_scale)
    return as_tensor(nqk.dequantize(q, dtype=values.dtype), torch)


fake_quantize.register_autograd(lambda _, gradient: (gradient, *[None] * 6))
