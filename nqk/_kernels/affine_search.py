"""The search for the scale with the least weighted error. Each lane tries one candidate range."""

import numpy as np

from nqk._kernels.affine_derive import run_extremes
from nqk._kernels.affine_scale import (
    is_exact_constant,
    parameters,
    scale_for_range,
    zero_point_for,
)
from nqk._kernels.floats import largest_of, splat_float, store_floats, working_type
from nqk._kernels.grids import Grid, level_for
from nqk._kernels.layout import block_run
from nqk._runtime.arithmetic import convert, fma, maximum, minimum, select, splat
from nqk._runtime.jit import inline, kernel
from nqk._runtime.lanes import any_lane, greatest_lane, lane, lane_numbers, least_lane
from nqk._runtime.memory import Array, element
from nqk._runtime.vector import LANES, Vector

_COARSE, _LOW_END, _HIGH_END, _FINE = range(4)


@inline
def _block_extremes(x: Array, layout: Array, block: int) -> tuple[Vector, Vector]:
    least = splat(np.inf, working_type(x))
    greatest, run = -least, 0
    start, stop = block_run(layout, block, run)
    while start >= 0:
        low, high = run_extremes(x, start, stop)
        least, greatest, run = minimum(low, least), maximum(high, greatest), run + 1
        start, stop = block_run(layout, block, run)
    return splat(least_lane(least), np.float64), splat(greatest_lane(greatest), np.float64)


@inline
def _factors(round_number: int) -> Vector:
    if round_number == _COARSE:
        return 1 - lane_numbers(np.float64) / 20
    numbers = lane_numbers(np.int32)
    offsets = convert((numbers >> 1) ^ -(numbers & 1), np.float64)  # 0, -1, 1, -2 ...
    return 1 + offsets / (128 if round_number == _FINE else 32)


@inline
def _weighted_errors(
    x: Array,
    importance: Array,
    layout: Array,
    block: int,
    scale: Vector,
    zero_point: Vector,
    grid: Grid,
) -> Vector:
    like, errors, run = working_type(x), splat(0, np.float64), 0
    scale, zero_point = convert(scale, like), convert(zero_point, like)
    start, stop = block_run(layout, block, run)
    while start >= 0:
        column = start % len(importance)
        for at in range(start, stop):
            value = splat_float(x, at)
            restored = (level_for(value, scale, zero_point, grid) - zero_point) * scale
            difference = convert(value - restored, np.float64)
            errors = fma(difference * element(importance, column), difference, errors)
            column = column + 1 if column + 1 < len(importance) else 0
        run += 1
        start, stop = block_run(layout, block, run)
    return errors


@inline
def _first_least(errors: Vector) -> int:
    numbers = select(errors == least_lane(errors), lane_numbers(np.int32), LANES)
    return int(least_lane(numbers))


@kernel
def search_blocks(
    x: Array,
    importance: Array,
    scales: Array,
    zero_points: Array,
    layout: Array,
    grid: Grid,
    start: int,
    stop: int,
) -> bool:
    """Store each block's best scale and zero point. True if a scale did not fit."""
    for block in range(start, stop):
        least, greatest = _block_extremes(x, layout, block)
        scale, zero_point, too_large = parameters(least, greatest, grid, scales)
        if any_lane(too_large):
            store_floats(scales, block, splat(np.inf, np.float32), 1)
            return True
        low, high, best = minimum(least, 0), maximum(greatest, 0), 0
        rounds = 0 if any_lane(is_exact_constant(least, greatest, scales)) else 4
        for round_number in range(rounds):
            if grid.symmetric and round_number in (_LOW_END, _HIGH_END):
                continue
            if round_number != _HIGH_END:
                low *= _factors(round_number)
            if round_number != _LOW_END:
                high *= _factors(round_number)
            scale = scale_for_range(low, high, grid, scales)
            zero_point = zero_point_for(low, scale, grid)
            errors = _weighted_errors(x, importance, layout, block, scale, zero_point, grid)
            best = _first_least(
                select(scale <= largest_of(scales), minimum(errors, np.inf), np.inf)
            )
            low, high = splat(lane(low, best), low), splat(lane(high, best), high)
        store_floats(scales, block, splat(lane(scale, best), np.float32), 1)
        zero_points[block] = np.int64(lane(zero_point, best))
    return False
