"""Measurements of whole arrays."""

import numpy as np

from nqk._kernels.floats import fetch_stream, load_floats, working_type
from nqk._runtime.arithmetic import absolute, convert, maximum, select, splat
from nqk._runtime.jit import inline, kernel
from nqk._runtime.lanes import any_lane, greatest_lane, lane
from nqk._runtime.memory import Array
from nqk._runtime.vector import LANES, Vector

PIECE, RUN = 1 << 16, 512  # elements
_TINY = 2.0**-60  # Smaller sums of squares may have lost their errors to underflow.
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
def _run_sums(
    original: Array, first: int, restored: Array, at: int, count: int, zero: Vector
) -> _Sums:
    """In the type of `zero`."""
    errors = squares = largest = zero
    for i in range(0, count, LANES):
        values = convert(load_floats(original, first + i, count - i), zero)
        error = values - convert(load_floats(restored, at + i, count - i), zero)
        errors, squares = errors + error * error, squares + values * values
        largest = maximum(absolute(error), largest)
    return convert(errors, np.float64), convert(squares, np.float64), convert(largest, np.float64)


@inline
def no_sums() -> _Sums:
    zero = splat(0, np.float64)
    return zero, zero, zero


@inline
def add_run(
    original: Array, first: int, restored: Array, at: int, count: int, sums: _Sums
) -> _Sums:
    """Adds up to `RUN` elements. They are summed in float32, unless they leave its range."""
    run = no_sums()
    if count >= RUN:  # A constant count spares the loads their masks.
        run = _run_sums(original, first, restored, at, RUN, working_type(original))
    if not any_lane(run[1] > _TINY) or any_lane(~(run[0] + run[1] < np.inf)):
        run = _run_sums(original, first, restored, at, min(count, RUN), splat(0, np.float64))
    return sums[0] + run[0], sums[1] + run[1], maximum(run[2], sums[2])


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
        sums, end = no_sums(), min((piece + 1) * PIECE, len(original))
        for at in range(piece * PIECE, end, RUN):
            sums = add_run(original, at, restored, at, end - at, sums)
        store_sums(table, piece, sums)
