"""Walks over a model's blocks, and lets a method fit each layer to the tokens that reach it.

A layer can be fitted only after all tokens have reached it, and they can go on only once it is
fitted. So each batch runs the model's own forward pass in a coroutine, which pauses at each layer.
Every product is computed once, and no architecture's forward pass is copied here. A batch holds its
sequences for the original model, and then again for each quantized one, which has its own method.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from greenlet import getcurrent, greenlet

from nqk._api.products import Packed, pack
from nqk._calibration.wiring import Kind, Wiring, kind_of, release, stream_of
from nqk._errors import CheckpointError, keyword
from nqk._inference.layers import Experts, Layer, Linear, layers_of, product
from nqk._inference.model import StreamedModel, forwards_replaced, rounded


class Method(Protocol):
    """A way to fit layers. Each array has a row for each token."""

    def activations(self, name: str) -> str:
        """The type to which the runtime will round the inputs of the tensor of this name."""

    def observe(
        self, inputs: torch.Tensor, other: torch.Tensor, *, is_residual: bool, is_held_out: bool
    ) -> None:
        """Takes one batch of the next layers' inputs in the quantized model.

        `other` is how far they are from the original's. For a residual projection, it is instead
        the output that would bring the residual stream back to the original's.
        """

    def fit(self, layers: Sequence[Linear]) -> list[torch.Tensor]:
        """The new weights of the layers that read what was observed."""

    def fit_experts(
        self, layer: Experts, call: tuple[torch.Tensor, ...], is_held_out: torch.Tensor
    ) -> torch.Tensor:
        """Fits them, and returns their output. `call` is the input, the experts' numbers and their
        weights. Those and the output have the two models along their first axis."""


class _Batch(greenlet):  # type: ignore[misc]
    is_held_out: bool
    layers: Sequence[Layer] = ()
    """Those at which it waits. There are none at the end of a block."""
    values: Any
    """The experts' call or their output, or else the block's output."""
    embedded: torch.Tensor
    block_input: torch.Tensor
    residual_error: torch.Tensor
    """The original's residual stream less each quantized model's."""

    def wait(self, layers: Sequence[Layer], values: Any = None) -> None:
        self.layers, self.values = layers, values
        self.parent.switch()


class Walk:
    def __init__(self, model: StreamedModel, wiring: Wiring, methods: Sequence[Method]) -> None:
        self._model, self._wiring, self._methods = model, wiring, methods
        self._batches: list[_Batch] = []
        self._matrices: list[dict[Linear, Packed]] = [{} for _ in range(1 + len(methods))]
        """The original model's, then each method's."""
        self._kinds: dict[Layer, Kind] = {}
        self._last_of_blocks: set[Linear] = set()

    @contextmanager
    def started(
        self,
        embedded: Sequence[torch.Tensor],
        are_held_out: Sequence[bool],
        finished: int,
        streams: list[torch.Tensor],
    ) -> Iterator[None]:
        """Starts each batch. `streams` are the outputs of the last of the `finished` blocks."""
        forwards: dict[Any, Any] = {}
        for index, block in enumerate(self._model.blocks):
            forward = partial(self._run_block, block.forward)
            forwards[block] = forward if index >= finished else self._skip_block
            layers = layers_of(self._model, block)
            forwards |= {x.module: partial(self._run_experts, x) for x in layers}
            self._kinds |= dict.fromkeys(layers, kind_of(layers))
            for group in (groups := self._wiring.groups(layers)):
                forwards |= {x.module: partial(self._run_linear, x, group) for x in group}
            self._last_of_blocks.update(*groups[-1:])
        for inputs, is_held_out in zip(embedded, are_held_out, strict=True):
            batch = _Batch(partial(self._model.body, inputs_embeds=inputs, use_cache=False))
            batch.values, batch.is_held_out = streams.pop(0) if finished else inputs, is_held_out
            batch.embedded = inputs
            self._batches.append(batch)
        try:
            with forwards_replaced(forwards):
                yield
        finally:
            while self._batches:
                self._batches.pop().throw()

    def run_block(self, advance: Callable[[Sequence[Layer]], None]) -> list[torch.Tensor]:
        """Fits the next block's layers in the order that it calls them. Returns its outputs."""
        while layers := self._run_to_next_layers():
            if isinstance(layers[0], Experts):
                self._fit_experts(layers[0])
            else:
                group = [layer for layer in layers if isinstance(layer, Linear)]
                for method, fitted in zip(self._methods, self._matrices[1:], strict=True):
                    fitted |= zip(group, map(pack, method.fit(group)), strict=True)
            advance(layers)
        return [batch.values for batch in self._batches]

    def _run_to_next_layers(self) -> Sequence[Layer]:
        for batch in self._batches:
            batch.switch()
            if batch.dead or batch.layers != self._batches[0].layers:
                raise CheckpointError(
                    f"{self._model.source.path}: which layers run depends on the text, so nqk"
                    f" cannot calibrate it; leave out {keyword('calibrate')}"
                )
        return batch.layers

    def _skip_block(self, *_: Any, **__: Any) -> Any:
        return self._wiring.as_output(getcurrent().values)

    def _run_block(
        self, forward: Any, hidden_states: torch.Tensor, *more: Any, **named: Any
    ) -> Any:
        batch = getcurrent()
        if batch.embedded is not hidden_states:
            release(batch.embedded)
        batch.block_input, streams = hidden_states, self._by_model(hidden_states)
        batch.residual_error = streams[0] - streams[1:]
        del streams
        output = forward(hidden_states, *more, **named)
        batch.wait((), stream_of(output))
        return output

    def _by_model(self, values: torch.Tensor) -> torch.Tensor:
        return values.reshape(len(self._matrices), -1, values.shape[-1])

    def _packed(self, layer: Linear, model: int) -> Packed:
        """The layer's matrix in one of the models. It is dropped once the last batch has it."""
        if layer not in (matrices := self._matrices[model]):
            matrices[layer] = pack(layer.matrix.values)
        return matrices.pop(layer) if getcurrent() is self._batches[-1] else matrices[layer]

    def _release_unread(self, layer: Linear, inputs: torch.Tensor) -> None:
        """Every batch waits with all that its forward pass holds, which is most of the memory."""
        if (place := (self._kinds[layer], layer.role)) in self._wiring.last_readers:
            release(inputs)
        if place in self._wiring.past_block_input:
            release(getcurrent().block_input)

    def _run_linear(self, layer: Linear, group: list[Linear], inputs: torch.Tensor) -> torch.Tensor:
        if gain := self._wiring.residual_gains.get(layer.role):
            return self._run_residual(layer, gain, inputs)
        batch, (original, *quantized) = getcurrent(), self._by_model(inputs)
        self._release_unread(layer, inputs)
        pairs = list(zip(self._methods, quantized, strict=True))
        if layer is group[0]:
            for method, values in pairs:
                # The group shares one Hessian, of its input in the type with the longest blocks.
                seen = rounded(values, max(method.activations(x.stored[0].name) for x in group))
                held = batch.is_held_out
                method.observe(seen, original - seen, is_residual=False, is_held_out=held)
                del seen
            batch.wait(group)
        outputs = torch.empty(len(self._matrices), len(original), layer.shape[0])
        product(original, self._packed(layer, 0), outputs[0])
        for model, (method, values) in enumerate(pairs, 1):
            seen = rounded(values, method.activations(layer.stored[0].name))
            product(seen, self._packed(layer, model), outputs[model])
        return layer.shaped(outputs, inputs.shape)

    def _run_residual(self, layer: Linear, gain: float, inputs: torch.Tensor) -> torch.Tensor:
        batch, streams, packed = getcurrent(), self._by_model(inputs), []
        expected = product(streams[0], self._packed(layer, 0))
        batch.residual_error.add_(expected, alpha=gain)  # Now it is what the layer should add.
        for model, method in enumerate(self._methods, 1):
            seen = rounded(streams[model], method.activations(layer.stored[0].name))
            wanted = batch.residual_error[model - 1] / gain
            method.observe(seen, wanted, is_residual=True, is_held_out=batch.is_held_out)
            # These inputs are the widest, and packed they take half the memory.
            packed.append(pack(seen))
        del streams, seen, wanted
        self._release_unread(layer, inputs)
        if is_last := layer in self._last_of_blocks:
            del batch.residual_error
        batch.wait([layer])
        found = (product(own, self._packed(layer, model)) for model, own in enumerate(packed, 1))
        outputs = torch.stack([expected, *found])
        if not is_last:
            batch.residual_error.sub_(outputs[1:], alpha=gain)
        return layer.shaped(outputs, inputs.shape)

    def _run_experts(self, layer: Layer, *call: torch.Tensor) -> torch.Tensor:
        (batch := getcurrent()).wait([layer], call)
        return batch.values.reshape(call[0].shape)

    def _fit_experts(self, experts: Experts) -> None:
        batches = self._batches
        call = [torch.cat([self._by_model(b.values[n]) for b in batches], dim=1) for n in range(3)]
        counts = [len(batch.values[0]) // len(self._matrices) for batch in batches]
        is_held_out = torch.tensor([batch.is_held_out for batch in batches])
        is_held_out = is_held_out.repeat_interleave(torch.tensor(counts))
        outputs = torch.empty_like(call[0])
        for model, method in enumerate(self._methods, 1):
            pair = slice(0, model + 1, model)
            outputs[pair] = method.fit_experts(experts, tuple(x[pair] for x in call), is_held_out)
        for batch, output in zip(batches, outputs.split(counts, dim=1), strict=True):
            batch.values = output
