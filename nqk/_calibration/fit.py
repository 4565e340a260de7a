"""Refits one matrix to the original model's activations, and quantizes it with GPTQ."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import cast

import numpy as np
import torch
from numpy.typing import ArrayLike

import nqk
from nqk._api.factor import Factoring
from nqk._calibration.inputs import LayerInput
from nqk._calibration.layers import Matrix
from nqk._calibration.store import Fitted
from nqk._formats import SOLVABLE, IntegerFormat
from nqk._inference.adapters import Lora
from nqk._storage import Quantized, Storage


def can_solve(target: Storage) -> bool:
    return target.format.name in SOLVABLE or isinstance(target.format, IntegerFormat)


def plainly_rounded(values: torch.Tensor, target: Storage) -> torch.Tensor:
    """What the file will restore for a tensor that is not calibrated."""
    with warnings.catch_warnings(action="ignore", category=nqk.QuantizationWarning):
        return restored(target.quantize(values))


def restored(tensor: Quantized) -> torch.Tensor:
    return torch.from_numpy(nqk.dequantize(tensor))


def fit_matrix(
    matrix: Matrix, target: Storage, inputs: LayerInput, lora: Lora | None = None
) -> tuple[torch.Tensor, Fitted | None]:
    """The values that it has from now on, and what to store unless it is only rounded.

    With a `lora`, the model runs the merged matrix, and the file holds the base alone.
    """

    def as_run(base: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(lora.merged(base.numpy())[0]) if lora else base

    # Blocks are runs of the file's columns.
    values = torch.from_numpy(lora.read_base()) if lora else matrix.values
    columns = matrix.change.columns
    there, back = (slice(None),) * 2 if columns is None else (columns, np.argsort(columns))
    plain = plainly_rounded(values.T if matrix.is_transposed else values[:, there], target)
    plain = plain.T if matrix.is_transposed else plain[:, back]
    if not can_solve(target) or inputs.is_silent:
        return as_run(plain), None
    wanted, share = inputs.refitted(matrix.values)
    if lora:
        gains = torch.from_numpy(lora.merged(values.numpy())[1])
        wanted = values + ((wanted - matrix.values) / gains).nan_to_num(0, 0, 0)
    factoring = (
        inputs.factoring if columns is None else Factoring.of(inputs.damped[there][:, there])
    )
    # Raised damping is reported with the layer.
    with warnings.catch_warnings(action="ignore", category=nqk.QuantizationWarning):
        result = nqk.gptq(
            wanted[:, there],
            cast(ArrayLike, factoring),  # gptq also takes this private type
            target.format.name,
            **target.options(transposed=matrix.is_transposed),
            damp=0,
            act_order=True,
            search_scales=True,
        )
    rounded = restored(result.tensor)[:, back]
    errors = _output_error(wanted, rounded, inputs), _output_error(values, plain, inputs)
    damping = inputs.damp + result.damp, inputs.was_raised or result.damp > 0
    return as_run(rounded), Fitted(_as_in_file(result.tensor, matrix), *errors, *damping, share)


def _output_error(values: torch.Tensor, rounded: torch.Tensor, inputs: LayerInput) -> float:
    """The RMS error of the layer's output over the RMS of that output."""
    error, size = (
        float((inputs.times(rows) * rows).sum(dtype=torch.float64))
        for rows in (values - rounded, values)
    )
    return math.sqrt(max(error, 0) / size) if size > 0 else 0.0


def _as_in_file(tensor: Quantized, matrix: Matrix) -> Quantized:
    if isinstance(tensor, nqk.BlockTensor):
        rows = matrix.change.rows
        return tensor if rows is None else replace(tensor, data=tensor.data[rows])
    if not matrix.is_transposed:
        return tensor
    fields = tensor.codes.T, tensor.scale.T, tensor.zero_point.T
    return nqk.AffineTensor(*fields, tensor.format, tensor.block[::-1])


def joined(parts: Sequence[Fitted]) -> Fitted:
    """One tensor from runs of its rows, such as its experts. The figures are their means."""
    first = parts[0].tensor
    names = ["data"] if isinstance(first, nqk.BlockTensor) else ["codes", "scale", "zero_point"]
    arrays = {
        name: np.concatenate([getattr(part.tensor, name) for part in parts]) for name in names
    }
    return Fitted(
        replace(first, **arrays),  # type: ignore[arg-type]
        fmean(part.output_error for part in parts),
        fmean(part.plain_output_error for part in parts),
        fmean(part.damp for part in parts),
        any(part.was_raised for part in parts),
        fmean(part.refit_share for part in parts),
    )
