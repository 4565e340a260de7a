"""The codes under a scale, integers, minifloats or NF4, and how values get onto them.

A *level* is the number that a code stands for, as a float.
"""

from typing import Any, NamedTuple

import numpy as np

from nqk._kernels.floats import Encoding
from nqk._kernels.minifloats import from_minifloat, to_minifloat
from nqk._kernels.normal_floats import nf4_code, nf4_level
from nqk._runtime.arithmetic import absolute, clip, convert, round_half_even, select
from nqk._runtime.jit import by_type, inline
from nqk._runtime.vector import Vector


class IntegerGrid(NamedTuple):
    lowest: int
    highest: int
    symmetric: bool


class MinifloatGrid(NamedTuple):
    lowest: float
    highest: float
    symmetric: bool
    encoding: Encoding
    saturate: bool
    added_zero: float
    """-0.0 changes no quotient. +0.0 turns -0 into +0."""


class NormalGrid(NamedTuple):
    """NF4's levels."""

    lowest: float = -1.0
    highest: float = 1.0
    symmetric: bool = True


Grid = IntegerGrid | MinifloatGrid | NormalGrid


def _is_integer(grid: Any) -> bool:
    return grid.instance_class is IntegerGrid


@by_type
def level_for(values: Any, scale: Any, zero_point: Any, grid: Any) -> Any:
    if _is_integer(grid):
        return lambda values, scale, zero_point, grid: clip(
            round_half_even(values / scale) + zero_point, grid.lowest, grid.highest
        )
    if grid.instance_class is NormalGrid:
        return lambda values, scale, zero_point, grid: convert(
            nf4_level(nf4_code(values, scale)), values
        )
    return lambda values, scale, zero_point, grid: convert(
        from_minifloat(to_minifloat(values / scale, grid.encoding, True), grid.encoding), values
    )


@by_type
def code_for(values: Any, scale: Any, zero_point: Any, grid: Any) -> Any:
    if hasattr(grid.instance_class, "code_for"):  # another library's convention: see hosts/
        return grid.instance_class.code_for
    if _is_integer(grid):
        return lambda values, scale, zero_point, grid: convert(
            level_for(values, scale, zero_point, grid), np.int32
        )
    if grid.instance_class is NormalGrid:
        return lambda values, scale, zero_point, grid: nf4_code(values, scale)
    return lambda values, scale, zero_point, grid: to_minifloat(
        select(values != values, values, values / scale + grid.added_zero),
        grid.encoding,
        grid.saturate,
    )


@by_type
def level_of(codes: Any, grid: Any, like: Any) -> Any:
    if _is_integer(grid):
        return lambda codes, grid, like: convert(codes, like)
    if grid.instance_class is NormalGrid:
        return lambda codes, grid, like: convert(nf4_level(convert(codes, np.int32)), like)
    return lambda codes, grid, like: convert(from_minifloat(codes, grid.encoding), like)


@inline
def restored(codes: Vector, scale: Vector, zero_point: Vector, grid: Grid) -> tuple[Vector, Vector]:
    """The codes' steps from zero, and their values."""
    steps = level_of(codes, grid, scale) - zero_point
    return steps, steps * scale


@by_type
def least_steps(steps: Any, grid: Any) -> Any:
    """Safely under the least magnitude, in steps from zero, that would get this code."""
    if _is_integer(grid):
        return lambda steps, grid: absolute(steps) - 9 / 16
    return lambda steps, grid: absolute(steps) * (3 / 4)
