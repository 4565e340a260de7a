"""Measurements of whole arrays."""

import numpy as np

from nqk._kernels.floats import fetch_stream, load_floats, working_type
from nqk._runtime.arithmetic import absolute, convert, fma, maximum, select, splat
from nqk._runtime.jit import inline, kernel
from nqk._runtime.lanes import greatest_lane, lane
from nqk._runtime.memory import Array
from nqk._runtime.vector import LANES, Vector

PIECE = 1 << 16
_Sums = tuple[Vector, Vector, Vector]


@kernel
def largest_magnitude(x: Array, start: int, stop: int) -> float:
    """A NaN counts as infinite."""
    largest = working_type(x)
    for at in range(start, stop, LANES):
        fetch_stream(x, at, LANES)
        values = load_floats(x, at, stop - at)
        largest = maximum(select(values != values, np.inf, absolute(values)), largest)
    return float(greatest_lane(largest))


@inline
def _compared(
    original: Array, first: int, restored: Array, at: int, count: int, sums: _Sums
) -> _Sums:
    errors, squares, largest = sums
    values = convert(load_floats(original, first, count), np.float64)
    error = values - convert(load_floats(restored, at, count), np.float64)
    return (
        fma(error, error, errors),
        fma(values, values, squares),
        maximum(absolute(error), largest),
    )


@inline
def no_sums() -> _Sums:
    zero = splat(0, np.float64)
    return zero, zero, zero


@inline
def add_run(original: Array, first: int, restored: Array, count: int, sums: _Sums) -> _Sums:
    """Compares `count` elements of `original`, from `first` on, with the first of `restored`."""
    whole = count - count % LANES
    for at in range(0, whole, LANES):
        sums = _compared(original, first + at, restored, at, LANES, sums)
    if whole < count:
        sums = _compared(original, first + whole, restored, whole, count - whole, sums)
    return sums


@inline
def store_sums(table: Array, piece: int, sums: _Sums) -> None:
    """A piece's row: the squared error, the original's squares, and the largest error."""
    for index in range(LANES):
        table[piece, 0] += lane(sums[0], index)
        table[piece, 1] += lane(sums[1], index)
    table[piece, 2] = greatest_lane(sums[2])


@kernel
def compare_pieces(original: Array, restored: Array, table: Array, start: int, stop: int) -> None:
    for piece in range(start, stop):
        first = piece * PIECE
        count = min(PIECE, len(original) - first)
        store_sums(table, piece, add_run(original, first, restored[first:], count, no_sums()))
