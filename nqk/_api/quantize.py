"""`nqk.quantize` and `nqk.dequantize`."""

from numpy.typing import ArrayLike, DTypeLike

from nqk._api.affine import dequantize_affine, quantize_affine
from nqk._api.arrays import Array, as_floats
from nqk._api.blocks import Block, block_shape
from nqk._api.output import Output
from nqk._api.parameters import checked_importance, scale_type
from nqk._api.results import AffineTensor
from nqk._formats import FloatFormat, IntegerFormat, find_format
from nqk._runtime.float_mode import in_standard_float_mode


@in_standard_float_mode
def quantize(
    x: ArrayLike,
    format: str,
    *,
    block: Block = None,
    symmetric: bool = False,
    scale_dtype: DTypeLike | None = None,
    importance: ArrayLike | None = None,
) -> AffineTensor:
    """Quantize `x` with a scale and a zero point for each block.

    `block` is None for the whole tensor, n for groups of n along the last axis, -1 for each row,
    or one size for each axis. With `importance`, one weight for each column, the scales are
    searched for the least weighted error. NaN and infinity raise `QuantizationError`.
    """
    row = find_format(format, IntegerFormat)
    values = as_floats(x, "x")
    sizes, dtype = block_shape(block, values.shape), scale_type(scale_dtype)
    weights = None if importance is None else checked_importance(importance, values.shape)
    return quantize_affine(values, row, sizes, symmetric, dtype, weights)


@in_standard_float_mode
def dequantize(q: AffineTensor, *, dtype: DTypeLike = "float32", out: Array | None = None) -> Array:
    """The values that `q` stands for. They are always finite."""
    if not isinstance(q, AffineTensor):
        hint = "; pass its .tensor" if hasattr(q, "dead_columns") else ""
        raise TypeError(f"q must be what nqk.quantize returns, not {type(q).__name__}{hint}")
    result = find_format(dtype, FloatFormat, "dtype").dtype
    others = q.scale, q.zero_point, q.group_index
    output = Output(out, q.shape, result, q.codes, others, can_fail=True)
    dequantize_affine(q, output.buffer)
    return output.deliver()
