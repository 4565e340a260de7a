"""Fits one layer to the original model's activations, and quantizes it with GPTQ."""

import math
import warnings
from dataclasses import replace
from functools import lru_cache, partial
from typing import cast

import numpy as np
import torch
from numpy.typing import ArrayLike

import nqk
from nqk._api.factor import Factoring
from nqk._calibration.layers import Layer
from nqk._calibration.store import Fitted
from nqk._files.storage import Quantized, Storage
from nqk._formats import SOLVABLE, IntegerFormat

_DAMP_GROWTH, _REFIT_TRIES = 10, 4


def can_solve(target: Storage) -> bool:
    return target.format.name in SOLVABLE or isinstance(target.format, IntegerFormat)


def plainly_rounded(values: torch.Tensor, target: Storage) -> torch.Tensor:
    """What the file will restore for a tensor that is not calibrated."""
    with warnings.catch_warnings(action="ignore", category=nqk.QuantizationWarning):
        return _restored(target.quantize(values))


def _restored(tensor: Quantized) -> torch.Tensor:
    return torch.from_numpy(nqk.dequantize(tensor))


class LayerInput:
    """The Hessian of what some layers read. Where they are several, it is factored only once."""

    def __init__(self, hessian: torch.Tensor, *, may_be_shared: bool) -> None:
        self.hessian, self.factoring = hessian, Factoring.of(hessian)
        factor = partial(_damped_factor, hessian)
        # The widest input has one reader, and its factor is not worth a gigabyte.
        self.damped_factor = lru_cache(maxsize=1)(factor) if may_be_shared else factor


def fit_layer(
    layer: Layer, target: Storage, inputs: LayerInput, cross: torch.Tensor, damp: float
) -> tuple[torch.Tensor, Fitted | None]:
    """The matrix that the layer has from now on, and what to store unless it is only rounded."""
    if (columns := layer.stored.change.columns) is None:
        return _fit(layer, layer.matrix, target, inputs, cross, damp)
    # Blocks are runs of the file's columns.
    inputs = LayerInput(inputs.hessian[columns][:, columns], may_be_shared=False)
    matrix, fitted = _fit(layer, layer.matrix[:, columns], target, inputs, cross[:, columns], damp)
    return matrix[:, np.argsort(columns)], fitted


def _fit(
    layer: Layer,
    matrix: torch.Tensor,
    target: Storage,
    inputs: LayerInput,
    cross: torch.Tensor,
    damp: float,
) -> tuple[torch.Tensor, Fitted | None]:
    plain = plainly_rounded(matrix.T if layer.is_transposed else matrix, target)
    plain, hessian = plain.T if layer.is_transposed else plain, inputs.hessian
    if not (hessian.isfinite().all() and cross.isfinite().all()):
        raise nqk.QuantizationError("the model's activations overflow float32 before this layer")
    if not can_solve(target) or not hessian.diagonal().any():
        return plain, None
    wanted, damp = _refitted(matrix, inputs, cross, damp)
    format, options = target.format.name, target.options(transposed=layer.is_transposed)
    # Raised damping is reported with the layer.
    with warnings.catch_warnings(action="ignore", category=nqk.QuantizationWarning):
        result = nqk.gptq(
            wanted,
            cast(ArrayLike, inputs.factoring),  # gptq also takes this private type
            format,
            **options,
            damp=damp,
            act_order=True,
            search_scales=True,
        )
    restored = _restored(result.tensor)
    errors = _output_error(wanted, restored, hessian), _output_error(matrix, plain, hessian)
    return restored, Fitted(_as_in_file(result.tensor, layer), *errors, result.damp)


def _refitted(
    matrix: torch.Tensor, inputs: LayerInput, cross: torch.Tensor, damp: float
) -> tuple[torch.Tensor, float]:
    """The matrix that best undoes the error so far: `W + E'Y (Y'Y + damping)^-1`."""
    factor, damp = inputs.damped_factor(damp)
    return matrix + torch.cholesky_solve(cross.T, factor).T, damp


def _damped_factor(hessian: torch.Tensor, damp: float) -> tuple[torch.Tensor, float]:
    """The Cholesky factor, and the damping that it took."""
    for _ in range(_REFIT_TRIES):
        damped = hessian.clone()
        damped.diagonal().add_(damp * hessian.diagonal().double().mean())
        factor, failure = torch.linalg.cholesky_ex(damped)
        del damped
        if not failure:
            return factor, damp
        damp = max(damp * _DAMP_GROWTH, 1e-3)
    raise nqk.QuantizationError("the Hessian is not positive definite, even with raised damping")


def _output_error(matrix: torch.Tensor, rounded: torch.Tensor, hessian: torch.Tensor) -> float:
    """The RMS error of the layer's output over the RMS of that output."""
    error, size = (
        float(((values @ hessian) * values).sum(dtype=torch.float64))
        for values in (matrix - rounded, matrix)
    )
    return math.sqrt(max(error, 0) / size) if size > 0 else 0.0


def _as_in_file(tensor: Quantized, layer: Layer) -> Quantized:
    if isinstance(tensor, nqk.BlockTensor):
        rows = layer.stored.change.rows
        return tensor if rows is None else replace(tensor, data=tensor.data[rows])
    if not layer.is_transposed:
        return tensor
    fields = tensor.codes.T, tensor.scale.T, tensor.zero_point.T
    return nqk.AffineTensor(*fields, tensor.format, tensor.block[::-1])
