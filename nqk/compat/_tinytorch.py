"""Quantizing a whole tensor to int8, and restoring it, with TinyTorch's arithmetic."""

import math

import numpy as np

from nqk._api.affine import block_extremes
from nqk._api.arrays import FLOAT32, FLOAT64, FLOATS, Array, clean, source, target
from nqk._api.layouts import layout_of
from nqk._api.values import largest_magnitude, refuse_first
from nqk._kernels.hosts.tinytorch import HIGHEST, LOWEST, decode_range, encode_range
from nqk._runtime.float_mode import in_standard_float_mode
from nqk._runtime.memory import CACHE_LINE
from nqk._runtime.parallel import parallel_for

_LARGEST = np.float64(np.finfo(FLOAT32).max)


def _numbers(array: Array, read_directly: tuple[object, ...]) -> Array:
    array = clean(array)
    if array.dtype in read_directly:
        return array
    if not np.can_cast(array.dtype, FLOAT64, "same_kind"):
        raise TypeError(f"the tensor must hold real numbers, not {array.dtype}")
    return array.astype(FLOAT64)


@in_standard_float_mode
def quantize(x: Array) -> tuple[Array, float, int]:
    x = _numbers(x, FLOATS)
    if not x.size:
        raise ValueError("the tensor is empty; quantization needs nonempty finite values")
    if largest_magnitude(x) > _LARGEST:
        reason = "and quantization needs finite values within float32's range"
        refuse_first(
            x, lambda piece: ~(abs(piece.astype(FLOAT64)) <= _LARGEST), "the tensor", reason
        )
    least, greatest = (float(end[0]) for end in block_extremes(x, layout_of(x.shape, x.shape)))
    if least == greatest:
        return np.zeros(x.shape, np.int8), abs(least) or 1.0, (least < 0) - (least > 0)
    low, high = min(least, 0.0), max(greatest, 0.0)
    scale = max((high - low) / (HIGHEST - LOWEST), math.ulp(0))
    zero_point = min(round(LOWEST - low / scale), HIGHEST)
    codes = np.empty(x.shape, np.int8)
    arguments = source(x), target(codes), scale, float(zero_point)
    parallel_for(encode_range, x.size, *arguments, cost=2, multiple=CACHE_LINE)
    return codes, scale, zero_point


@in_standard_float_mode
def dequantize(codes: Array, scale: float, zero_point: float) -> Array:
    if not 0 < scale < math.inf:
        raise ValueError(f"the scale must be positive and finite, not {scale}")
    if not LOWEST <= zero_point <= HIGHEST:
        raise ValueError(f"the zero point must be in [{LOWEST}, {HIGHEST}], not {zero_point}")
    codes = _numbers(codes, (np.int8, FLOAT32, FLOAT64))
    out = np.empty(codes.shape, FLOAT32)
    arguments = source(codes), target(out), float(scale), float(zero_point)
    parallel_for(decode_range, out.size, *arguments, multiple=CACHE_LINE)
    return out
