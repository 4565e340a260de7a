"""Quantizing and restoring with coremltools' arithmetic."""

import math
from typing import Any

import numpy as np

from nqk._api.affine import decode, derive_and_encode
from nqk._api.arrays import FLOAT16, FLOAT32, FLOAT64, Array, clean, target
from nqk._api.blocks import Shape, grid_shape
from nqk._api.cast import cast
from nqk._api.values import refuse_non_finite
from nqk._kernels.grids import IntegerGrid
from nqk._kernels.hosts.coreml import CoreMLGrid
from nqk._runtime.float_mode import in_standard_float_mode

MOST_BITS = 16
_ANY_CODES = IntegerGrid(0, 0, False)  # restoring reads no range


@in_standard_float_mode
def quantize(
    weight: Array, block: Shape, bits: int, signed: bool, symmetric: bool, *, float_codes: bool
) -> tuple[Array, Array, Array | None]:
    """Codes, scales and zero points, which are None for signed symmetric codes.

    Zero points have the codes' type: the least integer that holds them, or the weight's.
    """
    lowest = -(1 << bits - 1) + symmetric if signed else 0
    highest = (1 << bits - 1) - 1 if signed else (1 << bits) - 1 - symmetric
    if lowest == highest:
        raise ValueError("a symmetric range of 1 bit has a single code; use the LINEAR mode")
    weight = clean(weight)
    if weight.dtype == FLOAT16 and bits > 8:  # float16 cannot count that many steps
        weight = cast(weight, FLOAT32)
    integers = np.dtype(f"{'i' if signed else 'u'}{1 if bits <= 8 else 2}")
    codes = np.empty(weight.shape, weight.dtype if float_codes else integers)
    scale = np.empty(grid_shape(weight.shape, block), weight.dtype)
    working, has_zero_point = np.promote_types(weight.dtype, FLOAT32), not (signed and symmetric)
    zero_point = np.empty(scale.shape, working) if has_zero_point else np.full(1, -0.0, working)
    limits = np.finfo(weight.dtype)
    grid: Any = CoreMLGrid(
        lowest, highest, symmetric, float(limits.smallest_subnormal), float(limits.eps),
        target(scale)[:0], target(codes)[:0],
    )  # fmt: skip
    if derive_and_encode(weight, scale, zero_point, codes, block, grid):
        refuse_non_finite(weight, "weight")
    return codes, scale, zero_point.astype(codes.dtype) if has_zero_point else None


def _repeated(parameters: Array, blocks: Shape) -> Array:
    for axis, (count, needed) in enumerate(zip(parameters.shape, blocks, strict=True)):
        if count < needed:
            parameters = parameters.repeat(needed // count, axis)
    return clean(parameters)


def _restored(codes: Array, scale: Array, zero_point: Array) -> Array:
    blocks = scale.shape
    if zero_point.size > 1:
        blocks = tuple(map(math.lcm, blocks, zero_point.shape))
        scale, zero_point = _repeated(scale, blocks), _repeated(zero_point, blocks)
    block = tuple(length // count for length, count in zip(codes.shape, blocks, strict=True))
    out = np.empty(codes.shape, scale.dtype)
    decode(codes, scale, zero_point, out, block, _ANY_CODES, clamp=False)
    return out


@in_standard_float_mode
def dequantize(codes: Array, scale: Array, zero_point: Array | None) -> Array:
    """Values of the scale's type. The parameters have the codes' rank, and divide their shape."""
    none = np.zeros(1, FLOAT32)
    codes = clean(codes if codes.dtype in (np.int8, np.uint8) else np.asarray(codes, FLOAT32))
    scale = clean(scale)
    zero_point = none if zero_point is None else clean(np.asarray(zero_point, FLOAT32))
    if scale.dtype != FLOAT64:
        return _restored(codes, scale, zero_point)
    # coremltools keeps even float64 products in float32. Those that it would lose stay as they are.
    wide = _restored(_restored(codes, np.ones((1,) * codes.ndim, FLOAT32), zero_point), scale, none)
    narrow = cast(wide, FLOAT32)
    np.copyto(wide, narrow, where=np.isfinite(narrow) & (narrow != 0))
    return wide
