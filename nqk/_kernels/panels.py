"""Matrices as panels, and the matrix product that the GPTQ kernels share.

A panel is a stack of lines of 64 float32 lanes. Each lane is a separate sum that takes its terms in
the scalar order, so the bits equal the plain loop's whatever the tiling.
"""

from typing import Any

import numpy as np
from numba import types

from nqk._kernels.floats import load_floats
from nqk._runtime.arithmetic import convert, fma, splat
from nqk._runtime.jit import by_type, inline, subroutine
from nqk._runtime.lanes import transpose
from nqk._runtime.memory import Array, element, load_lanes, prefetch, scratch, store
from nqk._runtime.vector import LANES, WIDE, Vector

WIDTH = 64
TILE = WIDTH * WIDTH


@inline
def line(panel: Array, at: int) -> Vector:
    return load_lanes(WIDTH, panel, at)


@inline
def _term(total: Vector, factor: np.float32, lanes: Vector, sign: int) -> Vector:
    return fma(-lanes if sign < 0 else lanes, factor, total)


@inline
def add_products(
    sums: Array,
    sums_at: int,
    lines: int,
    factors: Array,
    factors_at: int,
    line_step: int,
    term_step: int,
    panel: Array,
    panel_at: int,
    panel_step: int,
    terms: int,
    sign: int,
    needed_next: int,
) -> None:
    """`sums[m] += sign * factors[m, k] * panel[k]` for each term `k` in turn, four lines at once.

    `lines` is a multiple of 4. A negative step takes the terms from last to first. Meanwhile
    as many lines of `factors` as there are sums are fetched, from `needed_next`.
    """
    for first in range(0, lines, 4):
        for strip in range(0, WIDTH, WIDE):
            at = sums_at + first * WIDTH + strip
            sum0, sum1 = load_lanes(WIDE, sums, at), load_lanes(WIDE, sums, at + WIDTH)
            sum2 = load_lanes(WIDE, sums, at + 2 * WIDTH)
            sum3 = load_lanes(WIDE, sums, at + 3 * WIDTH)
            factor, source = factors_at + first * line_step, panel_at + strip
            for term in range(terms):
                prefetch(factors, needed_next + first * WIDTH + 4 * term)
                lanes = load_lanes(WIDE, panel, source)
                sum0 = _term(sum0, element(factors, factor), lanes, sign)
                sum1 = _term(sum1, element(factors, factor + line_step), lanes, sign)
                sum2 = _term(sum2, element(factors, factor + 2 * line_step), lanes, sign)
                sum3 = _term(sum3, element(factors, factor + 3 * line_step), lanes, sign)
                factor, source = factor + term_step, source + panel_step
            store(sums, at, sum0)
            store(sums, at + WIDTH, sum1)
            store(sums, at + 2 * WIDTH, sum2)
            store(sums, at + 3 * WIDTH, sum3)


@subroutine
def rows_to_panel(
    matrix: Array, columns: int, first_row: int, rows: int, places: Array, panel: Array
) -> None:
    """Put each column `c` of up to 64 rows into line `places[c]`. Lanes past `rows` are 0."""
    tile, turned = scratch(256, np.float32), scratch(256, np.float32)
    for lane in range(0, WIDTH, LANES):
        for column in range(0, columns, LANES):
            count = min(LANES, columns - column)
            for row in range(LANES):
                at = (first_row + lane + row) * columns + column
                prefetch(matrix, at + 4 * LANES)
                values = load_floats(matrix, at, count if lane + row < rows else 0)
                store(tile, row * LANES, convert(values, np.float32))
            transpose(tile, 0, LANES, turned, 0, LANES)
            for i in range(count):
                at = element(places, column + i) * WIDTH + lane
                store(panel, at, load_lanes(LANES, turned, i * LANES))


@by_type
def _as_element(values: Any, array: Any) -> Any:
    if isinstance(array.dtype, types.Float):
        return lambda values, array: values
    return lambda values, array: convert(convert(values, np.int32), array)


@subroutine
def panel_to_rows(
    panel: Array, places: Array, codes: Array, columns: int, first_row: int, rows: int
) -> None:
    """The reverse of `rows_to_panel`, into floats, or from whole numbers into integers."""
    tile, turned = scratch(256, np.float32), scratch(256, np.float32)
    for lane in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            count = min(LANES, columns - column)
            for i in range(LANES):
                at = element(places, column + min(i, count - 1)) * WIDTH + lane
                store(tile, i * LANES, load_lanes(LANES, panel, at))
            transpose(tile, 0, LANES, turned, 0, LANES)
            for row in range(min(LANES, rows - lane)):
                values = _as_element(load_lanes(LANES, turned, row * LANES), codes)
                at = (first_row + lane + row) * columns + column
                store(codes, at, values, count)


@inline
def clear(panel: Array, start: int, stop: int) -> None:
    for at in range(start, stop, LANES):
        store(panel, at, splat(0, panel))


@inline
def copy(source: Array, destination: Array, start: int, stop: int) -> None:
    for at in range(start, stop, LANES):
        store(destination, at, load_lanes(LANES, source, at))
