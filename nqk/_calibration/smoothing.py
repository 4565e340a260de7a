"""Moves outliers out of the activations, which the runtime rounds to 8 bits in blocks.

An outlier channel coarsens its neighbours. So it is divided by a scale in the norm or the layer
that produces it, and the weights that read it are multiplied (SmoothQuant: Xiao et al., 2023). The
scales are powers of two, so the model computes the same in any float type.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import nqk
from nqk._calibration.wiring import TRIAL_SHAPE, Wiring, kind_of
from nqk._inference.layers import Layer, Linear, layers_of, packed_streaming
from nqk._inference.model import StreamedModel, forwards_replaced
from nqk._model.tensors import Bytes, Reader, StoredTensor

Scales = dict[str, NDArray[np.float32]]
"""By "rows NAME" or "columns NAME", with the file's names and in its order."""

_TOKENS_AT_THE_HEAD = 128  # of each sequence
_MOVED_SHARE = 0.5  # of an outlier's exponent
_LARGEST_SCALE, _SMALLEST_ROW = 32, 2**-7


class _SilentBranchError(Exception):
    """A trial shows nothing, since the layers have no effect on this block's output."""


@dataclass(frozen=True)
class _Rescaled(StoredTensor):
    original: StoredTensor
    row_scales: NDArray[np.float32] | None
    column_scales: NDArray[np.float32] | None

    @property
    def grain(self) -> int:
        return self.shape[-1] if self.shape[1:] else 1

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        def read(first: int, slab: Bytes) -> None:
            read_original(first, slab)
            stored = self.type.decode(slab).reshape(-1, self.grain)
            values = nqk.cast(stored, "float32")
            if self.row_scales is not None:
                values *= self.row_scales[first // self.grain :][: len(values), None]
            if self.column_scales is not None:
                values *= self.column_scales
            nqk.cast(values, stored.dtype.name, out=stored)

        with self.original.reader() as read_original:
            yield read


def rescaled(tensor: StoredTensor, scales: Scales) -> StoredTensor:
    rows, columns = (scales.get(f"{axis} {tensor.name}") for axis in ("rows", "columns"))
    if rows is None and columns is None:
        return tensor
    fields = tensor.name, tensor.shape, tensor.type, tensor.file, tensor.offset
    return _Rescaled(*fields, tensor, rows, columns)


def find_scales(
    model: StreamedModel,
    wiring: Wiring,
    tokens: torch.Tensor,
    may_change: Callable[[Sequence[str], Sequence[str]], bool],
) -> Scales:
    """`may_change` takes the names of the tensors that produce an input, and of its readers."""
    parts = {block: layers_of(model, block) for block in model.blocks}
    groups = {block: wiring.groups(layers) for block, layers in parts.items()}
    is_tied = model.weights[model.head_name].name == model.weights[model.embedding_name].name
    if not (is_tied or model.source.shares_last_norm):
        parts[model.head] = layers_of(model, model.head)
        groups[model.head] = [[head for head in parts[model.head] if isinstance(head, Linear)]]
    sizes = _channel_sizes(model, [group[0] for own in groups.values() for group in own], tokens)
    scales: Scales = {}
    producers: dict[object, str | None] = {}
    for part, own in groups.items():
        for group in own:
            exponents = _MOVED_SHARE * (sizes[group[0]] / sizes[group[0]].median()).log2()
            factors = exponents.nan_to_num(0).round().exp2().clamp(1, _LARGEST_SCALE).numpy()
            if (key := (kind_of(parts[part]), group[0].role)) not in producers:
                with suppress(_SilentBranchError):
                    producers[key] = _find_producer(model, wiring, part, group)
            if (role := producers.get(key)) is None:
                continue
            module = (model.network if part is model.head else part).get_submodule(role)
            made = [model.weights[name] for name in model.weights_of(module)]
            read = [layer.stored[0] for layer in group]
            factors = np.minimum(factors, _largest_divisors(model, parts[part], module))
            if factors.max() > 1 and may_change([w.name for w in made], [w.name for w in read]):
                scales |= {f"rows {w.name}": _ordered(1 / factors, w.change.rows) for w in made}
                scales |= {f"columns {w.name}": _ordered(factors, w.change.columns) for w in read}
    return scales


def _largest_divisors(model: StreamedModel, layers: Sequence[Layer], producer: Any) -> Any:
    """A matrix's rows must stay large enough for the float16 scales of their blocks."""
    for layer in (x for x in layers if x.module is producer and isinstance(x, Linear)):
        with model.loaded(model.weights_of(producer)):
            largest = layer.matrix.values.abs().amax(1)
        return (largest / _SMALLEST_ROW).log2().floor().exp2().clamp(min=1).numpy()
    return np.float32(_LARGEST_SCALE)


def _ordered(values: NDArray[np.float32], order: Any) -> NDArray[np.float32]:
    return values if order is None else values[order]


def _channel_sizes(
    model: StreamedModel, layers: Sequence[Linear], tokens: torch.Tensor
) -> dict[Linear, torch.Tensor]:
    """The RMS of each input channel, where every token counts alike."""
    sizes, kept = {}, min(tokens.shape[1] // 4, _TOKENS_AT_THE_HEAD)

    def note(layer: Linear, _module: Any, arguments: tuple[torch.Tensor, ...]) -> None:
        squares = arguments[0].flatten(0, -2).square()
        sizes[layer] = (squares / squares.mean(1, keepdim=True)).nan_to_num(0).mean(0).sqrt()

    with ExitStack() as stack, packed_streaming(model):
        for layer in layers:
            stack.callback(layer.module.register_forward_pre_hook(partial(note, layer)).remove)
        model.network(input_ids=tokens, use_cache=False, logits_to_keep=kept)
    return sizes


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
