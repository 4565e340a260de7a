"""How GPTQ puts a column on its grid. The solver is the same for all of them."""

from typing import Any, NamedTuple

import numpy as np

from nqk._kernels.blocks.nonlinear import nonlinear_code, nonlinear_levels
from nqk._kernels.floats import held_within, largest_of
from nqk._kernels.grids import Grid, IntegerGrid, NormalGrid, level_for
from nqk._kernels.normal_floats import nf4_code, nf4_level
from nqk._runtime.arithmetic import clip, convert, round_half_even, select
from nqk._runtime.jit import by_type
from nqk._runtime.vector import Vector


class EvenBlockGrid(NamedTuple):
    """A value is `scale * (code - zero) - offset`."""

    lowest: int
    highest: int
    zero: int


class UnevenBlockGrid(NamedTuple):
    """A value is `scale` times one of IQ4_NL's levels."""

    unused: int = 0  # Numba cannot type an empty record


SolverGrid = Grid | EvenBlockGrid | UnevenBlockGrid


def _snap_affine(
    values: Vector, scale: Vector, zero_point: Vector, grid: IntegerGrid
) -> tuple[Vector, Vector]:
    code = level_for(values, scale, zero_point, grid)
    return code, held_within((code - zero_point) * scale, largest_of(values))


def _snap_normal(
    values: Vector, scale: Vector, origin: Vector, grid: NormalGrid
) -> tuple[Vector, Vector]:
    code = nf4_code(values, scale)
    return convert(code, values), nf4_level(code) * scale


def _snap_even(
    values: Vector, scale: Vector, offset: Vector, grid: EvenBlockGrid
) -> tuple[Vector, Vector]:
    steps = select(scale == 0, 0, round_half_even((values + offset) / scale))
    code = clip(steps + grid.zero, grid.lowest, grid.highest)
    return code, scale * (code - grid.zero) - offset


def _snap_uneven(
    values: Vector, scale: Vector, offset: Vector, grid: UnevenBlockGrid
) -> tuple[Vector, Vector]:
    code = nonlinear_code(select(scale == 0, 0, values / scale))
    return code, scale * nonlinear_levels(convert(code, np.int32), grid)


@by_type
def snap(values: Any, scale: Any, origin: Any, grid: Any) -> Any:
    """The nearest `(code, value)`. `origin` is a zero point or an offset, as the grid has it."""
    bodies = {IntegerGrid: _snap_affine, EvenBlockGrid: _snap_even, UnevenBlockGrid: _snap_uneven}
    return _snap_normal if grid.instance_class is NormalGrid else bodies[grid.instance_class]
