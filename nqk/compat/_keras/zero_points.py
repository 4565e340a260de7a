"""Mending the zero points that Keras 3.15 wraps around.

It spans a group from its least weight to its greatest, and casts the zero point to uint8 even
where zero lies far outside that range. The fault is known by its result, not by who returned it,
because a callable may hide Keras' function behind a lambda.
"""

import numpy as np

from nqk._api.arrays import FLOAT32, Array

_SCALE_ROUNDING = 2.0**-6  # two steps of bfloat16 arithmetic


def _is_wrapped(low: Array, high: Array, scale: Array, zero: Array, maxq: Array) -> Array:
    padding = (low == high).astype(FLOAT32)  # Keras widens a constant group by 1 each way
    start, span = low - padding, (high + padding) - (low - padding)
    intended = np.rint(-start / scale)
    is_min_max = abs(scale * maxq - span) <= span * _SCALE_ROUNDING
    is_symmetric = (zero == (maxq + 1) / 2) & (zero != intended % 256)
    misses = ((-1 - zero) * scale > low) | ((maxq + 1 - zero) * scale < high)
    wrapped: Array = ((intended < 0) | (intended > 255)) & is_min_max & ~is_symmetric & misses
    return wrapped


def mended(weights: Array, scale: Array, zero: Array, maxq: Array) -> tuple[Array, Array] | None:
    """The parameters with each wrapped row's range widened to hold 0, or None if none wrapped."""
    shapes_fit = scale.shape == zero.shape == (len(weights), 1) and maxq.size == 1
    if zero.dtype != np.uint8 or not shapes_fit or not weights.size:
        return None
    low, high = weights.min(axis=1, keepdims=True), weights.max(axis=1, keepdims=True)
    if ((low <= 0) & (high >= 0)).all():
        return None
    steps = maxq.astype(FLOAT32).reshape(1, 1)
    given = scale.astype(FLOAT32), zero.astype(FLOAT32), steps
    with np.errstate(all="ignore"):
        if (scale == scale[0]).all():  # perhaps one grid for all the rows
            whole = low.min(keepdims=True), high.max(keepdims=True)
            if _is_wrapped(*whole, *given).all():
                low, high = whole
        wrapped = _is_wrapped(low, high, *given)
        if not wrapped.any():
            return None
        widened = ((np.maximum(high, 0) - np.minimum(low, 0)) / steps).astype(scale.dtype)
        end = np.where(low < 0, steps, 0).astype(np.uint8)
    return np.where(wrapped, widened, scale), np.where(wrapped, end, zero)
