"""Keras' GPTQ: an inverse drives the feedback, and the zero point is added before rounding.

Weights, codes and the feedback matrix are all stacks of panels, with a line for each column.
"""

import numpy as np

from nqk._kernels.cholesky import line_of
from nqk._kernels.panels import TILE, WIDTH, add_products, line
from nqk._runtime.arithmetic import absolute, clip, fma, round_half_even, select, splat
from nqk._runtime.jit import inline, kernel
from nqk._runtime.lanes import any_lane
from nqk._runtime.memory import Array, element, store

SPARE_LINES = 4  # `add_products` takes four lines at a time, from any column
_LEAST_PIVOT = np.float32(2.0**-126)
_SCALE_FOR_ZERO = np.float32(1e-8)


@kernel
def invert_factor(factor: Array, panels: int, inverse: Array, start: int, stop: int) -> None:
    """Fill these zeroed panels of `U`, where `U R = I`. See `cholesky` for `R`."""
    size = panels * WIDTH
    for panel in range(start, stop):
        rows = inverse[panel]
        for row in range(WIDTH):
            rows[(panel * WIDTH + row) * WIDTH + row] = 1
        for first in range(panel * WIDTH, size, WIDTH):
            for column in range(first, first + WIDTH):
                rest, above = line(rows, column * WIDTH), line_of(panels, first // WIDTH, column)
                for k in range(column - first):
                    rest = fma(-line(rows, (first + k) * WIDTH), element(factor, above + k), rest)
                store(rows, column * WIDTH, rest / element(factor, above + column - first))
            later = line_of(panels, first // WIDTH, first + WIDTH)
            add_products(
                rows, first * WIDTH + TILE, size - first - WIDTH,
                factor, later, WIDTH, 1,
                rows, first * WIDTH, WIDTH, WIDTH, -1, later + 8 * WIDTH,
            )  # fmt: skip


@inline
def _panel_end(column: int, stop: int) -> int:
    return min((column | WIDTH - 1) + 1, stop)


@inline
def _solve_columns(
    weights: Array, codes: Array, feedback: Array, grids: Array, groups: Array, first: int
) -> bool:
    """Replace each column of the block by its error over its pivot. True after an overflow."""
    for column in range(first, first + len(groups)):
        values, k = line(weights, column * WIDTH), first
        while k < column:
            factors, end = feedback[k // WIDTH], _panel_end(k, column)
            for source in range(k, end):  # not fused, as in Keras
                factor = element(factors, column * WIDTH + (source & WIDTH - 1))
                values -= line(weights, source * WIDTH) * factor
            k = end
        if any_lane(~(absolute(values) < np.inf)):
            return True
        at = groups[column - first] * 3 * WIDTH
        scale, zero, highest = line(grids, at), line(grids, at + WIDTH), line(grids, at + 2 * WIDTH)
        divisor = select(scale == 0, _SCALE_FOR_ZERO, scale)
        code = clip(round_half_even(values / divisor + zero), 0, highest)
        store(codes, column * WIDTH, code)
        pivot = feedback[column // WIDTH, column * WIDTH + column % WIDTH]
        error = (values - scale * (code - zero)) / pivot
        error = select(absolute(error) < np.inf, error, 0)
        store(weights, column * WIDTH, error if pivot >= _LEAST_PIVOT else splat(0, error))
    return False


@kernel
def solve_block(
    weights: Array,
    codes: Array,
    feedback: Array,
    grids: Array,
    groups: Array,
    first: int,
    columns: int,
    start: int,
    stop: int,
) -> bool:
    """Quantize a block of columns in these panels, and move the later ones. True on overflow.

    The block starts at `first`, and `groups` has the group of each of its columns. A panel of
    `grids` has three lines for each group: the scale, the zero point and the highest code.
    """
    last = first + len(groups)
    for panel in range(start, stop):
        rows, k = weights[panel], first
        if _solve_columns(rows, codes[panel], feedback, grids[panel], groups, first):
            return True
        while k < last:
            end, at = _panel_end(k, last), last * WIDTH + k % WIDTH
            add_products(
                rows, last * WIDTH, (columns - last + 3) & -4,
                feedback[k // WIDTH], at, WIDTH, 1,
                rows, k * WIDTH, WIDTH, end - k, -1, at + 8 * WIDTH,
            )  # fmt: skip
            k = end
    return False
