"""What the searches need to know of a tile's rows, and the weights that they give to errors."""

import numpy as np

from nqk._kernels.blocks.fields import Scheme, row, set_row
from nqk._runtime.arithmetic import absolute, maximum, minimum, select, splat, sqrt
from nqk._runtime.jit import inline
from nqk._runtime.lanes import any_lane
from nqk._runtime.memory import Array
from nqk._runtime.vector import Vector


@inline
def extremes(x: Array, first: int, count: int) -> tuple[Vector, Vector]:
    """The least and the greatest value: of equals, such as -0 and 0, the first."""
    least = greatest = row(x, first)
    for i in range(1, count):
        least, greatest = minimum(row(x, first + i), least), maximum(row(x, first + i), greatest)
    return least, greatest


@inline
def largest_magnitude(x: Array, first: int, count: int) -> Vector:
    largest = splat(0, x)
    for i in range(count):
        largest = maximum(absolute(row(x, first + i)), largest)
    return largest


@inline
def signed_peak(x: Array, first: int, count: int) -> Vector:
    """The first value of the largest magnitude, or +0."""
    least, greatest = extremes(x, first, count)
    peak = select(greatest > -least, greatest, least)
    if any_lane(greatest == -least):
        for i in range(first + count - 1, first - 1, -1):
            peak = select(absolute(row(x, i)) == absolute(peak), row(x, i), peak)
    return select(peak == 0, 0, peak)


@inline
def reciprocal(values: Vector) -> Vector:
    return select(values == 0, 0, 1 / values)


@inline
def sum_of_rows(x: Array, first: int, count: int) -> Vector:
    total = splat(0, x)
    for i in range(count):
        total += row(x, first + i)
    return total


@inline
def sum_of_squares(x: Array, first: int, count: int, total: Vector) -> Vector:
    for i in range(count):
        total += row(x, first + i) * row(x, first + i)
    return total


# Each of these fills `weights`, which holds the importance where there is one.


@inline
def as_given(x: Array, weights: Array, row_variance: Vector, scheme: Scheme) -> None:
    pass


@inline
def evenly(x: Array, weights: Array, row_variance: Vector, scheme: Scheme) -> None:
    for i in range(scheme.size):
        set_row(weights, i, splat(1, weights))


@inline
def by_magnitude(x: Array, weights: Array, row_variance: Vector, scheme: Scheme) -> None:
    for i in range(scheme.size):
        set_row(weights, i, absolute(row(x, i)))


@inline
def by_square(x: Array, weights: Array, row_variance: Vector, scheme: Scheme) -> None:
    for i in range(scheme.size):
        set_row(weights, i, row(x, i) * row(x, i))


@inline
def by_magnitude_and_rms(x: Array, weights: Array, row_variance: Vector, scheme: Scheme) -> None:
    for first in range(0, scheme.size, scheme.sub):
        rms = sqrt(sum_of_squares(x, first, scheme.sub, splat(0, np.float32)) / scheme.sub)
        for i in range(first, first + scheme.sub):
            set_row(weights, i, rms + absolute(row(x, i)))


@inline
def with_row_variance(x: Array, weights: Array, variance: Vector, scheme: Scheme) -> None:
    for i in range(scheme.size):
        set_row(weights, i, row(weights, i) * sqrt(variance + row(x, i) * row(x, i)))


@inline
def with_variance(x: Array, weights: Array, row_variance: Vector, scheme: Scheme) -> None:
    squares = sum_of_squares(x, 0, scheme.size, splat(0, np.float32))
    with_row_variance(x, weights, squares / scheme.size, scheme)


@inline
def with_twice_the_variance(x: Array, weights: Array, row_variance: Vector, scheme: Scheme) -> None:
    squares = sum_of_squares(x, 0, scheme.size, splat(0, np.float32))
    with_row_variance(x, weights, 2 * squares / scheme.size, scheme)
