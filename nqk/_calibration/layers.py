"""Finds a block's linear layers, and learns by trial how they are wired."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from nqk._files.errors import CheckpointError
from nqk._inference.model import StreamedModel, forwards_replaced
from nqk._inference.source import Weight

_TRIAL_SHAPE = (2, 3)


@dataclass(frozen=True, eq=False)
class Layer:
    module: Any
    role: str
    """Its name within the block."""
    stored: Weight

    @property
    def is_transposed(self) -> bool:
        """Whether the file has a row for each input."""
        return isinstance(self.module, Conv1D) and not self.stored.change.transposed

    @property
    def matrix(self) -> torch.Tensor:
        """A row for each output."""
        return self.module.weight.T if isinstance(self.module, Conv1D) else self.module.weight


@dataclass(frozen=True)
class Wiring:
    writers: frozenset[str]
    """The roles of the layers whose output is added, as it is, to the residual stream."""
    output_length: int | None
    """Of the tuple that a block returns, or None if it returns the stream alone."""


def layers_of(model: StreamedModel, block: Any) -> list[Layer]:
    return [
        Layer(module, role, model.weights[f"{model.names[module]}.weight"])
        for role, module in block.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
    ]


def stream_of(output: Any) -> torch.Tensor:
    return output if isinstance(output, torch.Tensor) else output[0]


def check_calibratable(model: StreamedModel) -> None:
    config, path = model.network.config, model.source.path
    if model.has_experts:
        raise CheckpointError(f"{path} is a mixture of experts, which nqk cannot calibrate")
    for name in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
        if getattr(config, name, None):
            raise CheckpointError(
                f"{path} has blocks that read more than the block before them ({name}), so nqk"
                " cannot calibrate it; use --imatrix"
            )


def find_wiring(model: StreamedModel, width: int) -> Wiring:
    """Runs a block of each kind on a few random tokens. The body's own weights must be loaded."""
    outputs: dict[tuple[str, ...], Any] = {}
    writers: set[str] = set()
    generator = torch.Generator().manual_seed(0)

    def try_block(block: Any, forward: Any, *arguments: Any, **options: Any) -> Any:
        layers, run = layers_of(model, block), partial(forward, *arguments, **options)
        if (roles := tuple(sorted(layer.role for layer in layers))) in outputs:
            return outputs[roles]
        with model.loaded(model.weights_of(block), is_block=True):
            output, calls = _run_with_outputs(run, layers, {})
            if tuple(sorted(calls)) != roles:
                raise CheckpointError(
                    f"{model.source.path}: a block does not run each of its layers once on every"
                    " token, so nqk cannot calibrate it"
                )
            signal = torch.randn(stream_of(output).shape, generator=generator)
            for layer in (layer for layer in layers if len(layer.matrix) == signal.shape[-1]):
                changed, _ = _run_with_outputs(run, layers, {layer: signal})
                if torch.allclose(stream_of(changed) - stream_of(output), signal, atol=1e-3):
                    writers.add(layer.role)
        return outputs.setdefault(roles, output)

    with forwards_replaced({b: partial(try_block, b, b.forward) for b in model.blocks}):
        stream = torch.randn((*_TRIAL_SHAPE, width), generator=generator)
        model.body(inputs_embeds=stream, use_cache=False)
    output = next(iter(outputs.values()))
    return Wiring(frozenset(writers), None if isinstance(output, torch.Tensor) else len(output))


def _run_with_outputs(
    run: Any, layers: list[Layer], outputs: dict[Layer, torch.Tensor]
) -> tuple[Any, list[str]]:
    """The block's output when layers give `outputs` or else zeros, and the roles that ran."""
    calls = []

    def give(layer: Layer, inputs: torch.Tensor) -> torch.Tensor:
        if inputs.shape[:-1] in (_TRIAL_SHAPE, (_TRIAL_SHAPE[0] * _TRIAL_SHAPE[1],)):
            calls.append(layer.role)
        shape = (*inputs.shape[:-1], len(layer.matrix))
        return outputs[layer].reshape(shape).clone() if layer in outputs else torch.zeros(shape)

    with forwards_replaced({layer.module: partial(give, layer) for layer in layers}):
        return run(), calls
