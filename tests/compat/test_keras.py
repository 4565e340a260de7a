"""Keras' convention against its C twin, and the adapter over a NumPy stand-in for the host."""

import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import nqk
from nqk.compat._keras.solver import Fit, gptq
from nqk.compat.keras import gptq_quantize_matrix
from tests.reference import hosts
from tests.support.cases import weights
from tests.support.host_cases import (
    assert_all_same,
    assert_twins,
)
from tests.support.host_inputs import (
    damped_hessian,
    inverse_hessian,
    min_max_grid,
    restored_by_groups,
)

solve = partial(gptq_quantize_matrix, compute_scale_zero=min_max_grid)


@pytest.fixture(autouse=True)
def host(monkeypatch):
    module = SimpleNamespace(
        ops=SimpleNamespace(convert_to_tensor=np.asarray),
        compute_quantization_parameters=None,
        gptq_quantize_matrix=lambda weights_transpose, hessian: None,
    )
    monkeypatch.setitem(sys.modules, "keras", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "keras.src.quantizers.gptq", module)
    return module


@pytest.mark.parametrize("is_inverse", [False, True])
@pytest.mark.parametrize(
    ("shape", "blocksize", "group_size", "reorder"),
    [
        ((1, 1), 128, -1, False),
        ((4, 260), 128, 48, False),
        ((4, 260), 128, 256, True),
        ((65, 128), 7, 5, True),
        ((70, 131), 1000, -1, False),
        ((3, 64), 1, 1, False),
        ((390, 333), 100, 32, True),
    ],
)
def test_parity(is_inverse, shape, blocksize, group_size, reorder):
    x, columns = weights(shape), shape[1]
    matrix = (inverse_hessian if is_inverse else damped_hessian)(columns)
    if columns > 9:
        matrix[9] = matrix[:, 9] = 0
        if is_inverse:
            matrix[[3, 5], [3, 5]] = -1, 1e-40
    metric = np.random.default_rng(0).integers(1, 50, columns)
    order = np.argsort(-metric, kind="stable") if reorder else np.arange(columns)
    options = {"is_inverse": is_inverse, "blocksize": blocksize, "group_size": group_size}
    fit = Fit(min_max_grid, extremes_up_to=50)
    assert_twins(
        partial(gptq, x, matrix, fit, activation_order=reorder, order_metric=metric, **options),
        partial(hosts.keras_gptq, x, matrix, min_max_grid, order, **options),
    )


@pytest.mark.parametrize("pivot", [0, -0.0, 1e-40, -1])
def test_no_error_spreads_from_a_bad_pivot(pivot):
    inverse = np.eye(4, dtype=np.float32)
    inverse[2, 2:] = pivot, 100
    fixed = np.full((4, 1), 0.3), np.zeros((4, 1)), 15
    codes, *_ = gptq_quantize_matrix(
        np.ones((4, 4)), inv_hessian=inverse, compute_scale_zero=lambda _: fixed
    )
    assert (codes == 3).all()


def test_a_positional_matrix_follows_the_installed_keras(host):
    x, matrix = weights((5, 40)), damped_hessian(40)
    as_hessian, as_inverse = solve(x, hessian=matrix), solve(x, inv_hessian=matrix)
    assert (as_hessian[0] != as_inverse[0]).any()
    assert_all_same(solve(x, matrix), as_hessian)
    host.gptq_quantize_matrix = lambda weights_transpose, inv_hessian: None
    assert_all_same(solve(x, matrix), as_inverse)
    for matrices in ({}, {"hessian": matrix, "inv_hessian": matrix}):
        with pytest.raises(TypeError, match="exactly one"):
            solve(x, **matrices)


def test_groups_are_fitted_once_from_the_start_of_their_block():
    x, seen = weights((3, 20)), []

    def fit(group):
        seen.append(group.copy())
        grid = min_max_grid(group)
        group[...] = np.nan
        return grid

    options = {"blocksize": 8, "group_size": 6, "compute_scale_zero": fit}
    _, scale, zero, groups = gptq_quantize_matrix(x, damped_hessian(20), **options)
    assert [group.shape[1] for group in seen] == [6, 6, 6, 2]
    assert (np.hstack(seen[:2]) == x[:, :12]).all()
    assert (seen[2] != x[:, 12:18]).all()
    assert scale.shape == zero.shape == (3, 4)
    assert groups.tolist() == [column // 6 for column in range(20)]


@pytest.mark.parametrize("axis", [1, None], ids=["per row", "per tensor"])
@pytest.mark.parametrize("row", [[1, 1.5, 2], [-1, -0.97, -0.95], [5, 5, 5], [-500, -500, -500]])
def test_a_wrapped_zero_point_is_mended(row, axis):
    def wrapping(group):
        low, high = group.min(axis, keepdims=True), group.max(axis, keepdims=True)
        low, high = low - (low == high), high + (low == high)
        scale = np.broadcast_to((high - low) / 15, (2, 1))
        return scale, np.rint(-low / scale).astype(int).astype(np.uint8), 15

    x = np.float32([row, row if row[0] == row[1] else np.multiply(row, 1.001)])
    result = gptq_quantize_matrix(x, np.eye(3), compute_scale_zero=wrapping)
    assert abs(restored_by_groups(*result) - x).max() <= abs(x).max() / 29


def test_a_grid_that_clips_on_purpose_is_honoured():
    grid = np.float32([[0.01]]), np.uint8([[3]]), 15
    codes, scale, zero, _ = gptq_quantize_matrix(
        np.float32([[1, 1.5, 2]]), np.eye(3), compute_scale_zero=lambda _: grid
    )
    assert_all_same((codes, scale, zero), (np.int32([[15, 15, 15]]), *grid[:2]))


def test_a_singular_hessian_is_damped_with_a_warning():
    with pytest.warns(nqk.QuantizationWarning, match="damping was raised"):
        codes, *_ = solve(np.ones((2, 3)), np.ones((3, 3)))
    assert (codes == 15).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights_transpose": [[1, np.nan]]}, r"weights_transpose holds NaN at index \(0, 1\)"),
        ({"weights_transpose": [[1, 1e300]]}, "past float32's range"),
        ({"inv_hessian": [[1, np.inf], [0, 1]]}, "inv_hessian holds infinity"),
        ({"inv_hessian": np.eye(3)}, r"\(columns, columns\)"),
        ({"inv_hessian": [[1e-30, 1e30], [0, 1]]}, "too large for float32"),
        ({"inv_hessian": None, "hessian": [[1, 9], [9, 1]]}, "not positive definite"),
        ({"blocksize": 0}, "blocksize must be"),
        ({"group_size": -2}, "group_size must be"),
        ({"activation_order": True, "order_metric": [1]}, "order_metric has shape"),
        ({"compute_scale_zero": lambda _: (np.nan, 0, 15)}, "scale for columns 0 to 1 holds NaN"),
        ({"compute_scale_zero": lambda w: (w, 0, 15)}, r"scale of shape \(1, 2\)"),
        ({"compute_scale_zero": lambda _: (1, 0, 2**31)}, "maxq outside"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(ValueError, match=message):
        solve(**{"weights_transpose": [[0.1, 1]], "inv_hessian": np.eye(2), **changes})
