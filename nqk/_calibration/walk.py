"""Walks over a model's blocks, and lets a method fit each layer to the tokens that reach it.

A layer can be fitted only after all tokens have reached it, and they can go on only once it is
fitted. So each batch runs the model's own forward pass in a coroutine, which pauses at each layer.
Every product is computed once, and no architecture's forward pass is copied here. A batch holds its
sequences twice: for the original model, then for the quantized one.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from greenlet import getcurrent, greenlet

from nqk._calibration.layers import Experts, Layer, Linear, Wiring, layers_of, product, stream_of
from nqk._errors import CheckpointError
from nqk._inference.model import StreamedModel, forwards_replaced


class Method(Protocol):
    """A way to fit layers. Each array has a row for each token."""

    def observe(
        self,
        original: torch.Tensor,
        quantized: torch.Tensor,
        wanted: torch.Tensor | None,
        is_held_out: bool,
    ) -> None:
        """Takes one batch of the next layer's inputs, in both models.

        A residual projection also gets the outputs that would bring the quantized model's residual
        stream back to the original's.
        """

    def fit(self, layer: Linear) -> torch.Tensor:
        """The layer's new weights. If nothing new was observed, it reads what the last one read."""

    def fit_experts(
        self, layer: Experts, call: tuple[torch.Tensor, ...], is_held_out: torch.Tensor
    ) -> torch.Tensor:
        """Fits them, and returns their output. `call` is the input, the experts' numbers and their
        weights. Those and the output have the two models along their first axis."""


class _Batch(greenlet):  # type: ignore[misc]
    is_held_out: bool
    layer: Layer | None = None
    """Where it waits, or None at the end of a block."""
    values: Any
    """That layer's input, or the block's output."""
    residual_error: torch.Tensor
    """The original's residual stream less the quantized model's."""

    def wait(self, layer: Layer | None, values: Any) -> None:
        self.layer, self.values = layer, values
        self.parent.switch()


def _halves(values: torch.Tensor) -> torch.Tensor:
    return values.reshape(2, -1, values.shape[-1])


class Walk:
    def __init__(self, model: StreamedModel, wiring: Wiring, method: Method) -> None:
        self._model, self._wiring, self._method = model, wiring, method
        self._batches: list[_Batch] = []
        self._fitted = torch.empty(0)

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
            for layer in layers_of(self._model, block):
                run = self._run_linear if isinstance(layer, Linear) else self._run_experts
                forwards[layer.module] = partial(run, layer)
        for inputs, is_held_out in zip(embedded, are_held_out, strict=True):
            batch = _Batch(partial(self._model.body, inputs_embeds=inputs, use_cache=False))
            batch.values, batch.is_held_out = streams.pop(0) if finished else inputs, is_held_out
            self._batches.append(batch)
        try:
            with forwards_replaced(forwards):
                yield
        finally:
            while self._batches:
                self._batches.pop().throw()

    def _skip_block(self, *_: Any, **__: Any) -> Any:
        return self._wiring.as_output(getcurrent().values)

    def _run_block(
        self, forward: Any, hidden_states: torch.Tensor, *more: Any, **named: Any
    ) -> Any:
        batch, (original, quantized) = getcurrent(), _halves(hidden_states)
        batch.residual_error = original - quantized
        output = forward(hidden_states, *more, **named)
        batch.wait(None, stream_of(output))
        return output

    def _run_linear(self, layer: Any, inputs: torch.Tensor) -> torch.Tensor:
        batch, matrix, (original, quantized) = getcurrent(), layer.matrix.values, _halves(inputs)
        if gain := self._wiring.residual_gains.get(layer.role):
            expected = product(original, matrix)
            batch.residual_error.add_(expected, alpha=gain)  # Now it is what the layer should add.
            batch.wait(layer, inputs)
            outputs = torch.stack([expected, product(quantized, self._fitted)])
            batch.residual_error.sub_(outputs[1], alpha=gain)
        else:
            batch.wait(layer, inputs)
            outputs = torch.stack([product(original, matrix), product(quantized, self._fitted)])
        if layer.module.bias is not None:
            outputs += layer.module.bias
        return outputs.reshape(*inputs.shape[:-1], len(matrix))

    def _run_experts(self, layer: Any, *call: torch.Tensor) -> torch.Tensor:
        (batch := getcurrent()).wait(layer, call)
        return batch.values.reshape(call[0].shape)

    def run_block(self, advance: Callable[[Layer], None]) -> list[torch.Tensor]:
        """Fits the next block's layers in the order that it calls them. Returns its outputs."""
        may_share = False
        while layer := self._run_to_next_layer(may_share):
            if isinstance(layer, Experts):
                self._fit_experts(layer)
            else:
                self._fitted = self._method.fit(layer)
            may_share = isinstance(layer, Linear) and layer.role not in self._wiring.residual_gains
            advance(layer)
        return [batch.values for batch in self._batches]

    def _fit_experts(self, experts: Experts) -> None:
        batches = self._batches
        call = tuple(torch.cat([_halves(b.values[n]) for b in batches], dim=1) for n in range(3))
        counts = [len(batch.values[0]) // 2 for batch in batches]
        is_held_out = torch.tensor([batch.is_held_out for batch in batches])
        outputs = self._method.fit_experts(
            experts, call, is_held_out.repeat_interleave(torch.tensor(counts))
        )
        for batch, output in zip(batches, outputs.split(counts, dim=1), strict=True):
            batch.values = output

    def _run_to_next_layer(self, may_share: bool) -> Layer | None:
        """Shows the layer's input to the method, unless the last layer read the very same."""
        for batch in self._batches:
            before = batch.values
            batch.switch()
            if batch.dead or (layer := batch.layer) is not self._batches[0].layer:
                raise CheckpointError(
                    f"{self._model.source.path}: which layers run depends on the text, so nqk"
                    " cannot calibrate it"
                )
            if isinstance(layer, Linear):
                gain = self._wiring.residual_gains.get(layer.role)
                if gain or not (may_share and batch.values is before):
                    wanted = batch.residual_error / gain if gain else None
                    original, quantized = _halves(batch.values)
                    self._method.observe(original, quantized, wanted, batch.is_held_out)
        return layer
