"""coremltools' convention: every step is rounded to the weight's own type.

It is a grid with its own `derive` and `code_for`, which the affine kernels call in place of theirs.
"""

from typing import Any, NamedTuple

import numpy as np

from nqk._kernels.floats import store_floats, to_stored, to_working
from nqk._runtime.arithmetic import (
    absolute,
    clip,
    convert,
    floor,
    maximum,
    minimum,
    round_half_even,
    select,
    splat,
)
from nqk._runtime.jit import by_type, inline, subroutine
from nqk._runtime.lanes import any_lane
from nqk._runtime.memory import Array, load, store
from nqk._runtime.vector import LANES, Vector


class CoreMLGrid(NamedTuple):
    lowest: int
    highest: int
    symmetric: bool
    least_scale: float
    """The least positive value of the weight's type."""
    epsilon: float
    weight_type: Array
    code_type: Array
    """An integer type, or the weight's."""

    @staticmethod
    def code_for(values: Any, scale: Any, zero_point: Any, grid: Any) -> Any:
        level = _level(values, scale, zero_point, grid)
        return _as_code(level, grid.weight_type, grid.code_type)


@by_type
def _as_code(level: Any, weight_type: Any, code_type: Any) -> Any:
    if code_type.dtype == weight_type.dtype:
        return lambda level, weight_type, code_type: to_stored(level, weight_type)
    return lambda level, weight_type, code_type: convert(level, np.int32)


@inline
def _rounded(values: Vector, grid: CoreMLGrid) -> Vector:
    return to_working(to_stored(values, grid.weight_type))


@inline
def _level(values: Vector, scale: Vector, zero_point: Vector, grid: CoreMLGrid) -> Vector:
    steps = round_half_even(_rounded(values / scale, grid))
    return clip(steps + zero_point, grid.lowest, grid.highest)


@inline
def _steps_in(part: Vector, low: Vector, high: Vector, grid: CoreMLGrid) -> Vector:
    """How many steps of the range `part` spans, in float64. Halving avoids an overflow."""
    half_span = convert(high, np.float64) * 0.5 - convert(low, np.float64) * 0.5
    return convert(part, np.float64) * 0.5 / half_span * (grid.highest - grid.lowest)


@inline
def _zero_point(low: Vector, high: Vector, span: Vector, grid: CoreMLGrid) -> Vector:
    if grid.symmetric:  # adding -0 keeps the sign of a code of 0
        return splat(-0.0 if grid.lowest else grid.highest / 2, low)
    moment = _rounded(_rounded(high * grid.lowest, grid) - _rounded(low * grid.highest, grid), grid)
    zero_point = round_half_even(_rounded(moment / span, grid))
    overflowed = ~((absolute(moment) < np.inf) & (span < np.inf))
    if any_lane(overflowed):
        wide = round_half_even(_steps_in(-low, low, high, grid) + grid.lowest)
        zero_point = select(overflowed, convert(wide, low), zero_point)
    return clip(zero_point, grid.lowest, grid.highest)


@inline
def _parameters(low: Vector, high: Vector, grid: CoreMLGrid) -> tuple[Vector, Vector]:
    reach, steps = maximum(high, -low), grid.highest - grid.lowest
    if grid.symmetric:
        low, high = -reach, reach
    span = _rounded(high - low, grid)
    scale, zero_point = _rounded(span / steps, grid), _zero_point(low, high, span, grid)
    underflowed = scale * (16 * steps) < span * 15
    scale = select(underflowed, scale + grid.least_scale, scale)
    scale = select(reach == 0, 1, scale)
    if not (grid.symmetric and grid.lowest):
        zero_point = select(reach == 0, 0, zero_point)

    above = _level(high, scale, zero_point, grid) - zero_point
    below = zero_point - _level(low, scale, zero_point, grid)
    overflowed = ~(_rounded(maximum(above, below) * scale, grid) < np.inf)
    if any_lane(overflowed):  # put a code just inside the farthest weight
        whole_steps = maximum(floor(_steps_in(reach, low, high, grid)), 1)
        inside = convert(reach, np.float64) / whole_steps * (1 - grid.epsilon)
        scale = select(overflowed, _rounded(inside, grid), scale)
    return scale, zero_point


@subroutine
def _derive(
    least: Array,
    greatest: Array,
    scales: Array,
    zero_points: Array,
    grid: CoreMLGrid,
    start: int,
    stop: int,
) -> bool:
    """True if a block holds an infinity. Zero points are working floats, or a single fixed one."""
    is_infinite = False
    for block in range(start, stop, LANES):
        count = stop - block
        low = minimum(load(least, block - start, count), 0)
        high = maximum(load(greatest, block - start, count), 0)
        is_infinite |= any_lane(maximum(high, -low) == np.inf)
        scale, zero_point = _parameters(low, high, grid)
        store_floats(scales, block, scale, count)
        if len(zero_points) == len(scales):
            store(zero_points, block, zero_point, count)
    return is_infinite


CoreMLGrid.derive = _derive  # type: ignore[attr-defined]
