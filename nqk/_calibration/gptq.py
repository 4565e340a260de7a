"""The method: each layer is refitted to the original model's outputs, then quantized by GPTQ."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import cast

import numpy as np
import torch
from numpy.typing import ArrayLike

import nqk
from nqk._api.block_gptq import columns_chosen_together
from nqk._api.factor import Factoring
from nqk._calibration.hessians import USUAL_DAMP, LayerInput, Moments, some_rows
from nqk._calibration.row_feedback import RowFeedback
from nqk._calibration.settings import Settings
from nqk._calibration.store import Work
from nqk._formats import SOLVABLE, IntegerFormat
from nqk._inference.adapters import Lora
from nqk._inference.layers import Experts, Layer, Linear, Matrix, product
from nqk._inference.model import rounded
from nqk._model.plan import Fit
from nqk._storage import Quantized, Storage

_TOKENS_FOR_A_COLUMN = 2
_BORROWED_WEIGHT = 0.5  # of the weight that a routed token usually has
_TABLE_ROWS_AT_ONCE = 4096

Fitted = tuple[Quantized, Fit]


class Gptq:
    """A `walk.Method`. It saves each tensor's codes to the `work`."""

    def __init__(
        self,
        work: Work,
        settings: Settings,
        loras: Mapping[str, Lora],
        first_token_weights: Mapping[str, float],
        feedback_of: Callable[[str], RowFeedback | None],
    ) -> None:
        """With no `damp` in the settings, held-out tokens choose one for each layer."""
        self._work, self._targets, self._loras = work, work.targets, loras
        self._damp, self._context = settings.damp, settings.shape[1]
        self._first_token_weights, self._feedback_of = first_token_weights, feedback_of
        self._moments: Moments | None = None
        self._is_residual = False
        self._parts: dict[str, list[Fitted | None]] = {}

    def activations(self, name: str) -> str:
        return self._targets[name].format.activations if name in self._targets else "float32"

    def observe(
        self, inputs: torch.Tensor, other: torch.Tensor, *, is_residual: bool, is_held_out: bool
    ) -> None:
        self._is_residual = is_residual
        self._moments = self._moments or Moments(inputs.shape[1], other.shape[1])
        if self._damp is None:
            weights = self._moments.set_first_aside(inputs, other, self._are_first(len(inputs)))
            inputs, other = inputs * weights, other.mul_(weights)
        self._moments.add(inputs, other, is_held_out=is_held_out)

    def _are_first(self, tokens: int) -> torch.Tensor:
        return torch.arange(tokens) % self._context == 0

    def _observed(self, role: str, layers: Sequence[Layer]) -> LayerInput:
        """The search for a damping starts from the one that this role had last."""
        assert self._moments is not None
        moments, self._moments = self._moments, None
        weights = (self._first_token_weights.get(layer.stored[0].name, 1) for layer in layers)
        inputs = LayerInput(
            moments,
            self._damp,
            is_residual=self._is_residual,
            first_damp=self._work.damps.get(role, USUAL_DAMP),
            first_token_weight=max(weights),
        )
        self._work.damps[role] = inputs.damp
        return inputs

    def fit(self, layers: Sequence[Linear]) -> list[torch.Tensor]:
        inputs = self._observed(layers[0].role, layers)
        values = [self._fit(layer.matrix, inputs) for layer in layers]
        self._save_parts()
        return values

    def fit_experts(
        self, layer: Experts, call: tuple[torch.Tensor, ...], is_held_out: torch.Tensor
    ) -> torch.Tensor:
        """Each expert is fitted to the tokens that are routed to it. A rare one borrows others."""
        inputs, numbers, weights = call
        outputs, tokens = torch.zeros_like(inputs), inputs.shape[1]
        wanted = _TOKENS_FOR_A_COLUMN * max(layer.module.down_proj.shape[1:])
        for expert in range(layer.count):
            routed = (weights * (numbers == expert)).sum(-1)
            factors = routed.abs().amax(0)
            if (missing := wanted - int(factors.count_nonzero())) > 0:
                borrowed = torch.linspace(0, tokens - 1, min(missing, tokens)).long()
                least = _BORROWED_WEIGHT * weights.abs().mean()
                factors[borrowed] = factors[borrowed].maximum(least)
                self._work.rare_experts.append(f"expert {expert} of {layer.stored[-1].name}")
            chosen = factors.nonzero()[:, 0]
            pair = inputs[:, chosen]
            is_first = self._are_first(tokens) & routed.any(0)
            weighting = factors[chosen], is_held_out[chosen], is_first[chosen]
            for stage, matrices in enumerate(layer.matrices(expert)):
                pair = self._fit_expert(layer, stage, matrices, pair, *weighting)
                pair = pair if stage else layer.gated(pair)
            outputs.index_add_(1, chosen, pair * routed[:, chosen, None])
        self._save_parts()
        return outputs

    def _fit_expert(
        self,
        layer: Experts,
        stage: int,
        matrices: list[Matrix],
        pair: torch.Tensor,
        factors: torch.Tensor,
        is_held_out: torch.Tensor,
        is_first: torch.Tensor,
    ) -> torch.Tensor:
        """Fits matrices that read one input, and returns their outputs in both models."""
        seen = rounded(pair[1], max(self.activations(matrix.name) for matrix in matrices))
        other, factors = pair[0] - seen, factors[:, None]
        self._moments, self._is_residual = Moments(seen.shape[1], seen.shape[1]), False
        if self._damp is None:
            factors = self._moments.set_first_aside(seen, other, is_first, factors)
        for rows, is_held in ((~is_held_out, False), (is_held_out, True)):
            weighted = (values[rows].mul_(factors[rows]) for values in (seen, other))
            self._moments.add(*weighted, is_held_out=is_held)
        inputs = self._observed(f"{layer.role} {stage}", [layer])
        old = torch.cat([matrix.values for matrix in matrices])
        new = torch.cat([self._fit(matrix, inputs) for matrix in matrices])
        return torch.stack([product(pair[0], old), product(seen, new)])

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
        lora, feedback = self._loras.get(matrix.name), self._feedback_of(matrix.name)
        try:
            values, fitted = _fit_matrix(matrix, target, inputs, lora, feedback)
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
    if target.is_cast:
        narrowed = nqk.cast(values, target.format.name, saturate=True)
        return torch.from_numpy(nqk.cast(narrowed, "float32"))
    with warnings.catch_warnings(action="ignore", category=nqk.QuantizationWarning):
        return restored(target.quantize(values))


def restored(tensor: Quantized) -> torch.Tensor:
    return torch.from_numpy(nqk.dequantize(tensor))


def _fit_matrix(
    matrix: Matrix,
    target: Storage,
    inputs: LayerInput,
    lora: Lora | None,
    feedback: RowFeedback | None,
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

    def plain(rows: torch.Tensor) -> torch.Tensor:
        return rounded_to_nearest(rows[:, there], target)[:, back]

    if not can_solve(target) or inputs.is_silent:
        nearest = rounded_to_nearest(values.T, target).T if matrix.is_transposed else plain(values)
        return as_run(nearest), None
    wanted, share = inputs.refitted(matrix.values, columns_chosen_together(target.format))
    if lora:
        gains = torch.from_numpy(lora.merged(values.numpy())[1])
        wanted = values + ((wanted - matrix.values) / gains).nan_to_num(0, 0, 0)
    factoring = (
        inputs.factoring if columns is None else Factoring.of(inputs.damped[there][:, there])
    )

    def solve(rows: torch.Tensor) -> nqk.GptqResult:
        # Raised damping is reported with the layer.
        with warnings.catch_warnings(action="ignore", category=nqk.QuantizationWarning):
            return nqk.gptq(
                rows[:, there],
                cast(ArrayLike, factoring),  # gptq also takes this private type
                target.format.name,
                **target.options(transposed=matrix.is_transposed),
                damp=0,
                act_order=True,
                search_scales=True,
            )

    if feedback is None:
        results = [solve(wanted)]
        tensor = results[0].tensor
    else:
        results, places = feedback.solve(wanted, solve, lambda run: restored(run.tensor)[:, back])
        tensor = nqk.concatenate(result.tensor for result in results)[places.numpy()]
    solved, raised = restored(tensor)[:, back], results[0].damp
    rows = some_rows(values)
    nearest = (
        some_rows(rounded_to_nearest(values.T, target).T) if matrix.is_transposed else plain(rows)
    )
    errors = inputs.output_errors(rows, some_rows(wanted) - some_rows(solved), rows - nearest)
    fit = Fit(errors[0], errors[1], inputs.damp + raised, raised > 0, share)
    return as_run(solved), (_as_in_file(tensor, matrix), fit)


def _as_in_file(tensor: Quantized, matrix: Matrix) -> Quantized:
    if isinstance(tensor, nqk.BlockTensor):
        rows = matrix.change.rows
        return tensor if rows is None else tensor[rows]
    if not matrix.is_transposed:
        return tensor
    fields = tensor.codes.T, tensor.scale.T, tensor.zero_point.T
    return nqk.AffineTensor(*fields, tensor.format, tensor.block[::-1])


def _joined(parts: Sequence[Fitted]) -> Fitted:
    """One tensor from runs of its rows, such as its experts. The figures are their means."""
    tensors, fits = zip(*parts, strict=True)
    error, plain_error, damp, raised, share = map(fmean, zip(*fits, strict=True))
    return nqk.concatenate(tensors), Fit(error, plain_error, damp, raised > 0, share)
