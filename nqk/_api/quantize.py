"""`nqk.quantize` and `nqk.dequantize`."""

from numpy.typing import ArrayLike, DTypeLike

from nqk._api.affine import dequantize_affine, quantize_affine
from nqk._api.arrays import FLOATS, Array, clean, floats_in_any_order
from nqk._api.block_formats import dequantize_blocks, quantize_blocks
from nqk._api.blocks import Block, block_shape
from nqk._api.encodings import CODE_FORMATS, CodeFormat
from nqk._api.output import Output
from nqk._api.parameters import checked_importance, refuse_fixed_options, scale_type
from nqk._api.results import AffineTensor, BlockTensor
from nqk._errors import QuantizationError
from nqk._formats import BlockFormat, FloatFormat, find_format
from nqk._runtime.float_mode import in_standard_float_mode

_FAMILIES: tuple[type[CodeFormat | BlockFormat], ...] = (*CODE_FORMATS, BlockFormat)


@in_standard_float_mode
def quantize(
    x: ArrayLike,
    format: str,
    *,
    block: Block = None,
    symmetric: bool = False,
    scale_dtype: DTypeLike | None = None,
    importance: ArrayLike | None = None,
) -> AffineTensor | BlockTensor:
    """Quantize `x` to an `AffineTensor`, or for one of ggml's formats to a `BlockTensor`.

    `block` is None for the whole tensor, n for groups of n along the last axis, -1 for each row,
    or one size for each axis. With `importance`, one weight for each column, the scales are
    searched for the least weighted error. NaN and infinity raise `QuantizationError`.
    """
    row = find_format(format, _FAMILIES)
    values = floats_in_any_order(x, "x")
    weights = None if importance is None else checked_importance(importance, values.shape)
    if isinstance(row, BlockFormat):
        refuse_fixed_options(row, block, symmetric, scale_dtype)
        return quantize_blocks(clean(values), row, weights)
    sizes, dtype = block_shape(block, values.shape), scale_type(scale_dtype)
    return quantize_affine(values, row, sizes, symmetric, dtype, weights)


@in_standard_float_mode
def dequantize(
    q: AffineTensor | BlockTensor, *, dtype: DTypeLike = "float32", out: Array | None = None
) -> Array:
    """The values that `q` stands for. Those of nqk's own results are always finite."""
    result = find_format(dtype, FloatFormat, "dtype").dtype
    if result not in FLOATS:
        raise ValueError(f"dtype must be float16, bfloat16, float32 or float64, not {result}")
    if isinstance(q, BlockTensor):
        q = BlockTensor(q.data, q.format)  # its array may have been reshaped in place
        output = Output(out, q.shape, result, others=[q.data])
        is_lost = dequantize_blocks(q, output.buffer)
    elif isinstance(q, AffineTensor):
        others = q.scale, q.zero_point, q.group_index
        output = Output(out, q.shape, result, q.codes, others, can_fail=True)
        is_lost = dequantize_affine(q, output.buffer)
    else:
        hint = "; pass its .tensor" if hasattr(q, "dead_columns") else ""
        raise TypeError(f"q must be what nqk.quantize returns, not {type(q).__name__}{hint}")
    if is_lost:
        raise QuantizationError(f"the values are too large for {result}; use a wider dtype")
    return output.deliver()
