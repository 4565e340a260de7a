"""GPTQ's error feedback. Rows are independent, so 64 of them run side by side in a panel."""

from typing import Any, NamedTuple

import numpy as np

from nqk._kernels.affine_scale import parameters
from nqk._kernels.cholesky import line_of
from nqk._kernels.panels import (
    TILE,
    WIDTH,
    add_products,
    clear,
    copy,
    line,
    panel_to_rows,
    rows_to_panel,
)
from nqk._kernels.snap import SolverGrid, snap
from nqk._runtime.arithmetic import absolute, convert, fma, maximum, minimum, splat
from nqk._runtime.jit import inline, kernel, subroutine
from nqk._runtime.lanes import any_lane
from nqk._runtime.memory import Array, element, load, scratch, store
from nqk._runtime.vector import LANES, Vector


class Problem(NamedTuple):
    """What all rows share. Columns are known by their position in the order of solving."""

    factor: Array
    positions: Array
    """Each column's position."""
    groups: Array
    """Each position's group."""
    is_live: Array
    shift: float
    """The damping that was added to the Hessian's diagonal."""


@inline
def _panel_count(problem: Problem) -> int:
    return (len(problem.positions) + WIDTH - 1) // WIDTH


@inline
def target_at(
    problem: Problem, weights: Array, sums: Array, errors: Array, position: int
) -> Vector:
    """A column as it stands after the feedback. `sums` has that of the earlier panels."""
    factors = line_of(_panel_count(problem), position // WIDTH, position)
    total, within = line(sums, position * WIDTH), position % WIDTH
    for earlier in range(within):
        total = fma(
            line(errors, earlier * WIDTH), element(problem.factor, factors + earlier), total
        )
    return line(weights, position * WIDTH) + total / element(problem.factor, factors + within)


@subroutine
def _spread(problem: Problem, sums: Array, errors: Array, first: int, stop: int) -> None:
    """Feed the errors of the panel that ends before `first` to the positions up to `stop`."""
    factors = line_of(_panel_count(problem), first // WIDTH - 1, first)
    add_products(
        sums, first * WIDTH, (stop - first + 3) & -4,
        problem.factor, factors, WIDTH, 1,
        errors, 0, WIDTH, WIDTH, 1, factors + 8 * WIDTH,
    )  # fmt: skip


@inline
def factor_entry(problem: Problem, position: int, later: int) -> float:
    at = line_of(_panel_count(problem), position // WIDTH, later) + position % WIDTH
    return element(problem.factor, at)  # type: ignore[no-any-return]


@inline
def is_any_infinite(values: Vector) -> bool:
    return any_lane(~(absolute(values) < np.inf))  # type: ignore[no-any-return]


@inline
def settle(
    problem: Problem,
    work: Array,
    errors: Array,
    position: int,
    values: Vector,
    chosen: tuple[Vector, Vector],
    loss: Vector,
) -> Vector:
    """Give a column that stood at `values` its `(code, restored value)`. Returns the new loss."""
    (code, restored), weights = chosen, work[0]
    error = line(weights, position * WIDTH) - restored
    store(errors, position % WIDTH * WIDTH, error)
    store(weights, position * WIDTH, code)
    if problem.is_live[position]:
        pivot = factor_entry(problem, position, position)
        damped, plain = convert((values - restored) * pivot, loss), convert(error, loss)
        loss += damped * damped - plain * plain * problem.shift
    if (position + 1) % WIDTH == 0:
        _spread(problem, work[1], errors, position + 1, len(problem.positions))
    return loss


@subroutine
def _fit_group(
    problem: Problem,
    work: Array,
    errors: Array,
    grid: Any,
    scale_type: Array,
    scales: Array,
    zero_points: Array,
    first: int,
) -> bool:
    """Derive a group's parameters from a dry run through it. True if a scale did not fit."""
    weights, sums, dry_sums = work[0], work[1], work[2]
    group, stop = problem.groups[first], first
    while stop < len(problem.groups) and problem.groups[stop] == group:
        stop += 1
    dry_errors, extremes = scratch(TILE, np.float32), scratch(128, np.float32)
    copy(errors, dry_errors, 0, first % WIDTH * WIDTH)
    copy(sums, dry_sums, first * WIDTH, stop * WIDTH)
    least = splat(np.inf, line(weights, 0))
    greatest = -least
    for position in range(first, stop):
        values = target_at(problem, weights, dry_sums, dry_errors, position)
        least, greatest = minimum(values, least), maximum(values, greatest)
        store(dry_errors, position % WIDTH * WIDTH, line(weights, position * WIDTH) - values)
        if (position + 1) % WIDTH == 0:
            _spread(problem, dry_sums, dry_errors, position + 1, stop)
    store(extremes, 0, least)
    store(extremes, WIDTH, greatest)
    overflowed = False
    for row in range(0, WIDTH, LANES):
        low, high = load(extremes, row), load(extremes, WIDTH + row)
        scale, zero_point, too_large = parameters(low, high, grid, scale_type)
        store(scales, group * WIDTH + row, scale)
        store(zero_points, group * WIDTH + row, zero_point)
        overflowed |= any_lane(too_large)
    return overflowed


@kernel
def solve_panel(
    problem: Problem,
    work: Array,
    grid: SolverGrid,
    scale_type: Array | None,
    scales: Array,
    origins: Array,
    losses: Array,
) -> bool:
    """Turn the weights in `work[0]` into codes. True if a scale or a weight overflowed.

    `scales` and `origins` are panels with a line for each group. They are given, unless there is a
    `scale_type`: then they are filled in, with scales that it holds.
    """
    weights, sums, columns = work[0], work[1], len(problem.positions)
    errors = scratch(TILE, np.float32)
    clear(sums, 0, len(sums))
    loss = convert(splat(0, line(weights, 0)), np.float64)
    for position in range(columns):
        group = problem.groups[position]
        if scale_type is not None:  # noqa: SIM102 (Numba drops a whole branch on this test alone)
            if (position == 0 or problem.groups[position - 1] != group) and _fit_group(
                problem, work, errors, grid, scale_type, scales, origins, position
            ):
                return True
        values = target_at(problem, weights, sums, errors, position)
        if is_any_infinite(values):
            return True
        chosen = snap(values, line(scales, group * WIDTH), line(origins, group * WIDTH), grid)
        loss = settle(problem, work, errors, position, values, chosen, loss)
    store(losses, 0, loss)
    return False


@kernel
def load_panel(weight: Array, positions: Array, panel: Array, start: int, stop: int) -> None:
    rows_to_panel(weight, len(positions), start, stop - start, positions, panel)


@kernel
def store_panel(panel: Array, positions: Array, codes: Array, start: int, stop: int) -> None:
    panel_to_rows(panel, positions, codes, len(positions), start, stop - start)
