"""Finds a block's linear layers and experts, and learns by trial how they are wired."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from nqk._errors import CheckpointError, keyword
from nqk._inference.model import StreamedModel, forwards_replaced
from nqk._inference.source import Weight
from nqk._model.rearrangement import UNCHANGED, Rearrangement

_TRIAL_SHAPE = (2, 3)
_EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")


def product(inputs: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """`inputs @ matrix.T`. As a convolution it goes to oneDNN, which beats MKL on AMD's CPUs."""
    image = inputs[None, None].permute(0, 3, 1, 2)
    return torch.conv2d(image, matrix[:, :, None, None]).permute(0, 2, 3, 1)[0, 0]


@dataclass(frozen=True, eq=False)
class Matrix:
    """A tensor of the file, or one expert's part of it, with a row for each output."""

    name: str
    values: torch.Tensor
    change: Rearrangement = UNCHANGED
    is_transposed: bool = False
    """Whether the file has a row for each input."""
    is_stacked: bool = False


@dataclass(frozen=True, eq=False)
class Linear:
    module: Any
    role: str
    """Its name within the block."""
    stored: tuple[Weight]

    @property
    def matrix(self) -> Matrix:
        (stored,), weight = self.stored, self.module.weight
        if isinstance(self.module, Conv1D):
            return Matrix(stored.name, weight.T, stored.change, not stored.change.transposed)
        return Matrix(stored.name, weight, stored.change)


@dataclass(frozen=True, eq=False)
class Experts:
    module: Any
    role: str
    stored: tuple[Weight, ...]

    @property
    def count(self) -> int:
        return self.stored[0].shape[0]

    def matrices(self, expert: int) -> Iterator[list[Matrix]]:
        """Those before the gate, and then the one after. Files fuse and stack them in many ways."""
        for attribute, stored in zip(_EXPERT_WEIGHTS, self.stored, strict=True):
            names, values = stored.pieces or (stored.name,), getattr(self.module, attribute)[expert]
            if not (is_stacked := not any(".experts.0." in name for name in names)):
                each = len(names) // self.count
                names = names[expert * each : (expert + 1) * each]
            parts = zip(names, values.chunk(len(names)), strict=True)
            yield [Matrix(name, part, is_stacked=is_stacked) for name, part in parts]

    def gated(self, values: torch.Tensor) -> torch.Tensor:
        return self.module._apply_gate(values)


Layer = Linear | Experts


@dataclass(frozen=True)
class Wiring:
    residual_gains: Mapping[str, float]
    """The roles of the layers whose output is added to the residual stream, times this."""
    output_length: int | None
    """Of the tuple that a block returns, or None if it returns the stream alone."""

    def as_output(self, stream: torch.Tensor) -> Any:
        return (
            stream if self.output_length is None else (stream, *[None] * (self.output_length - 1))
        )


def _has_plain_experts(module: Any) -> bool:
    names = {name for name, _ in module.named_parameters()}
    is_plain = hasattr(module, "_apply_gate") and not getattr(module, "is_transposed", False)
    return is_plain and names == set(_EXPERT_WEIGHTS)


def layers_of(model: StreamedModel, block: Any) -> list[Layer]:
    layers: list[Layer] = []
    for role, module in block.named_modules():
        path = model.names[module]
        if isinstance(module, torch.nn.Linear | Conv1D):
            layers.append(Linear(module, role, (model.weights[f"{path}.weight"],)))
        elif _has_plain_experts(module):
            stored = tuple(model.weights[f"{path}.{name}"] for name in _EXPERT_WEIGHTS)
            layers.append(Experts(module, role, stored))
    return layers


def stream_of(output: Any) -> torch.Tensor:
    return output if isinstance(output, torch.Tensor) else output[0]


def check_calibratable(model: StreamedModel) -> None:
    config, path = model.network.config, model.source.path
    if model.has_experts and not any(map(_has_plain_experts, model.network.modules())):
        raise CheckpointError(f"{path} has experts of a kind that nqk cannot calibrate")
    for name in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
        if getattr(config, name, None):
            raise CheckpointError(
                f"{path} has blocks that read more than the block before them ({name}), so nqk"
                f" cannot calibrate it; leave out {keyword('calibrate')}"
            )


def find_wiring(model: StreamedModel, width: int) -> Wiring:
    """Runs a block of each kind on a few random tokens. The body's own weights must be loaded."""
    outputs: dict[tuple[str, ...], Any] = {}
    residual_gains: dict[str, float] = {}
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))

    def try_block(block: Any, forward: Any, *arguments: Any, **options: Any) -> Any:
        layers = [layer for layer in layers_of(model, block) if isinstance(layer, Linear)]
        if (roles := tuple(sorted(layer.role for layer in layers))) in outputs:
            return outputs[roles]
        run = partial(forward, *arguments, **options)
        with model.loaded(model.weights_of(block), is_block=True):
            given = {layer: random(*_TRIAL_SHAPE, len(layer.matrix.values)) for layer in layers}
            output, calls = _run_with_outputs(run, given)
            if tuple(sorted(calls)) != roles:
                raise CheckpointError(
                    f"{model.source.path}: a block does not run each of its layers once on every"
                    " token, so nqk cannot calibrate it"
                )
            signal = random(stream_of(output).shape)
            for layer in (layer for layer in layers if given[layer].shape == signal.shape):
                with forwards_replaced(_silent_experts(model, block)):
                    before, after = (
                        stream_of(_run_with_outputs(run, given | {layer: given[layer] + more})[0])
                        for more in (0, signal)
                    )
                gain = float(((after - before) * signal).sum() / signal.square().sum())
                if gain > 0.01 and torch.allclose(after - before, gain * signal, atol=1e-3):
                    residual_gains[layer.role] = round(gain, 4)
        return outputs.setdefault(roles, output)

    with forwards_replaced({b: partial(try_block, b, b.forward) for b in model.blocks}):
        model.body(inputs_embeds=random(*_TRIAL_SHAPE, width), use_cache=False)
    output = next(iter(outputs.values()))
    return Wiring(residual_gains, None if isinstance(output, torch.Tensor) else len(output))


def _silent_experts(model: StreamedModel, block: Any) -> dict[Any, Any]:
    experts = (layer for layer in layers_of(model, block) if isinstance(layer, Experts))
    return {layer.module: lambda inputs, *_: torch.zeros_like(inputs) for layer in experts}


def _run_with_outputs(run: Any, outputs: dict[Linear, torch.Tensor]) -> tuple[Any, list[str]]:
    """The block's output when its layers give `outputs`, and the roles that ran on every token."""
    calls = []

    def give(layer: Linear, inputs: torch.Tensor) -> torch.Tensor:
        shape = (*inputs.shape[:-1], outputs[layer].shape[-1])
        if inputs.shape[:-1] not in (_TRIAL_SHAPE, (_TRIAL_SHAPE[0] * _TRIAL_SHAPE[1],)):
            return torch.zeros(shape)
        calls.append(layer.role)
        return outputs[layer].reshape(shape).clone()

    with forwards_replaced({layer.module: partial(give, layer) for layer in outputs}):
        return run(), calls
