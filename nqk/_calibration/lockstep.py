"""Runs every batch through the model's own forward pass at once, pausing at each layer.

A layer can be fitted only after all tokens have reached it, and they can go on only once it is
fitted. With each batch in a coroutine, every product is computed once, and no architecture's
forward pass is copied here. A batch holds its sequences twice: for the original model, then for
the quantized one.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet

from nqk._calibration.experts import Fit, fit_experts
from nqk._calibration.inputs import LayerInput, Moments, tamed
from nqk._calibration.layers import Experts, Layer, Linear, Wiring, layers_of, product, stream_of
from nqk._errors import CheckpointError
from nqk._inference.model import StreamedModel, forwards_replaced


class _Batch(greenlet):  # type: ignore[misc]
    is_held_out: bool
    layer: Layer | None = None
    """Where it waits, or None at the end of a block."""
    values: Any
    """That layer's input, or the block's output."""
    drift: torch.Tensor
    """How far the residual stream is from the original's."""

    def wait(self, layer: Layer | None, values: Any) -> None:
        self.layer, self.values = layer, values
        self.parent.switch()


def _halves(values: torch.Tensor) -> torch.Tensor:
    return values.reshape(2, -1, values.shape[-1])


class Lockstep:
    def __init__(self, model: StreamedModel, wiring: Wiring, fit: Fit, damp: float | None) -> None:
        self._model, self._wiring, self._fit, self._damp = model, wiring, fit, damp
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
        """Takes over `streams`: the outputs of the last of the `finished` blocks, if any."""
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
        batch.drift = original - quantized
        output = forward(hidden_states, *more, **named)
        batch.wait(None, stream_of(output))
        return output

    def _run_linear(self, layer: Any, inputs: torch.Tensor) -> torch.Tensor:
        batch, matrix, (original, quantized) = getcurrent(), layer.matrix.values, _halves(inputs)
        if gain := self._wiring.writers.get(layer.role):
            expected = product(original, matrix)
            batch.drift.add_(expected, alpha=gain)  # Now it is what the layer should add.
            batch.wait(layer, inputs)
            outputs = torch.stack([expected, product(quantized, self._fitted)])
            batch.drift.sub_(outputs[1], alpha=gain)
        else:
            batch.wait(layer, inputs)
            outputs = torch.stack([product(original, matrix), product(quantized, self._fitted)])
        if layer.module.bias is not None:
            outputs += layer.module.bias
        return outputs.reshape(*inputs.shape[:-1], len(matrix))

    def _run_experts(self, layer: Any, *call: torch.Tensor) -> torch.Tensor:
        (batch := getcurrent()).wait(layer, call)
        return batch.values.reshape(call[0].shape)

    def run_block(self, advance: Callable[[Layer, list[int]], None]) -> list[torch.Tensor]:
        """Fits the next block's layers in the order that it calls them. Returns its outputs.

        `advance` is given each layer, and those of its experts that saw few tokens.
        """
        inputs = None
        while True:
            layer, inputs = self._run_to_next_layer(inputs)
            if layer is None:
                return [batch.values for batch in self._batches]
            if isinstance(layer, Experts):
                advance(layer, self._fit_experts(layer))
                continue
            assert inputs is not None
            self._fitted = self._fit(layer.matrix, inputs)
            inputs = None if layer.role in self._wiring.writers else inputs
            advance(layer, [])

    def _fit_experts(self, experts: Experts) -> list[int]:
        batches = self._batches
        call = tuple(torch.cat([_halves(b.values[n]) for b in batches], dim=1) for n in range(3))
        counts = [len(batch.values[0]) // 2 for batch in batches]
        is_held = torch.tensor([b.is_held_out for b in batches]).repeat_interleave(
            torch.tensor(counts)
        )
        outputs, borrowers = fit_experts(experts, call, is_held, self._fit, self._damp)
        for batch, output in zip(batches, outputs.split(counts, dim=1), strict=True):
            batch.values = output
        return borrowers

    def _run_to_next_layer(
        self, shared: LayerInput | None
    ) -> tuple[Layer | None, LayerInput | None]:
        """`shared` serves again if the layer reads the very input that the last one read."""
        first, moments, gain = self._batches[0], None, None
        for batch in self._batches:
            before = batch.values
            batch.switch()
            if batch.dead or (layer := batch.layer) is not first.layer:
                raise CheckpointError(
                    f"{self._model.source.path}: which layers run depends on the text, so nqk"
                    " cannot calibrate it"
                )
            if not isinstance(layer, Linear):
                shared = None
                continue
            gain = self._wiring.writers.get(layer.role)
            if shared and batch.values is before and not gain:
                continue
            original, quantized = _halves(batch.values)
            # Either one gives `E'Y` in the end, with no further product for each token.
            other = batch.drift / gain if gain else original - quantized
            if self._damp is None:
                factors = tamed(quantized, other)
                quantized, other = quantized * factors, other.mul_(factors)
            moments = moments or Moments(quantized.shape[1], other.shape[1])
            moments.add(quantized, other, is_held_out=batch.is_held_out)
        inputs = LayerInput(moments, self._damp, is_of_writer=bool(gain)) if moments else shared
        return first.layer, inputs
