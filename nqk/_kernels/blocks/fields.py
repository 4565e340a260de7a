"""The fields of a block, before they are packed, and the values that they stand for."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nqk._kernels.floats import to_stored, to_working
from nqk._runtime import target
from nqk._runtime.arithmetic import bitcast, bits_of, convert, splat
from nqk._runtime.jit import inline
from nqk._runtime.lanes import lane_count
from nqk._runtime.lookup import table
from nqk._runtime.memory import Array, load, load_like, scratch, store
from nqk._runtime.vector import LANES, Vector

LARGEST_BLOCK = 256
TILE = LARGEST_BLOCK * LANES

# The rows of the fields. Codes come first; every field is unsigned.
SUB_SCALES = LARGEST_BLOCK
SUB_MINIMUMS = SUB_SCALES + 16
SCALE = SUB_MINIMUMS + 16
MINIMUM = SCALE + 1
TRIT_BYTES = INDICES = MINIMUM + 1  # what several codes are folded into
FLAGS = INDICES + 64
FIELDS = (FLAGS + 32) * LANES

NEGLIGIBLE = 1e-15
_WHOLE = 1.5 * 2**23  # adding it leaves a float's nearest integer in the mantissa


class Scheme(NamedTuple):
    """How a format's fields stand for values."""

    size: int
    sub: int
    """How many elements share a scale."""
    top: int
    """The highest code."""
    zero: int = 0
    """The code of 0."""
    scale_top: int = 0
    """The highest sub-block scale, or 0 if there are none."""
    scale_zero: int = 0
    has_minimum: bool = False


@inline
def row(rows: Array, number: int) -> Vector:
    return load(rows, number * LANES)


@inline
def row_like(like: Vector, rows: Array, number: int) -> Vector:
    """A row of an array whose rows have as many lanes as `like`."""
    return load_like(like, rows, number * lane_count(like))


@inline
def set_row(rows: Array, number: int, values: Vector) -> None:
    """Floats that go into integer rows must be whole."""
    store(rows, number * lane_count(values), convert(values, rows))


@inline
def side_by_side(tile: Array, first: int, sub: int, like: Vector, rows: Array) -> None:
    """Copy sub-blocks, from number `first`, into `rows` with as many lanes as `like`.

    Each step of a search waits for the last, so the CPU is busier with several searches at once.
    """
    count = lane_count(like) // LANES
    for i in range(sub):
        for place in range(count):
            set_row(rows, i * count + place, row(tile, (first + place) * sub + i))


@inline
def nearest(values: Vector) -> Vector:
    """Round to a whole number. From 2^22 on it wraps, as ggml's does, and NaN gives 0."""
    return bitcast(bits_of(values + _WHOLE) & 0x7FFFFF | 0x4B000000, np.float32) - _WHOLE


@inline
def nearest_integer(values: Vector) -> Vector:
    """`nearest`, as int32."""
    return (bitcast(values + _WHOLE, np.int32) & 0x7FFFFF) - 0x400000


def by_nearest(entry: Callable[[int], float], lowest: int, highest: int) -> Callable[..., Vector]:
    """A function from values to `entry(nearest(value))`, for results from `lowest` to `highest`.

    It is an addition and a look-up, which is quick where the table fits one instruction.
    """
    size = max(1 << (highest - lowest).bit_length(), 8 if target.HAS_ONLY_AVX2 else LANES)
    look_up = table([entry((i - lowest) % size + lowest) for i in range(size)])
    return inline(lambda values: look_up(bits_of(values + _WHOLE)))


@inline
def low_byte(whole: Vector) -> Vector:
    return convert(convert(whole, np.int32) & 255, np.float32)


@inline
def half_at(fields: Array, number: int) -> Vector:
    return to_working(convert(row(fields, number), np.int16))


@inline
def set_half(fields: Array, number: int, values: Vector) -> None:
    set_row(fields, number, to_stored(values, scratch(1, np.int16)))


@inline
def linear_steps(fields: Array, sub_block: int, scheme: Scheme) -> tuple[Vector, Vector]:
    """A sub-block's `(scale, offset)`: a value is `scale * level - offset`."""
    scale = half_at(fields, SCALE)
    offset = half_at(fields, MINIMUM) if scheme.has_minimum else splat(0, scale)
    if not scheme.scale_top:
        return scale, -offset if scheme.has_minimum else offset
    if scheme.has_minimum:
        offset *= convert(row(fields, SUB_MINIMUMS + sub_block), scale)
    return scale * convert(row(fields, SUB_SCALES + sub_block) - scheme.scale_zero, scale), offset


@inline
def linear_levels(codes: Vector, scheme: Scheme) -> Vector:
    return convert(codes - scheme.zero, np.float32)
