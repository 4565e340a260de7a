"""A model's linear layers and experts, and running them on nqk's 16-bit products."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from transformers.pytorch_utils import Conv1D

from nqk._api import products
from nqk._api.products import Packed, pack
from nqk._inference.model import StreamedModel, forwards_replaced, rounded
from nqk._inference.source import Weight
from nqk._model.rearrangement import UNCHANGED, Rearrangement

_EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")

Operand: TypeAlias = torch.Tensor | Packed


def product(left: Operand, right: Operand, out: torch.Tensor | None = None) -> torch.Tensor:
    """`left @ right.T`, for two matrices."""
    return torch.from_numpy(products.product(left, right, None if out is None else out.numpy()))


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
    attributes = ("weight",)

    @property
    def matrix(self) -> Matrix:
        (stored,), weight = self.stored, self.module.weight
        if isinstance(self.module, Conv1D):
            return Matrix(stored.name, weight.T, stored.change, not stored.change.transposed)
        return Matrix(stored.name, weight, stored.change)

    @property
    def shape(self) -> tuple[int, ...]:
        """Its outputs and its inputs."""
        return tuple(self.matrix.values.shape)

    def shaped(self, outputs: torch.Tensor, like: torch.Size) -> torch.Tensor:
        """Adds the bias to its product, and gives that the leading axes of its input."""
        if self.module.bias is not None:
            outputs = outputs + self.module.bias
        return outputs.reshape(*like[:-1], outputs.shape[-1])


@dataclass(frozen=True, eq=False)
class Experts:
    module: Any
    role: str
    stored: tuple[Weight, ...]
    attributes = _EXPERT_WEIGHTS

    @property
    def count(self) -> int:
        return self.stored[0].shape[0]

    @property
    def shape(self) -> tuple[int, ...]:
        """The outputs and the inputs of one expert's first matrix."""
        return self.stored[0].shape[1:]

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

    def run(
        self,
        multiply: Callable[[int, int, torch.Tensor], torch.Tensor],
        inputs: torch.Tensor,
        numbers: torch.Tensor,
        weights: torch.Tensor,
    ) -> torch.Tensor:
        """The layer's forward pass. `multiply` takes an expert, a stage of 0 or 1, and tokens."""
        # One gather for all, since a backward pass would make an array of every token for each.
        order = numbers.flatten().argsort(stable=True)
        counts = numbers.flatten().bincount(minlength=self.count).tolist()
        places = order // numbers.shape[1]
        outputs = [
            multiply(expert, 1, self.gated(multiply(expert, 0, values)))
            for expert, values in enumerate(inputs[places].split(counts))
            if len(values)
        ]
        weighted = torch.cat(outputs) * weights.flatten()[order, None]
        return torch.zeros_like(inputs).index_add(0, places, weighted)


Layer = Linear | Experts


def size_of(layer: Layer) -> int:
    return sum(math.prod(weight.shape) for weight in layer.stored)


def has_plain_experts(module: Any) -> bool:
    names = {name for name, _ in module.named_parameters()}
    is_plain = hasattr(module, "_apply_gate") and not getattr(module, "is_transposed", False)
    return is_plain and names == set(_EXPERT_WEIGHTS)


def layers_of(model: StreamedModel, block: Any) -> list[Layer]:
    layers: list[Layer] = []
    for role, module in block.named_modules():
        path = model.names[module]
        # Mamba never calls its dt_proj, but multiplies by the weight itself.
        if isinstance(module, torch.nn.Linear | Conv1D) and not role.endswith(".dt_proj"):
            layers.append(Linear(module, role, (model.weights[f"{path}.weight"],)))
        elif has_plain_experts(module):
            stored = tuple(model.weights[f"{path}.{name}"] for name in _EXPERT_WEIGHTS)
            layers.append(Experts(module, role, stored))
    return layers


def _packed_forward(layer: Layer) -> Callable[..., torch.Tensor]:
    """The layer's forward pass on a packed copy of its weights, which must be loaded."""
    activations = [weight.activations for weight in layer.stored]
    if isinstance(layer, Experts):
        stacks = [list(map(pack, getattr(layer.module, name))) for name in layer.attributes]
        return partial(
            layer.run, lambda n, stage, x: product(rounded(x, activations[stage]), stacks[stage][n])
        )
    matrix = pack(layer.matrix.values)
    return lambda x: layer.shaped(product(rounded(x.flatten(0, -2), *activations), matrix), x.shape)


@contextmanager
def packed_streaming(model: StreamedModel, kept_bytes: int = 0) -> Iterator[None]:
    """As `model.streaming` with rounded activations, but on the 16-bit products.

    Packed blocks stay in memory for the next call, as far as `kept_bytes` goes.
    """
    kept: dict[Any, dict[Any, Any]] = {}

    def run(block: Any, layers: list[Layer], forward: Any, *arguments: Any, **options: Any) -> Any:
        nonlocal kept_bytes
        names = {x: [f"{model.names[x.module]}.{name}" for name in x.attributes] for x in layers}
        if (forwards := kept.get(block)) is None:
            forwards = {}
            for layer in layers:
                with model.loaded(names[layer], is_block=block is not model.head):
                    forwards[layer.module] = _packed_forward(layer)
            if (
                block is model.head
                or (kept_bytes := kept_bytes - 2 * sum(map(size_of, layers))) >= 0
            ):
                kept[block] = forwards
        if block is model.head:
            return forwards[block](*arguments)
        packed = {name for own in names.values() for name in own}
        others = [name for name in model.weights_of(block) if name not in packed]
        with model.loaded(others), forwards_replaced(forwards):
            return forward(*arguments, **options)

    parts = *model.blocks, model.head
    with ExitStack() as stack:
        stack.enter_context(model.loaded(n for n in model.outer if n != model.head_name))
        runs = {part: partial(run, part, layers_of(model, part), part.forward) for part in parts}
        stack.enter_context(forwards_replaced(runs))
        stack.callback(model.release_buffers)
        yield
