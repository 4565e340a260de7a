"""What torch.compile traces in place of nqk's calls: from their arguments to the operators'.

Formats are read outside the graph, by functions whose results are constants of it.
"""

import operator
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nqk._api.arrays import as_array
from nqk._api.blocks import block_shape
from nqk._api.parameters import refuse_fixed_options, scale_type
from nqk._formats import MICROSCALED, ROW, BlockFormat, Format, find_format, with_options
from nqk.compat import _torch_operators as operators


def _constant(function: Any) -> Any:
    return torch.compiler.assume_constant_result(function)


@_constant
def _float_type(dtype: object) -> Any:
    return getattr(torch, operators.float_name(dtype))


@_constant
def _block_sizes(format: str) -> tuple[int, int]:
    row = find_format(format, BlockFormat)
    return row.block_size, row.block_bytes


@_constant
def _options(format: str, axes: int, block: Any, symmetric: bool, scales: Any) -> tuple[Any, ...]:
    """The operators' format, block, symmetric and scale_dtype."""
    format, block, symmetric, scales = with_options(format, block, symmetric, scales)
    row: Any = find_format(format, Format)
    if isinstance(row, BlockFormat):
        refuse_fixed_options(row, block, symmetric, scales)
    elif row.name in operators.CASTS and (block is not None or symmetric or scales is not None):
        raise ValueError(f"{row.name} has no scales, so leave out block, symmetric and scale_dtype")
    if isinstance(row, BlockFormat) or row.name in operators.CASTS:
        return row.name, None, False, None
    scales = scale_type(scales, row).name
    if block is None and scales in MICROSCALED:
        block = MICROSCALED[scales].block
    sizes = block_shape(block, (sys.maxsize,) * axes)
    block = tuple(ROW if size == sys.maxsize else size for size in sizes)
    return row.name, block, bool(symmetric), getattr(torch, scales)


def _fixed(size: Any) -> Any:
    """Makes a size a constant, which torch would otherwise keep as a symbol once it has varied."""
    return operator.index(size) if type(size) is int else size


def _as_float64(value: Any) -> Tensor | None:
    if value is None:
        return None
    if not (isinstance(value, Tensor) or torch.compiler.is_compiling()):
        value = np.array(as_array(value), np.float64)
    return torch.as_tensor(value, dtype=torch.float64).detach()


def _arguments(
    x: Tensor,
    format: str,
    *,
    block: Any = None,
    symmetric: bool = False,
    scale_dtype: Any = None,
    importance: Any = None,
    global_scale: Any = None,
) -> tuple[Any, ...]:
    block = tuple(map(_fixed, block)) if isinstance(block, (tuple, list)) else _fixed(block)
    options = _options(format, x.ndim, block, symmetric, scale_dtype)
    return x, *options, _as_float64(importance), _as_float64(global_scale)


def _seed(mode: str, seed: int | None) -> Tensor | None:
    """A new seed is drawn in the graph, or the compiler could merge two calls into one."""
    if seed is None:
        return torch.randint((1 << 63) - 1, ()) if mode == "stochastic" else None
    if not 0 <= seed < 1 << 64:
        raise ValueError("seed must be within 0..2**64 - 1")
    return torch.full((), seed if seed < 1 << 63 else seed - (1 << 64), dtype=torch.int64)


def _delivered(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    if out.shape != result.shape or out.dtype != result.dtype:
        raise ValueError("out must have the result's shape and dtype")
    out.detach().copy_(result)
    return out


def cast(
    x: Tensor, dtype: Any, rounding: str, saturate: bool, seed: int | None, out: Tensor | None
) -> Tensor:
    options = _float_type(dtype), rounding, bool(saturate), _seed(rounding, seed)
    return _delivered(operators.cast(torch.as_tensor(x).detach(), *options), out)


def round(x: Tensor, mode: str, seed: int | None, out: Tensor | None) -> Tensor:
    return _delivered(operators.round(torch.as_tensor(x).detach(), mode, _seed(mode, seed)), out)


def quantize(x: Tensor, format: str, **options: Any) -> tuple[Any, ...]:
    """The fields of the result."""
    arguments = _arguments(torch.as_tensor(x).detach(), format, **options)
    fields, (x, format, block) = operators.quantize(*arguments), arguments[:3]
    if block is None:
        return fields[0], format
    pairs = zip(block, x.shape, strict=True)
    sizes = tuple(max(1, n if size == ROW else min(size, n)) for size, n in pairs)
    return *fields[:3], format, sizes, None, fields[3] if len(fields) > 3 else None


def restored_shape(data: Tensor, format: str) -> tuple[int, ...]:
    size, nbytes = _block_sizes(format)
    return *data.shape[:-1], data.shape[-1] // nbytes * size


def dequantize(q: Any, dtype: Any, out: Tensor | None) -> Tensor:
    if not hasattr(q, "codes"):
        restored = operators.dequantize_blocks(
            torch.as_tensor(q.data), q.format, _float_type(dtype)
        )
        return _delivered(restored, out)
    arrays = [torch.as_tensor(array).detach() for array in (q.codes, q.scale, q.zero_point)]
    index = None if q.group_index is None else torch.as_tensor(q.group_index)
    rest = q.format, q.block, index, _as_float64(q.global_scale), _float_type(dtype)
    return _delivered(operators.dequantize(*arrays, *rest), out)


class _StraightThrough(torch.autograd.Function):  # type: ignore[misc]
    """A custom operator has no rule for forward mode or for `torch.func`, so this gives them."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return operators.fake_quantize(*arguments)

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * (len(context.needs_input_grad) - 1)

    @staticmethod
    def jvp(_context: Any, tangent: Tensor, *_: Any) -> Tensor:
        return tangent


def fake_quantize(x: Tensor, format: str, **options: Any) -> Tensor:
    arguments = _arguments(x, format, **options)
    if arguments[1] in operators.CASTS and any(a is not None for a in arguments[-2:]):
        raise ValueError(f"{format} has no scales, so it takes no importance or global_scale")
    if torch.compiler.is_compiling():  # The compiler refuses a function that has a `jvp`.
        return operators.fake_quantize(*arguments)
    return _StraightThrough.apply(*arguments)
