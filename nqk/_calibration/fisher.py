"""One pass forward and back, which shows how much each layer's error moves the predictions.

Labels are drawn from the model itself, so squared gradients give the Fisher information, which is
the curvature of the KL divergence. Each block's input waits on disk for the backward pass.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import nqk
from nqk._api.products import pack
from nqk._calibration.hessians import outlier_token_weights, surviving_shares
from nqk._calibration.store import Store
from nqk._calibration.wiring import Wiring, stream_of
from nqk._formats import ACTIVATION_BLOCKS
from nqk._inference.layers import Experts, Linear, Matrix, layers_of, product
from nqk._inference.model import StreamedModel, forwards_replaced, rounded
from nqk._model.plan import Sensitivity

_TOKENS_AT_THE_HEAD = 256


class _Product(torch.autograd.Function):  # type: ignore[misc]
    """`inputs @ matrix.T`. `watch` is shown the gradients of the output and of the input."""

    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, matrix: torch.Tensor, watch: Any) -> Any:
        context.matrix, context.watch = matrix, watch
        return product(inputs, matrix)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        of_inputs = product(gradient, context.matrix.T)
        if context.watch:
            context.watch(gradient, of_inputs)
        return of_inputs, None, None


class _Recomputed(torch.autograd.Function):  # type: ignore[misc]
    """A block that keeps nothing in memory. `backward_pass` runs it again to find its gradient."""

    @staticmethod
    def forward(context: Any, stream: torch.Tensor, run: Any, backward_pass: Any) -> Any:
        context.backward_pass = backward_pass
        return run(stream)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return context.backward_pass(gradient), None, None


class BackwardPass:
    """`run` fills `tables`, and `layers` if `has_layers`. Both go by the file's names."""

    def __init__(
        self, model: StreamedModel, wiring: Wiring, store: Store, *, has_layers: bool
    ) -> None:
        self._model, self._wiring, self._store, self._has_layers = model, wiring, store, has_layers
        self.tables: dict[str, torch.Tensor] = {}
        """For the embedding and the head: by token, rows whose `X'X` is the Hessian."""
        self.layers: dict[str, Sensitivity] = {}
        self.activation_costs: dict[str, dict[str, float]] = {}
        """The KL divergence that rounding a matrix's inputs adds, by the type that they get."""
        self._frequencies: dict[str, torch.Tensor] = {}
        self._is_held = torch.empty(0)
        self._last_shares = torch.empty(0), torch.empty(0)

    def run(self, tokens: torch.Tensor, is_held: torch.Tensor, advance: Callable[[], None]) -> None:
        """`is_held` is by token. `advance` is called twice for each block."""
        model, self._is_held = self._model, is_held
        with model.loaded([model.embedding_name]):
            embedded = model.embedding(tokens).requires_grad_()
            gain = (embedded.norm() / model.embedding.weight[tokens].norm()).nan_to_num(1)
        last: list[torch.Tensor] = []

        def stop_at_head(hidden: torch.Tensor) -> torch.Tensor:
            last.append(hidden)
            return hidden[..., :1].detach()

        blocks = {b: partial(self._run_block, b, b.forward, advance) for b in model.blocks}
        forwards = {**blocks, model.head: stop_at_head}
        with torch.enable_grad(), forwards_replaced(forwards):
            model.network(inputs_embeds=embedded, use_cache=False)
            hidden = last[0].flatten(0, 1)
        gradient = self._through_head(hidden.detach())
        (gradient,) = torch.autograd.grad(hidden, embedded, gradient)
        if not gradient.isfinite().all():
            raise nqk.QuantizationError("the model's activations overflow float32")
        counts = tokens.flatten().bincount(minlength=model.embedding.num_embeddings)
        self._add_table(model.embedding_name, gain * gradient.flatten(0, 1), counts)
        for name, rows in self.tables.items() if self._has_layers else ():
            shares = surviving_shares(rows.flatten(0, 1), is_held.repeat_interleave(rows.shape[1]))
            columns = rows.square().sum((0, 1)) * shares / (2 * len(is_held))
            frequencies = self._frequencies[name] / rows.shape[1]
            self.layers[name] = Sensitivity(frequencies[None].numpy(), columns[None].numpy())

    def _add_table(self, weight: str, rows: torch.Tensor, counts: torch.Tensor) -> None:
        """A tied table's rows are read as often as they are predicted, so its Hessians add up."""
        name = self._model.weights[weight].name
        earlier = [self.tables[name]] if name in self.tables else []
        self.tables[name] = torch.cat([*earlier, rows[:, None]], dim=1)
        self._frequencies[name] = self._frequencies.get(name, 0) + counts / counts.sum().clamp(
            1e-30
        )

    def _through_head(self, hidden: torch.Tensor) -> torch.Tensor:
        """The loss's gradient at the head's input, a few tokens at a time."""
        model, generator = self._model, torch.Generator().manual_seed(0)
        gradients, sizes, by_token = [], [], torch.zeros(model.head.out_features)
        # The network may scale or cap its logits, so they pass through it with its blocks idle.
        forwards: dict[Any, Any] = {
            block: lambda hidden_states, *_, **__: self._wiring.as_output(hidden_states)
            for block in model.blocks
        }
        idle = torch.zeros(1, 1, model.embedding.embedding_dim)
        with model.loaded(model.weights_of(model.head)):
            (head,) = layers_of(model, model.head)
            assert isinstance(head, Linear)
            matrix, transposed = pack(head.matrix.values), pack(head.matrix.values.T)
            for part in hidden.split(_TOKENS_AT_THE_HEAD):
                raw = head.shaped(product(part, matrix), part.shape).requires_grad_()
                forwards[model.head] = lambda _, raw=raw: raw[None]
                with torch.enable_grad(), forwards_replaced(forwards):
                    logits = model.network(inputs_embeds=idle, use_cache=False).logits[0]
                if not (surprise := logits.detach().softmax(-1)).isfinite().all():
                    raise nqk.QuantizationError("the model's activations overflow float32")
                draws = torch.rand(len(part), 1, generator=generator)
                labels = torch.searchsorted(surprise.cumsum(-1), draws).clamp(max=len(by_token) - 1)
                surprise.scatter_add_(1, labels, -torch.ones_like(draws))
                (gradient,) = torch.autograd.grad(logits, raw, surprise)
                gradients.append(product(gradient, transposed))
                sizes.append(gradient.norm(dim=1, keepdim=True))
                by_token += gradient.square().sum(0)
        self._add_table(model.head_name, hidden * torch.cat(sizes), by_token)
        self._add_activation_costs(head.stored[0].name, hidden, gradient := torch.cat(gradients))
        return gradient

    def _run_block(
        self,
        block: Any,
        forward: Any,
        advance: Callable[[], None],
        hidden_states: torch.Tensor,
        *more: Any,
        **named: Any,
    ) -> Any:
        model, store, saved = self._model, self._store, f"input of {self._model.names[block]}"

        def run(stream: torch.Tensor, *, is_watched: bool) -> torch.Tensor:
            with forwards_replaced(dict(self._forwards(block, is_watched))):
                return stream_of(forward(stream, *more, **named))

        def forward_pass(stream: torch.Tensor) -> torch.Tensor:
            store.save(saved, {"stream": stream.detach().numpy()})
            advance()
            with model.loaded(model.weights_of(block), is_block=True):
                return run(stream, is_watched=False)

        def backward_pass(gradient: torch.Tensor) -> torch.Tensor:
            arrays = store.require(saved)
            store.remove(saved)
            stream = torch.from_numpy(arrays["stream"]).requires_grad_()
            with model.loaded(model.weights_of(block), is_block=True), torch.enable_grad():
                output = run(stream, is_watched=self._has_layers)
                (gradient,) = torch.autograd.grad(output, stream, gradient)
            self._last_shares = torch.empty(0), torch.empty(0)
            advance()
            return gradient

        return self._wiring.as_output(_Recomputed.apply(hidden_states, forward_pass, backward_pass))

    def _forwards(self, block: Any, is_watched: bool) -> Iterator[tuple[Any, Any]]:
        for layer in layers_of(self._model, block):
            run = self._run_experts if isinstance(layer, Experts) else self._run_linear
            yield layer.module, partial(run, layer, is_watched)

    def _run_linear(self, layer: Any, is_watched: bool, inputs: torch.Tensor) -> torch.Tensor:
        rows, matrix = inputs.flatten(0, -2), layer.matrix
        watch = is_watched and partial(self._note, matrix, (0, 1), rows, self._shares(inputs))
        return layer.shaped(_Product.apply(rows, matrix.values, watch), inputs.shape)

    def _run_experts(self, layer: Any, is_watched: bool, *call: torch.Tensor) -> torch.Tensor:
        shares = self._shares(call[0]) if is_watched else 1.0

        def multiply(expert: int, stage: int, values: torch.Tensor) -> torch.Tensor:
            parts = []
            for matrix in [*layer.matrices(expert)][stage]:
                place = (expert, layer.count) if matrix.is_stacked else (0, 1)
                watch = partial(self._note, matrix, place, values, 1.0 if stage else shares)
                parts.append(_Product.apply(values, matrix.values, is_watched and watch))
            return torch.cat(parts, dim=1)

        return layer.run(multiply, *call)

    def _add_activation_costs(self, name: str, inputs: Any, gradient: torch.Tensor) -> None:
        costs = self.activation_costs.setdefault(name, {})
        for kind, (size, _) in ACTIVATION_BLOCKS.items() if self._has_layers else ():
            if inputs.shape[1] % size == 0:
                errors = (rounded(inputs, kind) - inputs.detach()).mul_(gradient).square_().sum()
                costs[kind] = costs.get(kind, 0) + float(errors) / (2 * len(self._is_held))

    def _shares(self, inputs: torch.Tensor) -> torch.Tensor:
        if self._last_shares[0] is not inputs:  # Several layers in a row read the same.
            rows = inputs.detach().flatten(0, -2)
            self._last_shares = (
                inputs,
                surviving_shares(rows * outlier_token_weights(rows), self._is_held),
            )
        return self._last_shares[1]

    def _note(
        self,
        matrix: Matrix,
        place: tuple[int, int],
        inputs: torch.Tensor,
        shares: torch.Tensor | float,
        gradient: torch.Tensor,
        input_gradient: torch.Tensor,
    ) -> None:
        """`place` is the expert's number, and how many the file's tensor holds."""
        self._add_activation_costs(matrix.name, inputs, input_gradient)
        squares = gradient.detach().flatten(0, -2).square()
        rows, by_token = squares.sum(0) / (2 * len(self._is_held)), squares.sum(1)
        columns = by_token @ inputs.detach().flatten(0, -2).square() / by_token.sum()
        pair = rows.numpy(), (columns.nan_to_num(1) * shares).numpy()
        empty = Sensitivity(*(np.zeros((place[1], len(values)), np.float32) for values in pair))
        whole, orders = (
            self.layers.setdefault(matrix.name, empty),
            (matrix.change.rows, matrix.change.columns),
        )
        for array, values, order in zip(whole, pair, orders, strict=True):
            array[place[0]] = values if order is None else values[order]
