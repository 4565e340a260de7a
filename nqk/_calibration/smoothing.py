"""Rescales the input channels of layers, where that lowers the error of rounding.

A channel is divided by a scale in the norm or the layer that produces it, and the weights that read
it are multiplied, so the model computes the same. That moves outliers out of the activations, as
SmoothQuant does (Xiao et al., 2023), and protects the weights that matter most, as AWQ does (Lin et
al., 2023).
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import nqk
from nqk._calibration.channel_scales import LARGEST_SCALE, Rounding, best_scales
from nqk._calibration.wiring import TRIAL_SHAPE, Wiring, kind_of
from nqk._formats import ACTIVATION_BLOCKS
from nqk._inference.layers import Linear, layers_of
from nqk._inference.model import StreamedModel, forwards_replaced
from nqk._model.tensors import Bytes, Reader, StoredTensor
from nqk._storage import Storage

Scales = dict[str, NDArray[np.float32]]
"""By "rows NAME" or "columns NAME", with the file's names and in its order."""

_SMALLEST_ROW = 2**-7
_USUAL_BITS = 5.5


class _SilentBranchError(Exception):
    """A trial shows nothing, since the layers have no effect on this block's output."""


@dataclass(frozen=True)
class _Rescaled(StoredTensor):
    original: StoredTensor
    row_scales: NDArray[np.float32] | None
    column_scales: NDArray[np.float32] | None
    is_exact: bool
    """Whether `read_floats` spares the values from being rounded to the tensor's type again."""

    @property
    def grain(self) -> int:
        return self.shape[-1] if self.shape[1:] else 1

    def _rescale(self, first: int, rows: NDArray[np.float32]) -> None:
        if self.row_scales is not None:
            rows *= self.row_scales[first // self.grain :][: len(rows), None]
        if self.column_scales is not None:
            rows *= self.column_scales

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        def read(first: int, slab: Bytes) -> None:
            read_original(first, slab)
            stored = self.type.decode(slab).reshape(-1, self.grain)
            self._rescale(first, values := nqk.cast(stored, "float32"))
            nqk.cast(values, stored.dtype.name, out=stored)

        with self.original.reader() as read_original:
            yield read

    def read_floats(self, out: NDArray[np.float32]) -> None:
        if self.is_exact:
            self.original.read_floats(out)
            self._rescale(0, out.reshape(-1, self.grain))
        else:
            super().read_floats(out)


def rescaled(tensor: StoredTensor, scales: Scales, *, is_exact: bool = False) -> StoredTensor:
    rows, columns = (scales.get(f"{axis} {tensor.name}") for axis in ("rows", "columns"))
    if rows is None and columns is None:
        return tensor
    fields = tensor.name, tensor.shape, tensor.type, tensor.file, tensor.offset
    return _Rescaled(*fields, tensor, rows, columns, is_exact)


def typical_types(offered: Mapping[str, Sequence[Storage | None]]) -> dict[str, Storage]:
    """For each tensor whose inputs the runtime will round, the type to choose its scales for.

    That is one of middling size, with the longest blocks of activations. It does not depend on a
    budget, so that one set of measurements serves every size.
    """

    def distance(storage: Storage) -> tuple[int, float]:
        format = storage.format
        return -ACTIVATION_BLOCKS[format.activations][0], abs(format.bits - _USUAL_BITS)

    kinds = ACTIVATION_BLOCKS.keys()
    found = {
        n: [s for s in own if s and s.format.activations in kinds] for n, own in offered.items()
    }
    return {name: min(own, key=distance) for name, own in found.items() if own}


class Smoothing:
    """Making one finds what produces each input. `rescale` then adds to `scales`."""

    def __init__(
        self,
        model: StreamedModel,
        wiring: Wiring,
        types: Mapping[str, Storage],
        may_change: Callable[[Sequence[str]], bool],
    ) -> None:
        """`types` are the `typical_types`. `may_change` takes the names of tensors."""
        self._model, self._types = model, types
        self.scales: Scales = {}
        self.row_scales: dict[Any, torch.Tensor] = {}
        """By module, and in the model's order."""
        self._producers: dict[Any, Any] = {}
        """By the module of each group's first layer."""
        groups = {block: wiring.groups(layers_of(model, block)) for block in model.blocks}
        is_tied = model.weights[model.head_name].name == model.weights[model.embedding_name].name
        if not (is_tied or model.source.shares_last_norm):
            groups[model.head] = [
                [x for x in layers_of(model, model.head) if isinstance(x, Linear)]
            ]
        roles: dict[object, str | None] = {}
        for part, group in ((part, group) for part, own in groups.items() for group in own):
            if types.keys().isdisjoint(read := [layer.stored[0].name for layer in group]):
                continue
            if (key := (kind_of(layers_of(model, part)), group[0].role)) not in roles:
                with suppress(_SilentBranchError):
                    roles[key] = _find_producer(model, wiring, part, group)
            if (role := roles.get(key)) is not None:
                module = (model.network if part is model.head else part).get_submodule(role)
                if may_change([*read, *(model.weights[n].name for n in model.weights_of(module))]):
                    self._producers[group[0].module] = module

    def can_rescale(self, group: Sequence[Linear]) -> bool:
        return group[0].module in self._producers

    def rescale(
        self,
        group: Sequence[Linear],
        inputs: torch.Tensor,
        gradients: Sequence[torch.Tensor],
        sensitivities: Sequence[tuple[torch.Tensor, torch.Tensor]],
    ) -> torch.Tensor | float:
        """Chooses the scales of the input that these loaded layers read, and returns them.

        Each layer has the loss's gradient at its input, and a sensitivity by row and by column.
        """
        producer = self._producers[group[0].module]
        roundings: list[Rounding] = []
        by_kind: dict[str, torch.Tensor] = {}
        for layer, gradient, sensitivity in zip(group, gradients, sensitivities, strict=True):
            if storage := self._types.get(layer.stored[0].name):
                roundings.append(Rounding.of_weights(layer.matrix.values, *sensitivity, storage))
                kind = storage.format.activations
                by_kind[kind] = gradient + by_kind.get(kind, 0)
        roundings += [Rounding.of_activations(inputs, g, kind) for kind, g in by_kind.items()]
        if (factors := best_scales(roundings, self._largest_divisors(producer))) is None:
            return 1.0
        self.row_scales[producer] = 1 / factors
        for weight in (self._model.weights[name] for name in self._model.weights_of(producer)):
            self.scales[f"rows {weight.name}"] = _ordered(1 / factors.numpy(), weight.change.rows)
        for weight in (layer.stored[0] for layer in group):
            self.scales[f"columns {weight.name}"] = _ordered(factors.numpy(), weight.change.columns)
        return factors

    def _largest_divisors(self, producer: Any) -> torch.Tensor:
        """A matrix's rows must stay large enough for the float16 scales of their blocks."""
        for layer in (x for x in layers_of(self._model, producer) if isinstance(x, Linear)):
            return (layer.matrix.values.abs().amax(1) / _SMALLEST_ROW).clamp(1, LARGEST_SCALE)
        return torch.full((len(producer.weight),), float(LARGEST_SCALE))


def _ordered(values: NDArray[np.float32], order: Any) -> NDArray[np.float32]:
    return values if order is None else values[order]


def _find_producer(
    model: StreamedModel, wiring: Wiring, part: Any, group: Sequence[Linear]
) -> str | None:
    """The name of the module whose outputs may be divided, if the group's columns are multiplied.

    `part` is a block or the head. Each module of the right width is tried, with only that part on.
    """
    is_head = part is model.head
    idle: dict[Any, Any] = {
        block: lambda hidden_states, *_, **__: wiring.as_output(hidden_states)
        for block in model.blocks
        if block is not part
    }
    tables = {*model.weights_of(model.embedding), *model.weights_of(model.head)}
    names = [*(name for name in model.outer if name not in tables), *model.weights_of(part)]
    shape, generator = (*TRIAL_SHAPE, model.embedding.embedding_dim), torch.Generator()
    tokens = torch.randn(shape, generator=generator.manual_seed(0))

    def run() -> torch.Tensor:
        network = model.network if is_head else model.body
        return network(inputs_embeds=tokens.clone(), use_cache=False)[0]

    with model.loaded(names), forwards_replaced(idle):
        before, readers = run(), [layer.matrix.values for layer in group]
        factors = (torch.arange(readers[0].shape[1]) % 3).exp2()
        _rescale_readers(readers, factors)
        is_silent = (run() - before).norm() <= 1e-3 * before.norm()
        _rescale_readers(readers, 1 / factors)
        if is_silent:
            raise _SilentBranchError
        linears = {x.module: x for x in layers_of(model, part) if isinstance(x, Linear)}
        for name, module in (model.network if is_head else part).named_modules():
            weight = linears[module].matrix.values if module in linears else None
            weight = module._parameters.get("weight") if weight is None else weight
            is_reader = any(module is layer.module for layer in group)
            if weight is None or weight.is_meta or is_reader or len(weight) != len(factors):
                continue
            offset = model.weights[f"{model.names[module]}.weight"].change.offset
            _rescale(weight, module, offset, readers, factors)
            after = run()
            _rescale(weight, module, offset, readers, 1 / factors)
            if (after - before).norm() <= 1e-5 * before.norm():
                return str(name)
    return None


def _rescale(
    weight: torch.Tensor, module: Any, offset: float, readers: list[Any], factors: torch.Tensor
) -> None:
    """`offset` is what the module adds to its weight as it runs."""
    weight.add_(offset).div_(factors.reshape(-1, *[1] * (weight.ndim - 1))).sub_(offset)
    if getattr(module, "bias", None) is not None:
        module.bias.div_(factors)
    _rescale_readers(readers, factors)


def _rescale_readers(readers: list[torch.Tensor], factors: torch.Tensor) -> None:
    for reader in readers:
        reader.mul_(factors)
