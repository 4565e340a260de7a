"""The search for the scale with the least weighted error. Each lane tries one candidate range.

The contract fixes every rounding of an error, which makes it slow to compute. So errors are first
estimated, with a bound on how far off that can be. Only where the bound leaves the winner in doubt
are they computed as the contract says. Either way the same candidate wins.

`ends` holds each block's low and high end, and `trials` its 16 scales and then its 16 zero points.
A block whose ends are equal is not searched.
"""

from typing import Any, NamedTuple

import numpy as np

from nqk._kernels.affine_derive import derive, run_extremes
from nqk._kernels.affine_scale import is_exact_constant, scale_for_range, zero_point_for
from nqk._kernels.floats import held_within, largest_of, load_floats, store_floats
from nqk._kernels.grids import Grid, level_for
from nqk._kernels.layout import LENGTH, block_sheet
from nqk._runtime.arithmetic import clip, convert, fma, maximum, minimum, select, splat, sqrt
from nqk._runtime.jit import inline, kernel, subroutine
from nqk._runtime.lanes import (
    any_lane,
    greatest_lane,
    greatest_of_rows,
    lane_numbers,
    least_lane,
    least_of_rows,
)
from nqk._runtime.memory import Array, element, load, prefetch, scratch, store
from nqk._runtime.vector import LANES, Vector

_NUDGES = np.array([(k >> 1) ^ -(k & 1) for k in range(LANES)])  # 0, -1, 1, -2 ...
_COARSE, _ONE_END, _FINE = 1 - np.arange(LANES) / 20, 1 + _NUDGES / 32, 1 + _NUDGES / 128
_SAME = np.ones(LANES)
# What each round's candidates multiply the low end by, and then the high end.
_FACTORS = np.concatenate([_COARSE, _COARSE, _ONE_END, _SAME, _SAME, _ONE_END, _FINE, _FINE])
ROUNDS = 4
PIECE = 1024

_IN_DOUBT = -1
_WHOLE = 1.5 * 2**23  # adding it rounds a float32 to a whole number
_TERMS = 32  # summed in float32 before they join the float64 total


class Room(NamedTuple):
    """Where blocks are gathered. Each array has 16 elements to spare."""

    values: Array
    weights: Array
    rough_weights: Array
    """In float32, and at most 1."""


@subroutine
def _gather(
    x: Array, importance: Array, layout: Array, block: int, skip: int, room: Room, at: int, end: int
) -> int:
    """Copy a block but its first `skip` elements to `room`, up to `end`. Returns where it ends.

    `importance` repeats its first 16 weights at its end.
    """
    start, width, height, sheets = block_sheet(layout, block, 0)
    row_length, columns = layout[-1, LENGTH], len(importance) - LANES
    first_sheet, line, column_step = 0, 0, row_length % columns if height > 1 else 0
    if skip:
        line, skip = divmod(skip, width)
        first_sheet, line = divmod(line, height)
    for sheet in range(first_sheet, sheets):
        if sheet:
            start = block_sheet(layout, block, sheet)[0]
        start += line * row_length
        first_column = start % columns
        while line < height:
            count = min(width - skip, end - at)
            column = (first_column + skip) % columns if skip else first_column
            for i in range(0, count, LANES):
                prefetch(x, start + skip + i + (PIECE if height == 1 else 16 * row_length))
                store(room.values, at + i, load_floats(x, start + skip + i, count - i))
                store(room.weights, at + i, load(importance, column))
                column += LANES if column + LANES < columns else LANES - columns
            at, start, line, skip = at + count, start + row_length, line + 1, 0
            if at == end:
                return at
            first_column += column_step
            first_column -= columns if first_column >= columns else 0
        line = 0
    return at


@subroutine
def _set_ends(least: Array, greatest: Array, count: int, scales: Array, ends: Array) -> None:
    """Start from ranges that hold zero. The high ends lie in the second half of `ends`."""
    for at in range(0, count, LANES):
        low = convert(load(least, at, count - at), ends)
        high = convert(load(greatest, at, count - at), ends)
        is_settled = is_exact_constant(low, high, scales)
        store(ends, at, select(is_settled, 0, minimum(low, 0)), count - at)
        store(ends, len(ends) // 2 + at, select(is_settled, 0, maximum(high, 0)), count - at)


@inline
def _is_searched(ends: Array, block: int) -> bool:
    return bool(element(ends, block) < element(ends, len(ends) // 2 + block))


@subroutine
def _propose(ends: Array, count: int, turn: int, grid: Grid, scales: Array, trials: Array) -> None:
    """Fill `trials` for round number `turn`. A scale that is too large to store becomes NaN."""
    for block in range(count):
        low = load(_FACTORS, 2 * LANES * turn) * element(ends, block)
        high = load(_FACTORS, 2 * LANES * turn + LANES) * element(ends, len(ends) // 2 + block)
        scale = scale_for_range(low, high, grid, scales)
        zero_point = zero_point_for(low, scale, grid)
        scale = select(scale <= largest_of(scales), scale, np.nan)
        store(trials, 2 * LANES * block, convert(scale, trials))
        store(trials, 2 * LANES * block + LANES, zero_point)


@subroutine
def _add_errors(
    room: Room, start: int, stop: int, trials: Array, block: int, grid: Grid, sums: Array, at: int
) -> None:
    """Go on with the 16 sums at `at`, as the contract says."""
    scale = convert(load(trials, 2 * LANES * block), room.values)
    zero_point = convert(load(trials, 2 * LANES * block + LANES), room.values)
    errors = load(sums, at)
    for i in range(start, stop):
        value = splat(element(room.values, i), scale)
        restored = (level_for(value, scale, zero_point, grid) - zero_point) * scale
        difference = convert(value - held_within(restored, largest_of(scale)), errors)
        errors = fma(difference * element(room.weights, i), difference, errors)
    store(sums, at, errors)


@inline
def _add_estimate(room: Room, i: int, trial: Any, total: Vector) -> Vector:
    scale, inverse, lowest, highest = trial
    value = np.float32(element(room.values, i))
    level = clip(fma(inverse, value, _WHOLE), lowest, highest) - _WHOLE
    miss = fma(level, scale, -value)
    return fma(miss * element(room.rough_weights, i), miss, total)


@inline
def _estimates(room: Room, start: int, stop: int, trials: Array, block: int, grid: Grid) -> Vector:
    """Errors in float32 under the rough weights, with a multiplication in the division's place."""
    scale, origin = load(trials, 2 * LANES * block), load(trials, 2 * LANES * block + LANES)
    trial = scale, 1 / scale, (_WHOLE + grid.lowest) - origin, (_WHOLE + grid.highest) - origin
    total = splat(0, np.float64)
    while True:
        even = odd = splat(0, scale)
        end = min(start + _TERMS, stop)
        for i in range(start, end - 1, 2):
            even, odd = _add_estimate(room, i, trial, even), _add_estimate(room, i + 1, trial, odd)
        if (end - start) & 1:
            even = _add_estimate(room, end - 1, trial, even)
        total += convert(even + odd, total)
        if end == stop:
            return convert(total, scale)
        start = end


@inline
def _first(mask: Vector) -> int:
    return int(least_lane(select(mask, lane_numbers(np.int32), LANES)))


@inline
def _sure_winner(is_close: Vector, trials: Array, block: int) -> int:
    """The first candidate that is close to the best, if all such have the same grid."""
    at, winner = 2 * LANES * block, _first(is_close)
    if winner == LANES:
        return _IN_DOUBT
    differs = load(trials, at) != element(trials, at + winner)
    differs |= load(trials, at + LANES) != element(trials, at + LANES + winner)
    return _IN_DOUBT if any_lane(is_close & differs) else winner


@inline
def _least_error(errors: Vector) -> int:
    """The first of the least. A NaN counts as infinite."""
    errors = minimum(errors, np.inf)
    return _first(errors == least_lane(errors))


@inline
def _accept(
    ends: Array,
    trials: Array,
    block: int,
    turn: int,
    winner: int,
    scales: Array,
    zero_points: Array,
    at: int,
) -> None:
    """Move a block's ends to the winner's. After the last round, store its grid at `at`."""
    ends[block] *= element(_FACTORS, 2 * LANES * turn + winner)
    ends[len(ends) // 2 + block] *= element(_FACTORS, 2 * LANES * turn + LANES + winner)
    if turn == ROUNDS - 1:
        store_floats(scales, at, splat(element(trials, 2 * LANES * block + winner), trials), 1)
        zero_points[at] = np.int64(element(trials, 2 * LANES * block + LANES + winner))


@inline
def _slack(room: Room, start: int, stop: int, span: float, unit: float) -> float:
    """Fill the rough weights. Returns twice what the root of an estimate may be off by.

    A miss, estimated or exact, lies within 5 * 2^-24 * |value| of the true one.
    """
    squares = splat(0, np.float32)
    for i in range(start, stop, LANES):
        weight = convert(load(room.weights, i, stop - i) * unit, squares)
        value = convert(load(room.values, i, stop - i), squares)
        store(room.rough_weights, i, weight)
        squares = maximum(weight * value * value, squares)
    largest = greatest_lane(squares)
    underflow = 2.0**-60 * (span + 1)
    return float(20 * 2.0**-24 * np.sqrt(largest * (stop - start)) + underflow)


@kernel
def search_blocks(
    x: Array,
    importance: Array,
    unit: float,
    scales: Array,
    zero_points: Array,
    layout: Array,
    grid: Grid,
    room: Room,
    batch: int,
    start: int,
    stop: int,
) -> bool:
    """Store each block's best scale and zero point. True if a scale did not fit.

    `room` holds a `batch` of up to 16 blocks, which take each step together. `unit` brings the
    importance to at most 1. If it is 0, nothing is estimated.
    """
    lows, highs = scratch(256, room.values), scratch(256, room.values)
    least, greatest = scratch(16, room.values), scratch(16, room.values)
    bounds, ends, sums = scratch(17, np.int64), scratch(32, np.float64), scratch(16, np.float64)
    trials, estimates = scratch(512, np.float32), scratch(256, np.float32)
    slacks, limits = scratch(16, np.float32), scratch(16, np.float32)
    bounds[0] = 0
    for first in range(start, stop, batch):
        count = min(batch, stop - first)
        for block in range(count):
            bounds[block + 1] = _gather(
                x, importance, layout, first + block, 0, room, bounds[block], len(room.values)
            )
        for block in range(count):
            low, high = run_extremes(room.values, bounds[block], bounds[block + 1])
            store(lows, block * LANES, low)
            store(highs, block * LANES, high)
        store(least, 0, least_of_rows(lows))
        store(greatest, 0, greatest_of_rows(highs))
        if derive(least, greatest, scales, zero_points, grid, first, first + count):
            return True
        _set_ends(least, greatest, count, scales, ends)
        for block in range(count):
            span, slacks[block] = ends[LANES + block] - ends[block], np.inf
            if unit and 2.0**-40 < span < 2.0**40:
                slacks[block] = _slack(room, bounds[block], bounds[block + 1], span, unit)
        for turn in range(0, ROUNDS, ROUNDS - 1 if grid.symmetric else 1):
            _propose(ends, count, turn, grid, scales, trials)
            for block in range(count):
                errors = splat(np.inf, estimates)
                if slacks[block] < np.inf:
                    errors = _estimates(room, bounds[block], bounds[block + 1], trials, block, grid)
                store(estimates, block * LANES, minimum(errors, np.inf))
            # The factor allows for the roundings of the sums.
            limit = sqrt(least_of_rows(estimates)) * (1 + 2.0**-19) + load(slacks, 0)
            store(limits, 0, limit * limit)
            for block in range(count):
                if not _is_searched(ends, block):
                    continue
                is_close = load(estimates, block * LANES) <= element(limits, block)
                winner = _sure_winner(is_close, trials, block)
                if winner == _IN_DOUBT:
                    store(sums, 0, splat(0, sums))
                    _add_errors(
                        room, bounds[block], bounds[block + 1], trials, block, grid, sums, 0
                    )
                    winner = _least_error(load(sums, 0))
                _accept(ends, trials, block, turn, winner, scales, zero_points, first + block)
    return False


# Large blocks take each step in a call of its own, so that threads can share their errors' sums.


@kernel
def propose_all(
    least: Array, greatest: Array, ends: Array, turn: int, grid: Grid, scales: Array, trials: Array
) -> None:
    if turn == 0:
        _set_ends(least, greatest, len(least), scales, ends)
    _propose(ends, len(least), turn, grid, scales, trials)


@kernel
def sum_pieces(
    x: Array,
    importance: Array,
    layout: Array,
    grid: Grid,
    trials: Array,
    room: Room,
    sums: Array,
    start: int,
    stop: int,
) -> None:
    """Add errors to `sums`. The items are every block's first piece, then every second, and on."""
    for item in range(start, stop):
        piece, block = divmod(item, len(sums) // LANES)
        count = _gather(x, importance, layout, block, piece * PIECE, room, 0, PIECE)
        _add_errors(room, 0, count, trials, block, grid, sums, block * LANES)


@kernel
def accept_all(
    sums: Array,
    slack: float,
    ends: Array,
    trials: Array,
    turn: int,
    scales: Array,
    zero_points: Array,
) -> bool:
    """False, with nothing changed, if sums that are off by the share `slack` leave a doubt."""
    for block in range(len(scales) if slack else 0):
        errors = minimum(load(sums, block * LANES), np.inf)
        limit = least_lane(errors) * (1 + slack) + 2.0**-1000
        is_close = errors <= (limit if limit < 2.0**1000 else np.inf)
        if _is_searched(ends, block) and _sure_winner(is_close, trials, block) == _IN_DOUBT:
            return False
    for block in range(len(scales)):
        if _is_searched(ends, block):
            winner = _least_error(load(sums, block * LANES))
            _accept(ends, trials, block, turn, winner, scales, zero_points, block)
    return True
