"""Formats whose scale comes straight from a block's extremes.

This equals ggml's `quantize_row_q4_1_ref`, `quantize_row_tq1_0_ref` and their like.
"""

import numpy as np

from nqk._kernels.blocks.fields import (
    MINIMUM,
    SCALE,
    TRIT_BYTES,
    Scheme,
    row,
    set_half,
    set_row,
)
from nqk._kernels.blocks.statistics import extremes, largest_magnitude, reciprocal
from nqk._kernels.blocks.tiles import fetch_row
from nqk._runtime.arithmetic import absolute, convert, copysign, minimum, select, splat
from nqk._runtime.jit import inline
from nqk._runtime.memory import Array
from nqk._runtime.vector import Vector

_JUST_UNDER_HALF = 0.5 - 2**-25  # adding it and truncating rounds ties away, exactly

# TQ1_0 keeps a byte's digits a stride apart: (first byte, bytes, first code, digits).
_TRIT_GROUPS = ((0, 32, 0, 5), (32, 16, 160, 5), (48, 4, 240, 4))


@inline
def finite_reciprocal(scale: Vector) -> tuple[Vector, Vector]:
    """`1 / scale`, or 0 where that is infinite; and the lanes in which it did not overflow."""
    inverse = reciprocal(scale)
    is_finite = absolute(inverse) < np.inf
    return select(is_finite, inverse, 0), is_finite


@inline
def steps_away_from_ties(steps: Vector) -> Vector:
    """The nearest integers; a tie goes away from zero."""
    return convert(steps + copysign(_JUST_UNDER_HALF, steps), np.int32)


@inline
def fit_range(x: Array, weights: Array, fields: Array, scheme: Scheme, upcoming: Array) -> None:
    """Q4_1 and Q5_1: the codes span the block's range, and ties round up."""
    least, greatest = extremes(x, 0, scheme.size)
    scale = (greatest - least) / scheme.top
    set_half(fields, SCALE, scale)
    set_half(fields, MINIMUM, least)
    inverse, _ = finite_reciprocal(scale)
    for i in range(scheme.size):
        fetch_row(upcoming, i)
        code = convert((row(x, i) - least) * inverse + 0.5, np.int32)
        set_row(fields, i, minimum(code, scheme.top))


@inline
def fit_magnitude(x: Array, weights: Array, fields: Array, scheme: Scheme, upcoming: Array) -> None:
    """Symmetric codes, and ties round away from zero."""
    scale = largest_magnitude(x, 0, scheme.size) / (scheme.top - scheme.zero)
    set_half(fields, SCALE, scale)
    inverse, _ = finite_reciprocal(scale)
    for i in range(scheme.size):
        fetch_row(upcoming, i)
        set_row(fields, i, steps_away_from_ties(row(x, i) * inverse) + scheme.zero)


@inline
def fold_trits(fields: Array) -> None:
    """Five base-3 digits make a fraction of 243, which a byte holds as one of 256, rounded up."""
    for first_byte, stride, first_code, digits in _TRIT_GROUPS:
        for byte in range(stride):
            number = splat(0, np.int32)
            for digit in range(5):
                number *= 3
                if digit < digits:
                    number += row(fields, first_code + byte + digit * stride)
            # 69043 / 2^24 is close enough to 1 / 243 for every such number.
            set_row(fields, TRIT_BYTES + first_byte + byte, (number * 256 + 242) * 69043 >> 24)


@inline
def unfold_trits(fields: Array) -> None:
    for first_byte, stride, first_code, digits in _TRIT_GROUPS:
        for byte in range(stride):
            fraction = row(fields, TRIT_BYTES + first_byte + byte)
            for digit in range(digits):
                fraction = (fraction & 255) * 3
                set_row(fields, first_code + byte + digit * stride, fraction >> 8)


@inline
def fit_signs(x: Array, weights: Array, fields: Array, scheme: Scheme, upcoming: Array) -> None:
    """Q1_0, as ggml's `quantize_row_q1_0_ref`: each weight's sign, and their mean magnitude."""
    total = splat(0, x)
    for i in range(scheme.size):
        fetch_row(upcoming, i)
        total += absolute(row(x, i))
        set_row(fields, i, select(row(x, i) >= 0, splat(1, fields), 0))
    set_half(fields, SCALE, total / scheme.size)


@inline
def sign_levels(codes: Vector, _: object) -> Vector:
    return convert(2 * codes - 1, np.float32)
