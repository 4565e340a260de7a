"""The KL divergence on held-out text of the model that a plan would write."""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

import nqk
from nqk._calibration.gptq import rounded_to_nearest
from nqk._errors import keyword
from nqk._formats import NEED_IMPORTANCE
from nqk._inference.layers import packed_streaming
from nqk._inference.model import StreamedModel
from nqk._model.plan import Plan, Step
from nqk._model.request import StageProgress
from nqk._model.tensors import SLAB_WEIGHTS, Model, StoredTensor

_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class _AsWritten(StoredTensor):
    step: Step

    def read_floats(self, out: NDArray[np.float32]) -> None:
        if self.step.calibrated:
            codes = self.step.calibrated.read()
            nqk.dequantize(codes, out=out.reshape(codes.shape))
            return
        self.step.tensor.read_floats(out)
        assert self.step.storage is not None
        matrix = torch.from_numpy(out.reshape(-1, self.shape[-1]))
        for rows in matrix.split(max(SLAB_WEIGHTS // self.shape[-1], 1)):
            rows[...] = rounded_to_nearest(rows, self.step.storage)


def with_tensors(source: Model, tensors: Iterable[StoredTensor]) -> StreamedModel:
    """The model that has these in place of its own tensors of the same names."""
    new, changed = {tensor.name: tensor for tensor in tensors}, copy.copy(source)
    changed.tensors = [new.get(tensor.name, tensor) for tensor in source.tensors]
    return StreamedModel(changed)


def _as_written(source: Model, steps: Sequence[Step]) -> StreamedModel:
    def tensor_of(step: Step) -> StoredTensor:
        if step.storage is None or step.storage.is_wide_cast:
            return step.tensor
        tensor = step.tensor
        return _AsWritten(tensor.name, tensor.shape, tensor.type, tensor.file, tensor.offset, step)

    model = with_tensors(source, map(tensor_of, steps))
    types = {step.tensor.name: step.storage.format.activations for step in steps if step.storage}
    for name, weight in model.weights.items():
        activations = types.get(weight.name, weight.activations)
        model.weights[name] = replace(weight, activations=activations)
    return model


def _log_probabilities(model: StreamedModel, tokens: torch.Tensor) -> torch.Tensor:
    """For the second half of each sequence, as llama-perplexity scores."""
    with packed_streaming(model):
        kept = tokens.shape[1] // 2
        output = model.network(input_ids=tokens, use_cache=False, logits_to_keep=kept)
    for rows in (logits := output.logits[:, -kept:].flatten(0, 1)).split(_ROWS_AT_ONCE):
        rows[...] = rows.log_softmax(-1)
    return logits


def divergences(
    source: Model, tokens: torch.Tensor, plans: Sequence[Sequence[Step]], progress: StageProgress
) -> list[float]:
    """For each plan's steps, the mean KL divergence from the source. NaN counts as infinite."""
    progress("Checking the result", 0, len(plans))
    expected, found = _log_probabilities(StreamedModel(source), tokens), []
    for steps in plans:
        given = _log_probabilities(_as_written(source, steps), tokens)
        pairs = zip(expected.split(_ROWS_AT_ONCE), given.split(_ROWS_AT_ONCE), strict=True)
        by_token = torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in pairs])
        del given, pairs
        found.append(max(float(by_token.mean().nan_to_num(torch.inf, torch.inf)), 0.0))
        progress("Checking the result", len(found), len(plans))
    return found


def better_of(plan: Plan, fitted_plan: Plan, fitted: float, plain: float) -> Plan:
    """The fitted plan, unless its divergence is more than that of the plain one."""
    formats = {step.storage.format.name for step in plan.steps if step.storage}
    if math.isinf(min(fitted, plain)):
        raise nqk.QuantizationError(
            "the quantized model's predictions are not finite; choose a larger format or size"
        )
    if fitted > plain and formats & NEED_IMPORTANCE:
        raise nqk.QuantizationError(
            f"calibration did worse than none, which {min(formats & NEED_IMPORTANCE)} cannot do"
            f" without; raise {keyword('samples')}"
        )
    note = f"KL divergence on held-out text: {min(fitted, plain):.3g}"
    if fitted <= plain:
        note += f", and {plain:.3g} with the same types and no calibration."
    else:
        note += f". Calibration gave {fitted:.3g}, so the weights are rounded to nearest."
    better = fitted_plan if fitted <= plain else plan
    figures = min(fitted, plain), plain if math.isfinite(plain) else None
    return replace(better, notes=[*better.notes, note], divergences=figures)
