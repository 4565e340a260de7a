"""The factor `R` of `A = R R'`, upper triangular, worked out from the last column to the first.

Panel `p` holds rows `64 p` onward of `R` in its lanes, with a line for each column from `64 p`.
"""

import numpy as np

from nqk._kernels.floats import to_working
from nqk._kernels.panels import TILE, WIDTH, add_products, line
from nqk._runtime.arithmetic import convert, fma, select
from nqk._runtime.jit import inline, kernel, subroutine
from nqk._runtime.lanes import lane, lane_numbers
from nqk._runtime.memory import Array, element, gather, load, store
from nqk._runtime.vector import LANES

_LEAST_PIVOT_SHARE = np.float32(2.0**-17)
_LEAST_NORMAL = np.float32(2.0**-126)


@inline
def line_of(panels: int, panel: int, column: int) -> int:
    """Where `R[64 * panel :, column]` starts."""
    return (panel * panels - panel * (panel + 1) // 2) * TILE + column * WIDTH


@kernel
def arrange(
    hessian: Array, order: Array, unit: float, diagonal: Array, factor: Array, start: int, stop: int
) -> None:
    """Put these columns of `A` in `factor`. `order` and `diagonal` are padded to whole panels."""
    size, panels = int(np.sqrt(len(hessian)) + 0.5), len(order) // WIDTH
    for column in range(start, stop):
        for row in range(0, (column | WIDTH - 1) + 1, LANES):
            given = to_working(gather(hessian, order[column] * size, load(order, row)))
            values = convert(convert(given, np.float64) * unit, np.float32)
            rows = lane_numbers(np.int32) + row
            values = select(rows < (column if column < size else 0), values, 0)
            values = select(rows == column, diagonal[column], values)
            store(factor, line_of(panels, row // WIDTH, column) + row % WIDTH, values)


@subroutine
def _finish_tile(factor: Array, diagonal: Array, panel: int, step: int) -> bool:
    """Work out one tile from those to its right. False if a pivot fails."""
    panels = len(diagonal) // WIDTH
    own, pivots = line_of(panels, panel, 0), line_of(panels, step, 0)
    first = step * WIDTH
    for last in range(panels * WIDTH - 1, first + WIDTH, -WIDTH):
        add_products(
            factor, own + first * WIDTH, WIDTH,
            factor, pivots + last * WIDTH, 1, -WIDTH,
            factor, own + last * WIDTH, -WIDTH, WIDTH, -1, own + (last + 1) * WIDTH - 2 * TILE,
        )  # fmt: skip
    for column in range(first + WIDTH - 1, first - 1, -1):
        rest, place = line(factor, own + column * WIDTH), pivots + column - first
        for k in range(first + WIDTH - 1, column, -1):
            rest = fma(-line(factor, own + k * WIDTH), element(factor, place + k * WIDTH), rest)
        if panel < step:
            store(factor, own + column * WIDTH, rest / element(factor, place + column * WIDTH))
            continue
        pivot = lane(rest, column - first)
        if not (pivot > _LEAST_PIVOT_SHARE * diagonal[column] and pivot >= _LEAST_NORMAL):
            return False
        store(factor, own + column * WIDTH, rest / np.sqrt(pivot))
        factor[place + column * WIDTH] = np.sqrt(pivot)
        for below in range(column - first + 1, WIDTH):
            factor[own + column * WIDTH + below] = 0
    return True


@kernel
def factor_step(factor: Array, diagonal: Array, step: int, start: int, stop: int) -> bool:
    """Finish tiles above diagonal tile `step`, nearest first. False if a pivot fails.

    The nearest goes on to the next diagonal tile, which saves a serial stage between the steps.
    """
    for distance in range(start, stop):
        panel = step - 1 - distance
        if step * WIDTH < len(diagonal):
            _finish_tile(factor, diagonal, panel, step)
        if distance == 0 and not _finish_tile(factor, diagonal, panel, panel):
            return False
    return True


@kernel
def read_pivots(factor: Array, pivots: Array) -> None:
    panels = (len(pivots) + WIDTH - 1) // WIDTH
    for column in range(len(pivots)):
        pivots[column] = factor[line_of(panels, column // WIDTH, column) + column % WIDTH]


@inline
def _divide_in_tile(factor: Array, panels: int, panel: int, is_transposed: bool, x: Array) -> None:
    """Substitution within one diagonal tile, once the other tiles' terms are taken off."""
    first = panel * WIDTH
    corner = line_of(panels, panel, first)
    for done in range(WIDTH):
        j = WIDTH - 1 - done if is_transposed else done
        rest = line(x, (first + j) * WIDTH)
        for earlier in range(done):
            k = WIDTH - 1 - earlier if is_transposed else earlier
            entry = element(factor, corner + (k * WIDTH + j if is_transposed else j * WIDTH + k))
            rest = fma(-line(x, (first + k) * WIDTH), entry, rest)
        store(x, (first + j) * WIDTH, rest / element(factor, corner + j * WIDTH + j))


@kernel
def substitute(factor: Array, is_transposed: bool, x: Array) -> None:
    """Replaces a panel of 64 rows `x` by `x R^-1`, or by `x R'^-1` if `is_transposed`."""
    panels = len(x) // TILE
    for done in range(panels):
        panel = panels - 1 - done if is_transposed else done
        own, after = line_of(panels, panel, 0), (panel + 1) * WIDTH
        for last in range(panels * WIDTH - 1, after if is_transposed else len(x), -WIDTH):
            add_products(
                x, panel * TILE, WIDTH,
                factor, own + last * WIDTH, 1, -WIDTH,
                x, last * WIDTH, -WIDTH, WIDTH, -1, own + (last + 1) * WIDTH - 2 * TILE,
            )  # fmt: skip
        _divide_in_tile(factor, panels, panel, is_transposed, x)
        if not is_transposed:
            add_products(
                x, after * WIDTH, panels * WIDTH - after,
                factor, own + after * WIDTH, WIDTH, 1,
                x, panel * TILE, WIDTH, WIDTH, -1, own + (after + 8) * WIDTH,
            )  # fmt: skip
