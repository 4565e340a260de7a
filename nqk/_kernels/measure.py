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
def _compared(original: Array, restored: Array, at: int, count: int, sums: _Sums) -> _Sums:
    errors, squares, largest = sums
    values = convert(load_floats(original, at, count), np.float64)
    error = values - convert(load_floats(restored, at, count), np.float64)
    return (
        fma(error, error, errors),
        fma(values, values, squares),
        maximum(absolute(error), largest),
    )


@kernel
def compare_pieces(original: Array, restored: Array, sums: Array, start: int, stop: int) -> None:
    """For each piece: the squared error, the original's squares, and the largest error."""
    for piece in range(start, stop):
        zero, end = splat(0, np.float64), min((piece + 1) * PIECE, len(original))
        found, whole = (zero, zero, zero), end - end % LANES
        for at in range(piece * PIECE, whole, LANES):
            found = _compared(original, restored, at, LANES, found)
        errors, squares, largest = _compared(original, restored, whole, end - whole, found)
        for index in range(LANES):
            sums[piece, 0] += lane(errors, index)
            sums[piece, 1] += lane(squares, index)
        sums[piece, 2] = greatest_lane(largest)
