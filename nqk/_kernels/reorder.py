"""Copying elements from one memory order to another, a small box of them at a time.

`axes` has a row for each axis. The last box along one is moved back to fit, and so overlaps the
one before. The *places* are where a box's elements lie, from its corner, in each of the two arrays.
"""

from collections.abc import Callable

import numpy as np

from nqk._runtime.jit import inline, kernel, specialized
from nqk._runtime.lanes import transpose
from nqk._runtime.memory import CACHE_LINE, Array, element, load, prefetch, scratch, store
from nqk._runtime.vector import LANES

LENGTH, SIDE, SOURCE_STEP, RESULT_STEP = range(4)
RESULT_RUN = 256  # a rectangle's side along the result's rows

_LINES_ROOM = LANES * RESULT_RUN
_ROWS_AHEAD = 8


@inline
def _corner(axes: Array, box: int) -> tuple[int, int]:
    read = written = 0
    for axis in range(len(axes) - 1, -1, -1):
        length, side = axes[axis, LENGTH], axes[axis, SIDE]
        box, index = divmod(box, (length + side - 1) // side)
        index = min(index * side, length - side)
        read += index * axes[axis, SOURCE_STEP]
        written += index * axes[axis, RESULT_STEP]
    return read, written


@kernel
def copy_boxes(
    source: Array,
    result: Array,
    axes: Array,
    source_places: Array,
    result_places: Array,
    along: int,
    start: int,
    stop: int,
) -> None:
    """Each place stands for a line along one axis."""
    count, step, line_step = axes[along, SIDE], axes[along, SOURCE_STEP], axes[along, RESULT_STEP]
    for box in range(start, stop):
        source_corner, result_corner = _corner(axes, box)
        for place in range(len(source_places)):
            read = source_corner + element(source_places, place)
            written = result_corner + element(result_places, place)
            for i in range(count):
                result[np.uint64(written + i * line_step)] = element(source, read + i * step)


@inline
def _copy_run(source: Array, read: int, result: Array, written: int, count: int) -> None:
    """At least 16 elements."""
    for i in range(0, count, LANES):
        at = min(i, count - LANES)
        store(result, written + at, load(source, read + at))


@inline
def _fetch_run(array: Array, at: int, count: int, step: int) -> None:
    line = CACHE_LINE // array.itemsize
    for i in range(0, count + line, line):
        prefetch(array, at + min(i, count - 1) * step)


@specialized
def box_transposer(source_run: int) -> Callable[..., None]:
    """Each place stands for a rectangle in axis `down` and the last, at least 16 on each side.

    It passes through the stack, since rows that lie a power of two apart evict one another.
    """
    room = source_run * RESULT_RUN

    def transpose_boxes(
        source: Array,
        result: Array,
        axes: Array,
        source_places: Array,
        result_places: Array,
        down: int,
        start: int,
        stop: int,
    ) -> None:
        rows, lines = scratch(room, source), scratch(_LINES_ROOM, source)
        width, step, line_step = axes[down, SIDE], axes[down, SOURCE_STEP], axes[down, RESULT_STEP]
        height, row_step = axes[-1, SIDE], axes[-1, SOURCE_STEP]
        for box in range(start, stop):
            source_corner, result_corner = _corner(axes, box)
            for place in range(len(source_places)):
                for row in range(height):
                    read = source_corner + element(source_places, place) + row * row_step
                    _fetch_run(source, read + _ROWS_AHEAD * row_step, width, step)
                    if step == 1:
                        _copy_run(source, read, rows, row * source_run, width)
                    for i in range(0 if step == 1 else width):
                        rows[np.uint64(row * source_run + i)] = element(source, read + i * step)
                for left in range(0, width, LANES):
                    column = min(left, width - LANES)
                    for top in range(0, height, LANES):
                        row = min(top, height - LANES)
                        transpose(
                            rows, row * source_run + column, source_run, lines, row, RESULT_RUN
                        )
                    for line in range(LANES):
                        at = (
                            result_corner
                            + element(result_places, place)
                            + (column + line) * line_step
                        )
                        _fetch_run(result, at + _ROWS_AHEAD * line_step, height, 1)
                        _copy_run(lines, line * RESULT_RUN, result, at, height)

    return transpose_boxes
