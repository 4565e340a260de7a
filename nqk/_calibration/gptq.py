"""The method: each layer is refitted to the original model's outputs, then quantized by GPTQ."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import cast

import numpy as np
import torch
from numpy.typing import ArrayLike

import nqk
from nqk._api.factor import Factoring
from nqk._calibration.experts import fit_experts
from nqk._calibration.hessians import LayerInput, Moments, outlier_token_weights
from nqk._calibration.layers import Experts, Linear, Matrix
from nqk._calibration.store import Work
from nqk._formats import SOLVABLE, IntegerFormat
from nqk._inference.adapters import Lora
from nqk._model.plan import Fit
from nqk._storage import Quantized, Storage

_TABLE_ROWS_AT_ONCE = 4096

Fitted = tuple[Quantized, Fit]


class Gptq:
    """A `walk.Method`. It saves each tensor's codes to the `work`."""

    def __init__(
        self,
        targets: Mapping[str, Storage],
        damp: float | None,
        loras: Mapping[str, Lora],
        work: Work,
    ) -> None:
        """With no `damp`, held-out tokens choose one for each layer."""
        self._targets, self._damp, self._loras, self._work = targets, damp, loras, work
        self._moments: Moments | None = None
        self._inputs: LayerInput | None = None
        self._is_residual = False
        self._parts: dict[str, list[Fitted | None]] = {}

    def observe(
        self,
        original: torch.Tensor,
        quantized: torch.Tensor,
        wanted: torch.Tensor | None,
        is_held_out: bool,
    ) -> None:
        other = original - quantized if wanted is None else wanted
        if self._damp is None:
            weights = outlier_token_weights(quantized, other)
            quantized, other = quantized * weights, other.mul_(weights)
        self._inputs, self._is_residual = None, wanted is not None
        self._moments = self._moments or Moments(quantized.shape[1], other.shape[1])
        self._moments.add(quantized, other, is_held_out=is_held_out)

    def fit(self, layer: Linear) -> torch.Tensor:
        if self._moments:
            self._inputs = LayerInput(self._moments, self._damp, is_residual=self._is_residual)
            self._moments = None
        assert self._inputs is not None
        values = self._fit(layer.matrix, self._inputs)
        self._save_parts()
        return values

    def fit_experts(
        self, layer: Experts, call: tuple[torch.Tensor, ...], is_held_out: torch.Tensor
    ) -> torch.Tensor:
        outputs, rare = fit_experts(layer, call, is_held_out, self._fit, self._damp)
        self._work.rare_experts += (f"expert {n} of {layer.stored[-1].name}" for n in rare)
        self._save_parts()
        return outputs

    def fit_table(
        self, name: str, table: torch.Tensor, rows: torch.Tensor, is_held_out: torch.Tensor
    ) -> None:
        """Fits the embedding or the head. For each token, `rows` holds terms of its Hessian."""
        moments = Moments(rows.shape[-1], 0)
        for part, is_held in ((rows[~is_held_out], False), (rows[is_held_out], True)):
            moments.add(part := part.flatten(0, 1), part[:, :0], is_held_out=is_held)
        inputs = LayerInput(moments, None)  # These tokens are too few for a given damping.
        for values in table.split(_TABLE_ROWS_AT_ONCE):
            self._fit(Matrix(name, values), inputs)
        self._save_parts()

    def _fit(self, matrix: Matrix, inputs: LayerInput) -> torch.Tensor:
        if (target := self._targets.get(matrix.name)) is None:
            return matrix.values
        try:
            values, fitted = _fit_matrix(matrix, target, inputs, self._loras.get(matrix.name))
        except nqk.QuantizationError as error:
            raise nqk.QuantizationError(f"tensor {matrix.name}: {error}") from None
        self._parts.setdefault(matrix.name, []).append(fitted)
        return values

    def _save_parts(self) -> None:
        """A tensor with a part that could not be fitted is left to be rounded to nearest."""
        while self._parts:
            name, parts = self._parts.popitem()
            if len(whole := [part for part in parts if part]) == len(parts):
                self._work.save_codes(name, *_joined(whole))


def can_solve(target: Storage) -> bool:
    return target.format.name in SOLVABLE or isinstance(target.format, IntegerFormat)


def rounded_to_nearest(values: torch.Tensor, target: Storage) -> torch.Tensor:
    """What the file will restore for a tensor that is not calibrated."""
    with warnings.catch_warnings(action="ignore", category=nqk.QuantizationWarning):
        return restored(target.quantize(values))


def restored(tensor: Quantized) -> torch.Tensor:
    return torch.from_numpy(nqk.dequantize(tensor))


def _fit_matrix(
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
    plain = rounded_to_nearest(values.T if matrix.is_transposed else values[:, there], target)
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
    return as_run(rounded), (_as_in_file(result.tensor, matrix), Fit(*errors, *damping, share))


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


def _joined(parts: Sequence[Fitted]) -> Fitted:
    """One tensor from runs of its rows, such as its experts. The figures are their means."""
    tensors, fits = zip(*parts, strict=True)
    names = (
        ["data"] if isinstance(tensors[0], nqk.BlockTensor) else ["codes", "scale", "zero_point"]
    )
    arrays = {name: np.concatenate([getattr(t, name) for t in tensors]) for name in names}
    error, plain_error, damp, raised, share = map(fmean, zip(*fits, strict=True))
    return replace(tensors[0], **arrays), Fit(error, plain_error, damp, raised > 0, share)
