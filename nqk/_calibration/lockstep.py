"""Runs every batch through the model's own forward pass at once, pausing at each linear layer.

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

from nqk._calibration.fit import LayerInput
from nqk._calibration.layers import Layer, Wiring, layers_of, stream_of
from nqk._files.errors import CheckpointError
from nqk._inference.model import StreamedModel, forwards_replaced

Fit = Callable[[Layer, LayerInput, torch.Tensor], torch.Tensor]
"""Takes a layer, `Y'Y`, and `E'Y` for the error `E` of its output. Gives its new matrix."""

_STRIP = 192


class Moments:
    """`Y'Y` for a layer's quantized input `Y`, and `Z'Y` for other values `Z` of those tokens."""

    def __init__(self, columns: int, other_columns: int) -> None:
        self._lower = torch.zeros(columns, columns, dtype=torch.float32)
        self.cross = torch.zeros(other_columns, columns, dtype=torch.float32)

    def add(self, inputs: torch.Tensor, other: torch.Tensor) -> None:
        # Strips that stop at the diagonal take about half the work of the whole product.
        for top in range(0, len(self._lower), _STRIP):
            end = top + _STRIP
            self._lower[top:end, :end].addmm_(inputs[:, top:end].T, inputs[:, :end])
        self.cross.addmm_(other.T, inputs)

    def hessian(self) -> torch.Tensor:
        """Mirrored in place, since a wide layer's takes most of a gigabyte."""
        lower = self._lower.tril_()
        for top in range(0, len(lower), _STRIP):
            end = top + _STRIP
            lower[top:end, top:] += lower[top:, top:end].tril(-1).T
        return lower


class _Batch(greenlet):  # type: ignore[misc]
    layer: Layer | None = None
    """Where it waits, or None at the end of a block."""
    values: torch.Tensor
    """That layer's input, or the block's output."""
    drift: torch.Tensor
    """How far the residual stream is from the original's."""

    def wait(self, layer: Layer | None, values: torch.Tensor) -> None:
        self.layer, self.values = layer, values
        self.parent.switch()


def _halves(values: torch.Tensor) -> torch.Tensor:
    return values.reshape(2, -1, values.shape[-1])


def _product(inputs: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """`inputs @ matrix.T`. As a convolution it goes to oneDNN, which beats MKL on AMD's CPUs."""
    image = inputs[None, None].permute(0, 3, 1, 2)
    return torch.conv2d(image, matrix[:, :, None, None]).permute(0, 2, 3, 1)[0, 0]


class Lockstep:
    def __init__(self, model: StreamedModel, wiring: Wiring, fit: Fit) -> None:
        self._model, self._wiring, self._fit = model, wiring, fit
        self._batches: list[_Batch] = []
        self._fitted = torch.empty(0)

    @contextmanager
    def started(
        self, embedded: Sequence[torch.Tensor], finished: int, streams: list[torch.Tensor]
    ) -> Iterator[None]:
        """Takes over `streams`: the outputs of the last of the `finished` blocks, if any."""
        forwards: dict[Any, Any] = {}
        for index, block in enumerate(self._model.blocks):
            forward = partial(self._run_block, block.forward)
            forwards[block] = forward if index >= finished else self._skip_block
            for layer in layers_of(self._model, block):
                forwards[layer.module] = partial(self._run_layer, layer)
        for inputs in embedded:
            batch = _Batch(partial(self._model.body, inputs_embeds=inputs, use_cache=False))
            batch.values = streams.pop(0) if finished else inputs
            self._batches.append(batch)
        try:
            with forwards_replaced(forwards):
                yield
        finally:
            while self._batches:
                self._batches.pop().throw()

    def _skip_block(self, *_: Any, **__: Any) -> Any:
        stream, length = getcurrent().values, self._wiring.output_length
        return stream if length is None else (stream, *[None] * (length - 1))

    def _run_block(
        self, forward: Any, hidden_states: torch.Tensor, *more: Any, **named: Any
    ) -> Any:
        batch, (original, quantized) = getcurrent(), _halves(hidden_states)
        batch.drift = original - quantized
        output = forward(hidden_states, *more, **named)
        batch.wait(None, stream_of(output))
        return output

    def _run_layer(self, layer: Layer, inputs: torch.Tensor) -> torch.Tensor:
        batch, matrix, (original, quantized) = getcurrent(), layer.matrix, _halves(inputs)
        if layer.role in self._wiring.writers:
            expected = _product(original, matrix)
            batch.drift += expected  # Now it is what the layer should add to the stream.
            batch.wait(layer, inputs)
            outputs = torch.stack([expected, _product(quantized, self._fitted)])
            batch.drift -= outputs[1]
        else:
            batch.wait(layer, inputs)
            outputs = torch.stack([_product(original, matrix), _product(quantized, self._fitted)])
        if layer.module.bias is not None:
            outputs += layer.module.bias
        return outputs.reshape(*inputs.shape[:-1], len(matrix))

    def run_block(self, advance: Callable[[Layer], None]) -> list[torch.Tensor]:
        """Fits the next block's layers in the order that it calls them. Returns its outputs."""
        shared = None
        while True:
            layer, moments = self._run_to_next_layer(shared)
            if layer is None or moments is None:
                return [batch.values for batch in self._batches]
            is_writer = layer.role in self._wiring.writers
            if moments is not shared:
                inputs = LayerInput(moments.hessian(), may_be_shared=not is_writer)
            matrix, hessian = layer.matrix, inputs.hessian
            cross = moments.cross - matrix @ hessian if is_writer else matrix @ moments.cross
            self._fitted = self._fit(layer, inputs, cross)
            shared = None if is_writer else moments
            advance(layer)

    def _run_to_next_layer(self, shared: Moments | None) -> tuple[Layer | None, Moments | None]:
        """`shared` serves again if the layer reads the very input that the last one read."""
        first, moments = self._batches[0], None
        for batch in self._batches:
            before = batch.values
            batch.switch()
            if batch.dead or (layer := batch.layer) is not first.layer:
                raise CheckpointError(
                    f"{self._model.source.path}: which layers run depends on the text, so nqk"
                    " cannot calibrate it"
                )
            if layer is None:
                continue
            is_writer = layer.role in self._wiring.writers
            if shared and batch.values is before and not is_writer:
                moments = shared
                continue
            original, quantized = _halves(batch.values)
            # Either one gives `E'Y` in the end, with no further product for each token.
            other = batch.drift if is_writer else original - quantized
            moments = moments or Moments(quantized.shape[1], other.shape[1])
            moments.add(quantized, other)
        return first.layer, moments
