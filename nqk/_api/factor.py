"""From a Hessian to its damped Cholesky factor."""

import math
import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from nqk._api.arrays import FLOAT64, Array, aligned_floats, as_floats, clean, source, target
from nqk._api.values import refuse_non_finite
from nqk._errors import QuantizationError, QuantizationWarning
from nqk._kernels.cholesky import arrange, factor_step, read_pivots, substitute
from nqk._kernels.gptq import load_panel, store_panel
from nqk._kernels.hessian import is_unsound
from nqk._kernels.panels import TILE, WIDTH
from nqk._runtime.float_mode import in_standard_float_mode
from nqk._runtime.parallel import parallel_for
from nqk._runtime.vector import LANES

_RAISED_DAMPS = (0.01, 0.1, 1.0)
_CALLER_OF_GPTQ = 4


class Factored(NamedTuple):
    panels: Array
    """See `nqk._kernels.cholesky`."""
    order: Array
    """The column at each position."""
    is_live: Array
    """For each position."""
    unit: float
    """What the Hessian was multiplied by."""
    damp: float
    shift: float

    def warn(self, wanted_damp: float) -> None:
        """Tell the caller of a public function where the factor is not what was asked for."""
        if not self.is_live.any():
            message = (
                "the Hessian is all zero, so the weights are only rounded to nearest; add"
                " activations to it first"
            )
        elif self.damp != wanted_damp:
            message = (
                f"the Hessian is singular with damp={wanted_damp:g}, so damping was raised to"
                f" {self.damp:g}; add more activations, or pass that damp"
            )
        else:
            return
        warnings.warn(message, QuantizationWarning, stacklevel=_CALLER_OF_GPTQ)

    def pivots(self) -> Array:
        """The factor's diagonal, by position."""
        read_pivots(self.panels, pivots := np.empty(len(self.order), np.float32))
        return pivots

    @in_standard_float_mode
    def divide(self, rows: Array, *, is_transposed: bool) -> Array:
        """`rows R^-1`, or `rows R'^-1`, for float32 rows whose columns are in their own order.

        The second and then the first divide by the damped Hessian times `unit`.
        """
        positions, out = np.argsort(self.order).astype(np.int64), np.empty(rows.shape, np.float32)
        given, size = source(clean(rows)), -(-len(positions) // WIDTH) * TILE

        def divide_rows(start: int, stop: int) -> None:
            panel = aligned_floats(size)
            for first in range(start, stop, WIDTH):
                last = min(first + WIDTH, stop)
                load_panel(given, positions, panel, first, last)
                substitute(self.panels, is_transposed, panel)
                store_panel(panel, positions, target(out), first, last)

        parallel_for(divide_rows, len(rows), cost=len(positions) ** 2 // 32 + 1, multiple=WIDTH)
        return out

    def importance(self) -> Array:
        """What an error in each column costs once the later columns have made up for it."""
        costs = np.square(self.pivots().astype(FLOAT64))
        costs[~self.is_live] = costs.min()
        importance = np.empty_like(costs)
        importance[self.order] = (costs / costs.max()).astype(np.float32)
        return importance


class Factoring(NamedTuple):
    """A Hessian as `gptq` needs it."""

    shape: tuple[int, ...]
    factor: Callable[[float, int], Factored]
    """From the last two arguments of `factor_hessian`."""

    @classmethod
    def of(cls, hessian: object) -> "Factoring":
        """For an array that stays as it is. Layers that are given the result factor it once."""
        matrix = as_floats(hessian, "hessian")
        return cls(matrix.shape, lru_cache(maxsize=2)(partial(factor_hessian, matrix)))


def _checked_diagonal(hessian: Array) -> Array:
    size = len(hessian)
    with np.errstate(invalid="ignore"):
        diagonal = hessian.diagonal().astype(FLOAT64)
    arguments = source(hessian), np.abs(diagonal)
    if any(parallel_for(is_unsound, -(-size // LANES), *arguments, cost=size * LANES)):
        refuse_non_finite(hessian, "the Hessian")
        raise ValueError("the Hessian is not symmetric; pass X'X itself, not a factor of it")
    return diagonal


def _factor_in_place(panels: Array, diagonal: Array) -> bool:
    count = len(diagonal) // WIDTH
    for step in range(count, 0, -1):
        tiles, cost = step if step < count else 1, (count - step) * TILE * WIDTH // 16
        if not all(parallel_for(factor_step, tiles, panels, diagonal, step, cost=max(cost, 1))):
            return False
    return True


def _activation_order(diagonal: Array, run: int) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        totals = diagonal.reshape(-1, run).cumsum(axis=1)[:, -1]  # cumsum adds in order
    return (np.argsort(-totals, kind="stable")[:, None] * run + np.arange(run)).ravel()


def factor_hessian(hessian: Array, damp: float, run: int) -> Factored:
    """Factor a clean, square Hessian, and raise the damping until that succeeds.

    Runs of `run` columns are taken by their falling diagonal. 0 leaves all in their own order.
    """
    size, diagonal = len(hessian), _checked_diagonal(hessian)
    is_live = diagonal != 0
    for column in np.flatnonzero(~is_live):
        is_live[column] = (hessian[column] != 0).any() or (hessian[:, column] != 0).any()
    order = _activation_order(diagonal, run) if run else np.arange(size)
    unit = 2.0 ** -min(max(math.frexp(np.abs(diagonal).max())[1], -1000), 1000)

    count = -(-size // WIDTH)
    panels = aligned_floats(count * (count + 1) // 2 * TILE)
    padded_order, damped = np.zeros(count * WIDTH, np.int32), np.ones(count * WIDTH, np.float32)
    padded_order[:size] = order
    for tried in (damp, *(raised for raised in _RAISED_DAMPS if raised > damp)):
        with np.errstate(all="ignore"):
            scaled = diagonal * unit
            shift = np.float32(tried * (np.cumsum(scaled)[-1] / size))  # cumsum adds in order
            damped[:size] = np.where(is_live, scaled.astype(np.float32) + shift, 1)[order]
        arguments = source(hessian), padded_order, unit, damped, panels
        parallel_for(arrange, len(damped), *arguments, cost=2 * size)
        if _factor_in_place(panels, damped):
            break
    else:
        raise QuantizationError(
            f"the Hessian is not positive definite, even with damp={tried:g}; pass X'X, or an"
            " nqk.Hessian"
        )
    return Factored(panels, order, is_live[order], unit, tried, float(shift))
