"""Learns by trial how a block's linear layers are wired, so that no architecture is named here."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from nqk._errors import CheckpointError, keyword
from nqk._inference.layers import Experts, Layer, Linear, has_plain_experts, layers_of
from nqk._inference.model import StreamedModel, forwards_replaced

TRIAL_SHAPE = (2, 3)

Kind = tuple[str, ...]
"""The roles of a block's linear layers. Blocks of one kind are wired alike."""


def kind_of(layers: Sequence[Layer]) -> Kind:
    return tuple(sorted(layer.role for layer in layers if isinstance(layer, Linear)))


def stream_of(output: Any) -> torch.Tensor:
    return output if isinstance(output, torch.Tensor) else output[0]


def release(tensor: torch.Tensor) -> None:
    """Frees the memory of a tensor that the model's code still holds. It then reads as NaN."""
    tensor.set_(torch.tensor(torch.nan, dtype=tensor.dtype).expand(tensor.shape))


@dataclass
class Wiring:
    residual_gains: dict[str, float] = field(default_factory=dict)
    """The roles of the layers whose output is added to the residual stream, times this."""
    last_readers: set[tuple[Kind, str]] = field(default_factory=set)
    """The roles after which nothing reads their input, so that its memory may be freed."""
    past_block_input: set[tuple[Kind, str]] = field(default_factory=set)
    """Those by which the same holds for the block's input."""
    shared_inputs: dict[Kind, list[list[str]]] = field(default_factory=dict)
    """The roles that read each input, in the order of their calls."""
    output_length: int | None = None
    """Of the tuple that a block returns, or None if it returns the stream alone."""

    def groups(self, layers: Sequence[Layer]) -> list[list[Linear]]:
        """A block's linear layers, by the input that they read."""
        by_role = {layer.role: layer for layer in layers if isinstance(layer, Linear)}
        return [[by_role[role] for role in roles] for roles in self.shared_inputs[kind_of(layers)]]

    def as_output(self, stream: torch.Tensor) -> Any:
        return (
            stream if self.output_length is None else (stream, *[None] * (self.output_length - 1))
        )


def check_calibratable(model: StreamedModel) -> None:
    config, path = model.network.config, model.source.path
    if model.has_experts and not any(map(has_plain_experts, model.network.modules())):
        raise CheckpointError(
            f"{path} has experts of a kind that nqk cannot calibrate; leave out"
            f" {keyword('calibrate')}"
        )
    for name in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
        if getattr(config, name, None):
            raise CheckpointError(
                f"{path} has blocks that read more than the block before them ({name}), so nqk"
                f" cannot calibrate it; leave out {keyword('calibrate')}"
            )


def find_wiring(model: StreamedModel, width: int) -> Wiring:
    """Runs a block of each kind on a few random tokens. The body's own weights must be loaded."""
    wiring, outputs = Wiring(), {}
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))

    def try_block(block: Any, forward: Any, hidden_states: Any, *more: Any, **named: Any) -> Any:
        if (kind := kind_of(layers := layers_of(model, block))) not in outputs:
            linears = [layer for layer in layers if isinstance(layer, Linear)]
            experts = (layer.module for layer in layers if isinstance(layer, Experts))
            silent = dict.fromkeys(experts, lambda inputs, *_: 0 * inputs)
            with model.loaded(model.weights_of(block), is_block=True), forwards_replaced(silent):
                given = {x: random(*TRIAL_SHAPE, len(x.matrix.values)) for x in linears}
                run = partial(_run_with, lambda x: forward(x, *more, **named), hidden_states)
                outputs[kind], inputs = run(given)
                if tuple(sorted(role for role, _ in inputs)) != kind:
                    raise CheckpointError(
                        f"{model.source.path}: a block does not run each of its layers once on"
                        " every token, so nqk cannot calibrate it; leave out"
                        f" {keyword('calibrate')}"
                    )
                _find_residuals(wiring, run, given, stream_of(outputs[kind]), random)
                _find_unread(wiring, run, given, stream_of(outputs[kind]))
            groups: dict[object, list[str]] = {}
            for role, tensor in inputs:
                groups.setdefault(role if role in wiring.residual_gains else id(tensor), []).append(
                    role
                )
            wiring.shared_inputs[kind] = list(groups.values())
        return outputs[kind]

    with forwards_replaced({b: partial(try_block, b, b.forward) for b in model.blocks}):
        model.body(inputs_embeds=random(*TRIAL_SHAPE, width), use_cache=False)
    output = next(iter(outputs.values()))
    wiring.output_length = None if isinstance(output, torch.Tensor) else len(output)
    return wiring


def _find_residuals(
    wiring: Wiring, run: Any, given: dict[Linear, torch.Tensor], before: torch.Tensor, random: Any
) -> None:
    """A residual projection is a layer through which a signal reaches the stream unchanged."""
    signal = random(before.shape)
    for layer in (layer for layer in given if given[layer].shape == signal.shape):
        change = stream_of(run(given | {layer: given[layer] + signal})[0]) - before
        gain = float((change * signal).sum() / signal.square().sum())
        if gain > 0.01 and torch.allclose(change, gain * signal, atol=1e-3):
            wiring.residual_gains[layer.role] = round(gain, 4)


def _find_unread(
    wiring: Wiring, run: Any, given: dict[Linear, torch.Tensor], before: torch.Tensor
) -> None:
    """A tensor may be freed at a layer if that changes no later input, nor the block's output."""
    for layer in given:
        for which, roles in enumerate((wiring.last_readers, wiring.past_block_input)):
            with suppress(RuntimeError):
                if torch.equal(stream_of(run(given, (layer, which))[0]), before):
                    roles.add((kind_of(list(given)), layer.role))


def _run_with(
    run: Any,
    stream: torch.Tensor,
    outputs: Mapping[Linear, torch.Tensor],
    freed: tuple[Linear, int] | None = None,
) -> tuple[Any, list[tuple[str, torch.Tensor]]]:
    """The block's output when its layers give `outputs`, and each role's input of every token.

    `freed` is a layer, with 0 to free its input once it is read, or 1 to free the block's then.
    """
    calls, stream = [], stream.clone()

    def give(layer: Linear, inputs: torch.Tensor) -> torch.Tensor:
        shape = (*inputs.shape[:-1], outputs[layer].shape[-1])
        poison = 0 * inputs.sum()  # NaN if the input was freed.
        tokens = tuple(length for length in inputs.shape[:-1] if length != 1)
        if tokens not in (TRIAL_SHAPE, (TRIAL_SHAPE[0] * TRIAL_SHAPE[1],)):
            return torch.zeros(shape) + poison
        calls.append((layer.role, inputs))
        if freed and freed[0] is layer:
            release((inputs, stream)[freed[1]])
        return outputs[layer].reshape(shape) + poison

    with forwards_replaced({layer.module: partial(give, layer) for layer in outputs}):
        return run(stream), calls
