"""Running the kernels for MX and NVFP4 over a whole tensor."""

import math
import numbers
import warnings
from typing import Any, NoReturn

import numpy as np

from nqk._api.arrays import FLOAT32, FLOAT64, Array, clean, source, target
from nqk._api.blocks import Shape, grid_shape
from nqk._api.cast import cast
from nqk._api.encodings import encoding_of
from nqk._api.values import largest_magnitude, refuse_non_finite
from nqk._errors import QuantizationError, QuantizationWarning
from nqk._formats import MICROSCALED, MinifloatFormat
from nqk._kernels.microscaling import microscaler
from nqk._runtime.parallel import parallel_for
from nqk._runtime.vector import LANES

_LEAST_NORMAL, _LARGEST = float(np.finfo(FLOAT32).tiny), float(np.finfo(FLOAT32).max)
_REACH_OF_NVFP4 = 6 * 448
_LEAST_FINE_SCALE = 4  # as a code
_CALLER_OF_QUANTIZE = 4


def has_two_levels(scale_dtype: np.dtype[Any]) -> bool:
    return scale_dtype.name == "float8_e4m3fn"


def global_scale_for(largest: float) -> float:
    """What gives a tensor's largest magnitude the largest scale."""
    if not 0 < largest <= _LARGEST:
        return 1.0
    with np.errstate(all="ignore"):
        return min(
            float(np.float32(1) / np.float32(largest) * np.float32(_REACH_OF_NVFP4)), _LARGEST
        )


def checked_global_scale(given: Any, scale_dtype: np.dtype[Any]) -> float | None:
    if given is None:
        return None
    if not has_two_levels(scale_dtype):
        raise ValueError(
            "global_scale applies only to NVFP4, whose scales are float8_e4m3fn; leave it out"
        )
    if not (isinstance(given, numbers.Real) and _LEAST_NORMAL <= float(given) <= _LARGEST):
        raise ValueError(
            f"global_scale must be a positive number in float32's range, not {given!r}"
        )
    return float(np.float32(float(given)))


def _interleaved(grid: Shape, block: Shape) -> tuple[Shape, list[int]]:
    """The shape in which each axis is cut in two, and the order that puts blocks' axes last."""
    axes = 2 * len(block)
    shape = tuple(n for pair in zip(grid, block, strict=True) for n in pair)
    return shape, [*range(0, axes, 2), *range(1, axes, 2)]


def _as_rows(x: Array, grid: Shape, block: Shape) -> Array:
    """A row for each block, padded with zeros to whole vectors."""
    (shape, order), size = _interleaved(grid, block), math.prod(block)
    whole = np.zeros([count * n for count, n in zip(grid, block, strict=True)], x.dtype)
    whole[tuple(map(slice, x.shape))] = x
    rows = np.zeros((math.prod(grid), size + -size % LANES), x.dtype)
    rows[:, :size] = whole.reshape(shape).transpose(order).reshape(-1, size)
    return rows


def _from_rows(rows: Array, shape: Shape, grid: Shape, block: Shape) -> Array:
    blocks = rows[:, : math.prod(block)].reshape((*grid, *block))
    whole = blocks.transpose(np.argsort(_interleaved(grid, block)[1]))
    whole = whole.reshape([count * n for count, n in zip(grid, block, strict=True)])
    inside: Any = (*map(slice, shape), ...)
    return np.array(whole[inside], order="C")


def _refuse(x: Array, global_scale: float | None) -> NoReturn:
    refuse_non_finite(x, "x")
    largest = largest_magnitude(x)
    limit = "float32" if largest > _LARGEST else f"a global_scale of {global_scale:g}"
    advice = "scale x down" if largest > _LARGEST else "leave that out, to have one chosen"
    raise QuantizationError(f"x reaches {largest:g}, which is too large for {limit}; {advice}")


def microscale(
    x: Array, row: MinifloatFormat, block: Shape, dtype: np.dtype[Any], global_scale: float | None
) -> tuple[Array, Array, float | None]:
    """The codes, the scales and the global scale."""
    values, grid = cast(x, FLOAT32) if x.dtype == FLOAT64 else x, grid_shape(x.shape, block)
    is_given = global_scale is not None
    if has_two_levels(dtype) and not is_given:
        global_scale = global_scale_for(largest_magnitude(values))
    size = math.prod(block)
    is_in_runs = size % LANES == 0 and size == block[-1] and x.shape[-1] % size == 0
    rows = values.reshape(-1, size) if is_in_runs else _as_rows(values, grid, block)
    codes, scale, length = np.empty(rows.shape, row.dtype), np.empty(grid, dtype), rows.shape[1]
    usual = MICROSCALED[dtype.name].block
    encode = microscaler(usual if length == usual else 0, has_two_levels(dtype))
    arrays = source(rows), target(scale), target(codes)
    facts = (
        length,
        encoding_of(row),
        int(np.float32(row.largest).view(np.int32)),
        global_scale or 1.0,
    )
    if any(parallel_for(encode, len(rows), *arrays, *facts, cost=length, multiple=4 * LANES)):
        _refuse(x, global_scale)
    if is_given and scale.view(np.uint8).max(initial=0) < _LEAST_FINE_SCALE and x.any():
        message = (
            f"a global_scale of {global_scale:g} is too small for x, and loses much of it; leave it"
            " out, to have one chosen"
        )
        warnings.warn(message, QuantizationWarning, stacklevel=_CALLER_OF_QUANTIZE)
    codes = codes.reshape(x.shape) if is_in_runs else _from_rows(codes, x.shape, grid, block)
    return codes, scale, global_scale


def widened_scales(scale: Array, global_scale: float | None) -> Array:
    """8-bit scales as the float32 numbers that multiply the codes."""
    wide = cast(clean(scale), FLOAT32)
    with np.errstate(all="ignore"):
        return wide if global_scale is None else np.divide(wide, np.float32(global_scale), out=wide)
