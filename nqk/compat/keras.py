"""Keras' GPTQ solver, for Keras 3.15 and 3.16. See docs/drop-ins.md."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nqk._api import arrays as _arrays
from nqk.compat._keras import solver as _solver
from nqk.compat._keras.zero_points import mended as _mended
from nqk.compat._libraries import import_library as _import_library

__all__ = ["gptq_quantize_matrix"]


def _to_array(value: Any, ops: Any) -> _arrays.Array:
    if isinstance(value, np.ndarray | np.generic | int | float):
        return _arrays.as_array(value)
    tensor = ops.convert_to_tensor(value)
    return _arrays.as_array(tensor.cpu() if hasattr(tensor, "detach") else tensor)


def _width_known_by_extremes(function: Any, library: Any) -> float:
    """Keras' own callables read only the extremes of each row, in groups up to this wide.

    Two columns cost them far less than a whole group, and leave the backend's threads asleep.
    """
    own = [library.compute_quantization_parameters, getattr(library, "_stored_scale_zero", None)]
    quantizer = getattr(function, "__self__", None)
    if type(function) is functools.partial and function.func in own:
        inner = function.func
        size = function.keywords.get("group_size", -1)
    elif type(quantizer) is getattr(library, "GPTQQuantizer", None):
        inner, size = function, function.__self__.group_size
    else:
        return 0
    # A name in Keras' module may have been rebound to a function that reads more.
    if not getattr(inner, "__globals__", {}).get("__name__", "").startswith("keras.src."):
        return 0
    return float(size) if size > 0 else math.inf


def gptq_quantize_matrix(
    weights_transpose: Any,
    matrix: Any = None,
    *,
    hessian: Any = None,
    inv_hessian: Any = None,
    blocksize: int = 128,
    group_size: int = -1,
    activation_order: bool = False,
    order_metric: Any = None,
    compute_scale_zero: Callable[[Any], tuple[Any, Any, Any]] | None = None,
) -> tuple[Any, Any, Any, Any]:
    """Backend tensors: the codes, each group's scales and zero points, and each column's group.

    Pass the damped `hessian`, or the `inv_hessian` that drives the feedback as it is. A positional
    matrix is whichever the installed Keras takes. `compute_scale_zero` maps a group's weights to
    `(scale, zero, maxq)`; the default is Keras' own, at 4 bits for each row.

    >>> codes, *_ = gptq_quantize_matrix(np.float32([[0, 1, 15]]), hessian=np.eye(3, dtype="f"))
    >>> [int(code) for code in codes[0]]
    [0, 1, 15]
    """
    library = _import_library("keras.src.quantizers.gptq", "keras")
    ops = library.ops
    given = [value for value in (matrix, hessian, inv_hessian) if value is not None]
    if len(given) != 1:
        raise TypeError("gptq_quantize_matrix() takes exactly one of hessian and inv_hessian")
    is_inverse = inv_hessian is not None or (
        hessian is None
        and "inv_hessian" in inspect.signature(library.gptq_quantize_matrix).parameters
    )
    if compute_scale_zero is None:
        own = library.compute_quantization_parameters
        compute_scale_zero = functools.partial(own, bits=4, per_channel=True)
    weights = _to_array(weights_transpose, ops)
    dtype = weights.dtype.name if weights.dtype in _arrays.FLOATS else "float32"
    scales, zeros = [], []

    def fit(group: _arrays.Array) -> tuple[_arrays.Array, _arrays.Array, _arrays.Array]:
        returned = compute_scale_zero(ops.convert_to_tensor(group, dtype=dtype))
        scale, zero, maxq = (_to_array(value, ops) for value in returned)
        scale, zero = _mended(group, scale, zero, maxq) or (scale, zero)
        scales.append(scale.copy())  # the callable may reuse its buffers
        zeros.append(zero.copy())
        return scale, zero, maxq

    codes, group_index = _solver.gptq(
        weights,
        _to_array(given[0], ops),
        _solver.Fit(fit, _width_known_by_extremes(compute_scale_zero, library)),
        is_inverse=is_inverse,
        blocksize=blocksize,
        group_size=group_size,
        activation_order=activation_order,
        order_metric=None if order_metric is None else _to_array(order_metric, ops),
    )
    scale, zero = (np.hstack([np.atleast_2d(part) for part in parts]) for parts in (scales, zeros))
    to_tensor = ops.convert_to_tensor
    return to_tensor(codes), to_tensor(scale), to_tensor(zero), to_tensor(group_index)
