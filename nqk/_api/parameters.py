"""Checks of the scales, zero points and importances that users pass."""

from typing import Any

import numpy as np

from nqk._api.arrays import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    Array,
    as_array,
    as_floats,
    first_index,
)
from nqk._api.encodings import CodeFormat
from nqk._api.values import refuse_first
from nqk._formats import (
    MICROSCALED,
    SCALES,
    BlockFormat,
    ExponentFormat,
    FloatFormat,
    IntegerFormat,
    find_format,
)
from nqk._runtime.parallel import parallel_for

_INFINITY_BITS = {FLOAT16: 0x7C00, BFLOAT16: 0x7F80, FLOAT32: 0x7F800000, FLOAT64: 0x7FF << 52}
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (2, 4, 8)}
_SCALE_FAMILIES: tuple[type[FloatFormat | ExponentFormat], ...] = (FloatFormat, ExponentFormat)
_FEW = 32
_PIECE = 1 << 17  # still in the cache when it is read for its maximum


def refuse_fixed_options(
    row: BlockFormat, block: object, symmetric: bool, scale_dtype: object
) -> None:
    for name, value in (
        ("block", block),
        ("symmetric", symmetric or None),
        ("scale_dtype", scale_dtype),
    ):
        if value is not None:
            raise ValueError(
                f"{row.name} fixes its own blocks and scales, so leave out {name}={value!r}"
            )


def scale_type(scale_dtype: object, row: CodeFormat) -> np.dtype[Any]:
    if scale_dtype is None:
        return FLOAT32
    known = (*SCALES, *(name for name, how in MICROSCALED.items() if row.name in how.formats))
    return find_format(scale_dtype, _SCALE_FAMILIES, f"scale_dtype of {row.name}", known).dtype


def _all_within(integers: Array, low: int, high: int) -> bool:
    flat = integers.reshape(-1)

    def are_within(start: int, stop: int) -> bool:
        pieces = (flat[at : min(at + _PIECE, stop)] for at in range(start, stop, _PIECE))
        return all(low <= int(piece.min()) and int(piece.max()) <= high for piece in pieces)

    if flat.size > _PIECE * 4:
        return all(parallel_for(are_within, flat.size))
    if flat.size > _FEW:
        return are_within(0, flat.size)
    few: list[int] = flat.tolist()  # NumPy's reductions take microseconds to start
    return not few or (low <= min(few) and max(few) <= high)


def check_scales(scale: Array) -> None:
    """Refuse a scale that is zero, infinite or NaN."""
    if _all_within(scale.view(_UNSIGNED[scale.itemsize]), 1, _INFINITY_BITS[scale.dtype] - 1):
        return
    index = first_index(scale, lambda piece: ~np.isfinite(piece) | (piece == 0))
    if index is not None:
        raise ValueError(
            f"scale is {scale[index]} as {scale.dtype} at index {index}; "
            "it must be finite and not zero"
        )


def check_range(integers: Array, name: str, low: int, high: int, owner: str) -> None:
    if not _all_within(integers, low, high):
        index = first_index(integers, lambda piece: (piece < low) | (piece > high))
        raise ValueError(
            f"{name} is {integers[index]} at index {index}; {owner} holds {low}..{high}"
        )


def check_zero_points(zero_point: Array, row: CodeFormat) -> None:
    if isinstance(row, IntegerFormat):
        check_range(zero_point, "zero_point", row.lowest, row.highest, row.name)
    elif zero_point.view(f"u{zero_point.itemsize}").any():
        index = first_index(zero_point, lambda piece: piece != 0)
        if index is not None:
            raise ValueError(
                f"zero_point is {zero_point[index]} at index {index}; {row.name} needs 0"
            )


def checked_importance(importance: object, shape: tuple[int, ...]) -> Array:
    """One float64 weight for each column."""
    weights = as_array(importance)
    if weights.dtype.kind not in "iub":
        weights = as_floats(weights, "importance")
    needed = shape[-1:] or (1,)
    if weights.shape != needed:
        raise ValueError(
            f"importance has shape {weights.shape}; x of shape {shape} needs {needed}, "
            "one weight for each column"
        )
    with np.errstate(invalid="ignore"):
        weights = weights.astype(FLOAT64)
        if not weights.size or 0 <= weights.min() <= weights.max() < np.inf:
            return weights
    refuse_first(weights, lambda piece: ~np.isfinite(piece), "importance", "but it must be finite")
    index = first_index(weights, lambda piece: piece < 0)
    raise ValueError(f"importance is {weights[index]} at index {index}; it cannot be negative")
