"""GPTQ with Keras' arithmetic, and group parameters that come from Python."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nqk._api.arrays import FLOAT32, FLOAT64, Array, aligned_floats, as_floats, source, target
from nqk._api.blocks import Shape
from nqk._api.factor import factor_hessian
from nqk._api.values import largest_finite_magnitude, refuse_first
from nqk._errors import QuantizationError, whole_number
from nqk._kernels.gptq import load_panel, store_panel
from nqk._kernels.hosts.keras import SPARE_LINES, invert_factor, solve_block
from nqk._kernels.panels import WIDTH
from nqk._runtime.float_mode import in_standard_float_mode
from nqk._runtime.parallel import parallel_for


class Fit(NamedTuple):
    parameters: Callable[[Array], tuple[Array, Array, Array]]
    """From a group's float32 weights to each row's scale, zero point and highest code."""
    extremes_up_to: float = 0
    """For groups up to this wide, each row's least and greatest weight give the same result."""


_LARGEST = float(np.finfo(FLOAT32).max)
_HIGHEST_CODE = 1 << 24
_NUDGE = np.float32(1e-12)


def _checked(value: Array, name: str) -> Array:
    array = as_floats(value.astype(FLOAT64) if value.dtype.kind in "iub" else value, name)
    if largest_finite_magnitude(array, name) > _LARGEST:
        refuse_first(array, lambda piece: abs(piece) > _LARGEST, name, "past float32's range")
    return array.astype(FLOAT32, copy=False)


def _activation_order(matrix: Array, is_inverse: bool, metric: Array | None) -> Array:
    """Orders the columns by falling metric (act-order), with Keras's tie-breaking offset."""
    size = len(matrix)
    with np.errstate(all="ignore"):
        if metric is None:
            metric = 1 / (matrix.diagonal() + _NUDGE) if is_inverse else matrix.diagonal()
        elif metric.shape == (size,):
            metric = np.nan_to_num(metric.astype(FLOAT32), posinf=0, neginf=0)
        else:
            raise ValueError(f"order_metric has shape {metric.shape}; it must be {(size,)}")
        nudges = np.arange(size, dtype=FLOAT32) / np.float32(size) * _NUDGE
        return np.argsort(-(metric + nudges), kind="stable")


def _empty_panels(rows: int, columns: int) -> Array:
    return aligned_floats(-(-rows // WIDTH), (-(-columns // WIDTH) * WIDTH + SPARE_LINES) * WIDTH)


def _for_each_panel(move: Callable[[int, int, int], None], rows: int, columns: int) -> None:
    def run(start: int, stop: int) -> None:
        for first in range(start, stop, WIDTH):
            move(first // WIDTH, first, min(first + WIDTH, stop))

    parallel_for(run, rows, cost=2 * columns, multiple=WIDTH)


def _panels_of(matrix: Array, positions: Array) -> Array:
    panels, flat = _empty_panels(*matrix.shape), source(matrix)
    _for_each_panel(lambda i, *rows: load_panel(flat, positions, panels[i], *rows), *matrix.shape)
    return panels


def _feedback(matrix: Array, is_inverse: bool, order: Array | None, positions: Array) -> Array:
    """What drives the feedback: the given inverse, or the upper factor of the Hessian's."""
    if order is not None:
        matrix = matrix.take(order, axis=0)
    if is_inverse:
        return _panels_of(matrix, positions)
    factored = factor_hessian(matrix if order is None else matrix.take(order, axis=1), 0.0, False)
    factored.warn(0.0)
    inverse, cost = _empty_panels(*matrix.shape), matrix.size
    parallel_for(invert_factor, len(inverse), factored.panels, len(inverse), inverse, cost=cost)
    return inverse


def _fit_group(fit: Fit, panels: Array, rows: int, first: int, last: int, grid: Array) -> None:
    """Fill `grid`, of shape (panels, 3, 64), for the columns `first` to `last` as they stand."""
    group = panels.reshape(len(panels), panels.shape[1] // WIDTH, WIDTH)[:, first:last]
    if 2 < last - first <= fit.extremes_up_to:
        group = np.stack([group.min(axis=1), group.max(axis=1)], axis=1)
    weights = group.transpose(0, 2, 1).copy().reshape(len(panels) * WIDTH, group.shape[1])[:rows]
    returned = zip(("scale", "zero", "maxq"), fit.parameters(weights), strict=True)
    lines = np.zeros((3, len(panels) * WIDTH), FLOAT32)
    for i, (name, given) in enumerate(returned):
        if given.shape not in ((), (1,), (1, 1), (rows, 1)):
            raise ValueError(
                f"compute_scale_zero returned a {name} of shape {given.shape} for weights of "
                f"shape {weights.shape}; it must be {(rows, 1)}"
            )
        lines[i, :rows] = _checked(given, f"the {name} for columns {first} to {last - 1}").flat
    if not ((lines[2] >= 0) & (lines[2] <= _HIGHEST_CODE)).all():
        raise ValueError(f"compute_scale_zero returned a maxq outside 0..{_HIGHEST_CODE}")
    grid[...] = lines.reshape(3, len(panels), WIDTH).transpose(1, 0, 2)


def _solve(panels: Array, feedback: Array, shape: Shape, fit: Fit, block: int, group: int) -> Array:
    rows, columns = shape
    codes = _empty_panels(rows, columns)
    grids = aligned_floats(len(panels), -(-columns // group) * 3 * WIDTH)
    by_group = grids.reshape(len(panels), -(-columns // group), 3, WIDTH)
    for first in range(0, columns, block):
        last = min(first + block, columns)
        for start in range(-(-first // group) * group, last, group):
            stop = min(start + group, columns)
            _fit_group(fit, panels, rows, start, stop, by_group[:, start // group])
        arguments = panels, codes, feedback, grids, np.arange(first, last) // group, first, columns
        cost = (last - first) * (columns - first) * WIDTH // 16
        if any(parallel_for(solve_block, len(panels), *arguments, cost=cost)):
            raise QuantizationError(
                f"in columns {first} to {last - 1} of the order of solving, the weights with "
                "their error feedback are too large for float32"
            )
    return codes


@in_standard_float_mode
def gptq(
    weights: Array,
    matrix: Array,
    fit: Fit,
    *,
    is_inverse: bool,
    blocksize: int = 128,
    group_size: int = -1,
    activation_order: bool = False,
    order_metric: Array | None = None,
) -> tuple[Array, Array]:
    """The int32 codes, and each column's group. `fit` is called once for each group, in order."""
    if whole_number(blocksize, "blocksize") < 1:
        raise ValueError(f"blocksize must be at least 1, not {blocksize}")
    if whole_number(group_size, "group_size") < 1 and group_size != -1:
        raise ValueError(f"group_size must be at least 1, or -1 for whole rows, not {group_size}")
    name = "inv_hessian" if is_inverse else "hessian"
    if weights.ndim != 2 or matrix.shape != (weights.shape[1],) * 2:
        raise ValueError(
            f"weights_transpose has shape {weights.shape} and {name} {matrix.shape}; "
            "they must be (rows, columns) and (columns, columns)"
        )
    weights, matrix = _checked(weights, "weights_transpose"), _checked(matrix, name)
    (rows, columns), codes = weights.shape, np.empty(weights.shape, np.int32)
    if not columns:
        fit.parameters(weights)
        return codes, np.empty(0, np.int32)
    order = _activation_order(matrix, is_inverse, order_metric) if activation_order else None
    positions = np.arange(columns) if order is None else np.argsort(order)
    group = columns if group_size == -1 else int(group_size)
    feedback = _feedback(matrix, is_inverse, order, positions)
    solved = _solve(
        _panels_of(weights, positions), feedback, weights.shape, fit, int(blocksize), group
    )
    flat = target(codes)
    _for_each_panel(lambda i, *span: store_panel(solved[i], positions, flat, *span), rows, columns)
    return codes, (positions // group).astype(np.int32)
