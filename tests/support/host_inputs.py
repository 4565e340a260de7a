"""Hessians and grids for the tests of the Keras drop-in."""

import numpy as np

from tests.support.cases import hessian_of


def damped_hessian(columns, seed=0):
    matrix = hessian_of(columns, seed)
    return matrix + np.eye(columns, dtype=np.float32) * np.float32(matrix.diagonal().mean() / 100)


def inverse_hessian(columns, seed=0):
    """Not quite symmetric, like the float32 inverse that Keras 3.15 computes."""
    noise = 1 + 1e-3 * np.random.default_rng(seed).standard_normal((columns, columns))
    return (np.linalg.inv(damped_hessian(columns, seed)) * noise).astype(np.float32)


def min_max_grid(group):
    """A `compute_scale_zero` for 4 bits, in NumPy."""
    group = np.asarray(group)
    low = np.minimum(group.min(axis=1, keepdims=True), 0)
    scale = (np.maximum(group.max(axis=1, keepdims=True), 0) - low) / np.float32(15)
    return scale, np.rint(-low / np.where(scale, scale, 1)).astype(np.uint8), np.array(15.0)


def restored_by_groups(codes, scale, zero, groups):
    groups = groups.astype(int)
    return (codes.astype(np.float64) - zero[:, groups]) * scale[:, groups].astype(np.float64)
