"""Running GPTQ's error feedback over a whole weight."""

import math
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nqk._api.arrays import Array, aligned_floats, source, target
from nqk._api.blocks import Shape
from nqk._api.factor import Factored
from nqk._errors import QuantizationError
from nqk._kernels.gptq import Problem, load_panel, solve_panel, store_panel
from nqk._kernels.panels import WIDTH
from nqk._kernels.snap import SolverGrid
from nqk._runtime.parallel import parallel_for

WordSolver = Callable[..., bool]
"""A codebook has no grid for a single column, and brings its own kernel."""


class Groups(NamedTuple):
    """Each block's scale, and its zero point or offset."""

    scale: Array
    origin: Array
    block: Shape
    are_given: bool = True
    """If not, the solver fits them as it goes."""


def solve(
    weight: Array, factored: Factored, groups: Groups, grid: SolverGrid | WordSolver, codes: Array
) -> float:
    """Fill the codes, and the groups unless they are given. Returns the loss."""
    (rows, columns), (height, width) = weight.shape, groups.block
    positions = np.argsort(factored.order).astype(np.int64)
    numbers = (factored.order if groups.are_given else np.arange(columns)) // width
    problem = Problem(factored.panels, positions, numbers, factored.is_live, factored.shift)
    scale_type = None if groups.are_given else target(np.empty(0, groups.scale.dtype))
    losses = np.zeros(rows + WIDTH)
    stored = groups.scale, groups.origin
    own = threading.local()  # fresh scratch for every range would cost its page faults again

    def solve_rows(start: int, stop: int) -> None:
        if not hasattr(own, "work"):
            own.work = aligned_floats(3 - groups.are_given, -(-columns // WIDTH) * WIDTH * WIDTH)
        work, lines = own.work, aligned_floats(2, groups.scale.shape[1], WIDTH)
        scales, origins = lines.reshape(2, -1)
        for first in range(start, stop, WIDTH):
            last = min(first + WIDTH, stop)
            if groups.are_given:
                bands = np.minimum(np.arange(first, first + WIDTH), last - 1) // height
                lines[0], lines[1] = (array[bands].T for array in stored)
            load_panel(source(weight), positions, work[0], first, last)
            if (
                grid(problem, work, scales, origins, losses[first:])
                if callable(grid)
                else solve_panel(problem, work, grid, scale_type, scales, origins, losses[first:])
            ):
                raise QuantizationError(
                    f"in rows {first} to {last - 1}, the weights with their error feedback are too"
                    f" large for float32 values with {groups.scale.dtype} scales; raise damp, or"
                    " scale the weights down"
                )
            store_panel(work[0], positions, target(codes), first, last)
            if not groups.are_given:
                for array, panel in zip(stored, lines, strict=True):
                    array[first:last] = panel.T[: last - first]

    parallel_for(solve_rows, rows, cost=columns * (columns // 32 + 8), multiple=WIDTH)
    return max(math.fsum(losses[:rows]) / factored.unit, 0.0)
