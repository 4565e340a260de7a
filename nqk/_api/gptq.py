"""`nqk.gptq`."""

import math
import numbers
import threading
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nqk._api.affine import quantize_affine
from nqk._api.arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    aligned_floats,
    as_floats,
    largest_finite_magnitude,
    refuse_first,
    source,
    target,
)
from nqk._api.blocks import Block, Shape, block_shape, grid_shape
from nqk._api.cast import cast
from nqk._api.encodings import grid_of
from nqk._api.factor import Factored, factor_hessian
from nqk._api.hessian import Hessian
from nqk._api.parameters import scale_type
from nqk._api.results import AffineTensor, GptqResult
from nqk._errors import QuantizationError
from nqk._formats import IntegerFormat, find_format
from nqk._kernels.gptq import Problem, load_panel, solve_panel, store_panel
from nqk._kernels.grids import Grid
from nqk._kernels.panels import WIDTH
from nqk._runtime.float_mode import in_standard_float_mode
from nqk._runtime.parallel import parallel_for

_LARGEST_DAMP = 10_000  # by then GPTQ is plain rounding, and the loss drowns in the damping


def _checked_weight(weight: ArrayLike) -> Array:
    values = as_floats(weight, "weight")
    if values.ndim != 2:
        raise ValueError(f"weight has shape {values.shape}; it must be (rows, columns)")
    limit = float(np.finfo(FLOAT32).max)
    if largest_finite_magnitude(values, "weight") > limit:
        refuse_first(values, lambda piece: abs(piece) > limit, "weight", "past float32's range")
    return values


def _checked_hessian(hessian: Hessian | ArrayLike, shape: Shape) -> Array:
    matrix = hessian.matrix if isinstance(hessian, Hessian) else as_floats(hessian, "hessian")
    if matrix.shape != (needed := (shape[1], shape[1])):
        raise ValueError(
            f"the Hessian has shape {matrix.shape}; a weight of shape {shape} needs {needed}"
        )
    return matrix


def _solve(
    weight: Array, factored: Factored, result: AffineTensor, grid: Grid, fit_groups: bool
) -> float:
    """Fill the codes, and with `fit_groups` the scales and zero points. Returns the loss."""
    rows, columns = weight.shape
    positions = np.argsort(factored.order).astype(np.int64)
    groups = (np.arange(columns) if fit_groups else factored.order) // result.block[1]
    problem = Problem(factored.panels, positions, groups, factored.is_live, factored.shift)
    scale_kind = target(np.empty(0, result.scale.dtype))
    losses = np.zeros(rows + WIDTH)
    stored = result.scale, result.zero_point
    own = threading.local()  # fresh scratch for every range would cost its page faults again

    def solve_rows(start: int, stop: int) -> None:
        if not hasattr(own, "work"):
            own.work = aligned_floats(2 + fit_groups, -(-columns // WIDTH) * WIDTH * WIDTH)
        work, lines = own.work, aligned_floats(2, result.scale.shape[1], WIDTH)
        for first in range(start, stop, WIDTH):
            last = min(first + WIDTH, stop)
            if not fit_groups:
                bands = np.minimum(np.arange(first, first + WIDTH), last - 1) // result.block[0]
                lines[0], lines[1] = (array[bands].T for array in stored)
            load_panel(source(weight), positions, work[0], first, last)
            scales, zeros = lines.reshape(2, -1)
            loss = losses[first:]
            if solve_panel(problem, work, grid, scale_kind, scales, zeros, fit_groups, loss):
                raise QuantizationError(
                    f"in rows {first} to {last - 1}, the weights with their error feedback are "
                    f"too large for float32 values with {result.scale.dtype} scales"
                )
            store_panel(work[0], positions, target(result.codes), first, last)
            if fit_groups:
                for array, panel in zip(stored, lines, strict=True):
                    array[first:last] = panel.T[: last - first]

    parallel_for(solve_rows, rows, cost=columns * (columns // 32 + 8), multiple=WIDTH)
    return max(math.fsum(losses[:rows]) / factored.unit, 0.0)


def _unsolved(
    shape: Shape, row: IntegerFormat, block: Shape, dtype: np.dtype[Any], group_index: Array | None
) -> AffineTensor:
    blocks = grid_shape(shape, block)
    arrays = np.empty(shape, row.dtype), np.empty(blocks, dtype), np.empty(blocks, row.dtype)
    index = None if group_index is None else group_index.astype(np.int32)
    return AffineTensor._unchecked(*arrays, row.name, block, index)


@in_standard_float_mode
def gptq(
    weight: ArrayLike,
    hessian: Hessian | ArrayLike,
    format: str,
    *,
    block: Block = None,
    symmetric: bool = False,
    scale_dtype: DTypeLike | None = None,
    damp: float = 0.01,
    act_order: bool = False,
    static_groups: bool = False,
) -> GptqResult:
    """Quantize a `(rows, columns)` weight for the least error in its layer's output.

    `hessian` is a `Hessian` or the square array `X'X`. `damp` times its mean diagonal is added to
    the diagonal, and raised with a warning if that is too little. `act_order` takes the columns by
    falling diagonal. `static_groups` fixes the scales beforehand, so that no `group_index` is
    needed. The other options are those of `quantize`.
    """
    row, dtype = find_format(format, IntegerFormat), scale_type(scale_dtype)
    if not (isinstance(damp, numbers.Real) and 0 <= float(damp) <= _LARGEST_DAMP):
        raise ValueError(f"damp must be a number from 0 to {_LARGEST_DAMP}, not {damp!r}")
    values = _checked_weight(weight)
    sizes = block_shape(block, values.shape)
    fit_groups = not static_groups and sizes[1] < values.shape[1]
    if fit_groups and sizes[0] > 1:
        raise ValueError(f"blocks of {sizes} span several rows, which needs static_groups=True")
    matrix = _checked_hessian(hessian, values.shape)
    if not values.shape[1]:
        return GptqResult(quantize_affine(values, row, sizes, symmetric, dtype), 0.0, damp, 0)
    factored = factor_hessian(matrix, float(damp), act_order)
    del matrix
    if fit_groups:
        regrouped = np.argsort(factored.order) // sizes[1] if act_order else None
        tensor = _unsolved(values.shape, row, sizes, dtype, regrouped)
    else:
        values = cast(values, FLOAT32) if values.dtype == FLOAT64 else values
        tensor = quantize_affine(values, row, sizes, symmetric, dtype, name="weight")
    loss = _solve(values, factored, tensor, grid_of(row, symmetric), fit_groups)
    return GptqResult(tensor, loss, factored.damp, int(np.count_nonzero(~factored.is_live)))
