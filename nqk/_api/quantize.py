"""`nqk.quantize` and `nqk.dequantize`."""

from typing import TypedDict, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nqk._api.affine import dequantize_affine, quantize_affine
from nqk._api.arrays import FLOAT32, FLOATS, Array, clean, floats_in_any_order
from nqk._api.block_formats import dequantize_blocks, quantize_blocks
from nqk._api.blocks import Block, block_shape
from nqk._api.encodings import CODE_FORMATS, CodeFormat
from nqk._api.microscaling import checked_global_scale, microscale
from nqk._api.names import AffineName, BlockName
from nqk._api.output import Output
from nqk._api.parameters import checked_importance, refuse_fixed_options, scale_type
from nqk._api.results import AffineTensor, BlockTensor, checked_result
from nqk._errors import QuantizationError
from nqk._formats import (
    MICROSCALED,
    BlockFormat,
    FloatFormat,
    MinifloatFormat,
    find_format,
    with_options,
)
from nqk._runtime.float_mode import in_standard_float_mode

_FAMILIES: tuple[type[CodeFormat | BlockFormat], ...] = (*CODE_FORMATS, BlockFormat)
_RESTORED_AS = tuple(dtype.name for dtype in FLOATS)


class Options(TypedDict, total=False):
    symmetric: bool
    scale_dtype: DTypeLike | None
    importance: ArrayLike | None
    global_scale: float | None


@overload
def quantize(
    x: ArrayLike, format: AffineName, *, block: Block = None, **options: Unpack[Options]
) -> AffineTensor: ...
@overload
def quantize(
    x: ArrayLike, format: BlockName, *, block: None = None, **options: Unpack[Options]
) -> BlockTensor: ...
@overload
def quantize(
    x: ArrayLike, format: str, *, block: Block = None, **options: Unpack[Options]
) -> AffineTensor | BlockTensor: ...
@in_standard_float_mode
def quantize(
    x: ArrayLike,
    format: str,
    *,
    block: Block = None,
    symmetric: bool = False,
    scale_dtype: DTypeLike | None = None,
    importance: ArrayLike | None = None,
    global_scale: float | None = None,
) -> AffineTensor | BlockTensor:
    """Quantize `x` to an `AffineTensor`, or for one of ggml's formats to a `BlockTensor`.

    `block` is None for the whole tensor, n for groups of n along the last axis, "row" for each
    row, or one size for each axis. The format may spell it, as "uint4:32" does. With `importance`,
    one weight for each column, the scales are searched for the least weighted error. NaN and
    infinity raise `QuantizationError`.

    A `scale_dtype` of float8_e8m0fnu gives the MX formats, in blocks of 32. One of float8_e4m3fn
    gives NVFP4, in blocks of 16, and tensors that are to be joined can share a `global_scale`.

    >>> q = nqk.quantize(np.float32([[0, 1, 2, 15]]), "uint4:row")
    >>> q.codes.tolist(), q.scale.tolist()
    ([[0, 1, 2, 15]], [[1.0]])
    """
    format, block, symmetric, scale_dtype = with_options(format, block, symmetric, scale_dtype)
    row = find_format(format, _FAMILIES)
    values = floats_in_any_order(x, "x")
    weights = None if importance is None else checked_importance(importance, values.shape)
    if isinstance(row, BlockFormat):
        refuse_fixed_options(row, block, symmetric, scale_dtype)
        checked_global_scale(global_scale, FLOAT32)
        return quantize_blocks(values, row, weights)
    dtype = scale_type(scale_dtype, row)
    global_scale = checked_global_scale(global_scale, dtype)
    if not (isinstance(row, MinifloatFormat) and dtype.itemsize == 1):
        sizes = block_shape(block, values.shape)
        return quantize_affine(values, row, sizes, symmetric, dtype, weights)
    if weights is not None:
        raise ValueError(
            f"{dtype} scales have no search, so they take no importance; leave that out"
        )
    sizes = block_shape(MICROSCALED[dtype.name].block if block is None else block, values.shape)
    codes, scale, global_scale = microscale(clean(values), row, sizes, dtype, global_scale)
    zero_point = np.zeros(scale.shape, np.uint8).view(row.dtype)
    return AffineTensor._unchecked(codes, scale, zero_point, row.name, sizes, None, global_scale)


@in_standard_float_mode
def dequantize(
    q: AffineTensor | BlockTensor, *, dtype: DTypeLike = "float32", out: Array | None = None
) -> Array:
    """The values that `q` stands for. Those of nqk's own results are always finite.

    >>> nqk.dequantize(nqk.quantize(np.float32([0, 1.2, 15]), "uint4")).tolist()
    [0.0, 1.0, 15.0]
    """
    result = find_format(dtype, FloatFormat, "dtype", _RESTORED_AS).dtype
    q = checked_result(q, "q")
    if isinstance(q, BlockTensor):
        q = BlockTensor(q.data, q.format)  # its array may have been reshaped in place
        output = Output(out, q.shape, result, others=[q.data])
        is_lost = dequantize_blocks(q, output.buffer)
    else:
        others = q.scale, q.zero_point, q.group_index
        output = Output(out, q.shape, result, q.codes, others, can_fail=True)
        is_lost = dequantize_affine(q, output)
    if is_lost:
        raise QuantizationError(f"the values are too large for {result}; use a wider dtype")
    return output.deliver()
