"""From a block's extremes to its scale and zero point, for 16 blocks at a time."""

import numpy as np

from nqk._kernels.division import quotient
from nqk._kernels.floats import encoding_of, largest_of
from nqk._kernels.grids import Grid
from nqk._runtime.arithmetic import (
    absolute,
    bitcast,
    bits_of,
    ceil,
    convert,
    maximum,
    minimum,
    round_half_even,
    select,
    splat,
)
from nqk._runtime.jit import inline
from nqk._runtime.lanes import any_lane
from nqk._runtime.memory import Array
from nqk._runtime.vector import Vector


@inline
def _power_of_two(exponent: int) -> Vector:
    return bitcast(splat(exponent + 1023, np.uint64) << 52, np.float64)


@inline
def _round_up(step: Vector, scales: Array) -> Vector:
    """The least positive value of `scales`' type that is at least `step`. It may overflow."""
    encoding = encoding_of(scales)
    dropped = (1 << (52 - encoding.mantissa_bits)) - 1
    normal = bitcast((bits_of(step) + dropped) & ~dropped, np.float64)
    is_subnormal = step < _power_of_two(1 - encoding.bias)
    if not any_lane(is_subnormal):
        return normal
    least = 1 - encoding.bias - encoding.mantissa_bits
    subnormal = maximum(ceil(step * _power_of_two(-least)), 1) * _power_of_two(least)
    return select(is_subnormal, subnormal, normal)


@inline
def scale_for_range(low: Vector, high: Vector, grid: Grid, scales: Array) -> Vector:
    """For float64 `low <= 0 <= high`. Whether `scales` can hold it is left to the caller."""
    span = 2 * maximum(high, -low) if grid.symmetric else high - low
    steps = grid.highest - grid.lowest
    return _round_up(quotient(span, steps, 1 / steps), scales)


@inline
def zero_point_for(low: Vector, scale: Vector, grid: Grid) -> Vector:
    """In float32. So is the division, which is three times as quick, unless it ends near a tie."""
    if grid.symmetric:
        return splat((grid.lowest + grid.highest) / 2, np.float32)
    divisor = convert(scale, np.float32)
    steps = -convert(low, divisor) / divisor
    whole = round_half_even(steps)
    if any_lane(~((absolute(steps - whole) + steps * 2**-22 < 0.5) & (divisor > 2**-100))):
        whole = convert(round_half_even(-low / scale), whole)
    return minimum(whole, grid.highest - grid.lowest) + grid.lowest


@inline
def is_exact_constant(least: Vector, greatest: Vector, scales: Array) -> Vector:
    magnitude = absolute(greatest)
    is_held = (_round_up(magnitude, scales) == magnitude) & (magnitude <= largest_of(scales))
    return (least == greatest) & (is_held | (magnitude == 0))


@inline
def parameters(
    least: Vector, greatest: Vector, grid: Grid, scales: Array
) -> tuple[Vector, Vector, Vector]:
    """Float32 scales and zero points, and the lanes in which `scales` cannot hold the scale."""
    has_constant = any_lane(~(least < greatest))
    least, greatest = convert(least, np.float64), convert(greatest, np.float64)
    low, high = minimum(least, 0), maximum(greatest, 0)
    scale = scale_for_range(low, high, grid, scales)
    if has_constant:
        scale = select(is_exact_constant(least, greatest, scales), absolute(greatest), scale)
        scale = select(low == high, 1, scale)
    zero_point = zero_point_for(low, scale, grid)
    if has_constant and not grid.symmetric:
        zero_point = select(low == high, 0, zero_point)
    return convert(scale, np.float32), zero_point, ~(scale <= largest_of(scales))
