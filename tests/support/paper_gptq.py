"""GPTQ as Frantar et al. derive it (their equations 2 and 3), unblocked and in float64.

It keeps the inverse Hessian and eliminates one column at a time, with no Cholesky factor.
"""

import numpy as np


def _grid(values, top):
    low, high = np.minimum(values.min(axis=1), 0), np.maximum(values.max(axis=1), 0)
    scale = (high - low) / top
    return scale, np.rint(-low / scale)


def paper_gptq(weight, hessian, bits, group, *, damp=0.01, act_order=False, static_groups=False):
    """(codes, restored weights) on unsigned, asymmetric grids."""
    weight, hessian, top = weight.astype(np.float64), hessian.astype(np.float64), 2**bits - 1
    columns = len(hessian)
    order = np.argsort(-hessian.diagonal(), kind="stable") if act_order else np.arange(columns)
    damped = hessian + damp * hessian.diagonal().mean() * np.eye(columns)
    inverse = np.linalg.inv(damped[np.ix_(order, order)])
    moved = weight[:, order]
    codes, restored = np.empty(weight.shape, np.uint8), np.empty_like(weight)
    for j, column in enumerate(order):
        if static_groups:
            start = column - column % group
            scale, zero_point = _grid(weight[:, start : start + group], top)
        elif j % group == 0:
            scale, zero_point = _grid(moved[:, j : j + group], top)
        codes[:, column] = np.clip(np.rint(moved[:, j] / scale) + zero_point, 0, top)
        restored[:, column] = (codes[:, column] - zero_point) * scale
        moved -= np.outer(moved[:, j] - restored[:, column], inverse[j] / inverse[j, j])
        inverse -= np.outer(inverse[:, j], inverse[j] / inverse[j, j])
    return codes, restored


def layer_error(weight, restored, hessian):
    """trace(E H E') in float64."""
    error = weight.astype(np.float64) - restored
    return float(((error @ hessian.astype(np.float64)) * error).sum())
