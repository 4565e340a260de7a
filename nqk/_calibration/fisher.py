"""One pass forward and back, which shows how much each layer's error moves the predictions.

Labels are drawn from the model itself, so squared gradients give the Fisher information, which is
the curvature of the KL divergence. Each block's input waits on disk for the backward pass.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import nqk
from nqk._api.products import pack
from nqk._calibration.hessians import surviving_shares
from nqk._calibration.row_feedback import RowFeedback
from nqk._calibration.smoothing import Scales, Smoothing
from nqk._calibration.store import Store
from nqk._calibration.wiring import Wiring, stream_of
from nqk._errors import OVERFLOW
from nqk._formats import ACTIVATION_BLOCKS
from nqk._inference.layers import Experts, Layer, Linear, Matrix, layers_of, product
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


class _Gradients(NamedTuple):
    """What the backward pass found at one matrix. It sums the squares of the output's gradient."""

    inputs: torch.Tensor
    of_inputs: torch.Tensor
    by_row: torch.Tensor
    by_token: torch.Tensor
    feedback: RowFeedback | None = None

    @classmethod
    def of(cls, inputs: torch.Tensor, gradient: torch.Tensor, of_inputs: Any) -> "_Gradients":
        squares = gradient.square()
        return cls(inputs.detach(), of_inputs, squares.sum(0), squares.sum(1))


class BackwardPass:
    """`run` fills the public fields, which go by the file's names and are for rescaled tensors.

    `layers` and `activation_costs` are whole only if `has_layers`. The pass also has `smoothing`
    choose its scales, and saves a `RowFeedback` for each tensor `with_feedback` that gains by one.
    """

    def __init__(
        self,
        model: StreamedModel,
        wiring: Wiring,
        store: Store,
        smoothing: Smoothing,
        *,
        with_feedback: Collection[str],
        has_layers: bool,
    ) -> None:
        self._model, self._wiring, self._store, self._smoothing = model, wiring, store, smoothing
        self._with_feedback, self._has_layers = with_feedback, has_layers
        self.saved_feedback: list[str] = []
        self.tables: dict[str, torch.Tensor] = {}
        """For the embedding and the head: by token, rows whose `X'X` is the Hessian."""
        self.first_token_weights: dict[str, float] = {}
        """What an error costs in a sequence's first token, over what it costs in another."""
        self.layers: dict[str, Sensitivity] = {}
        self.activation_costs: dict[str, dict[str, float]] = {}
        """The KL divergence that rounding a matrix's inputs adds, by the type that they get."""
        self._frequencies: dict[str, torch.Tensor] = {}
        self._is_held = self._is_first = torch.empty(0)
        self._gradients: dict[Any, _Gradients] = {}
        """By module, for the block that the pass is in."""

    def run(self, tokens: torch.Tensor, is_held: torch.Tensor, advance: Callable[[], None]) -> None:
        """`is_held` is by token. `advance` is called twice for each block."""
        self._is_first = torch.arange(tokens.numel()) % tokens.shape[1] == 0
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
            model.network(inputs_embeds=embedded.clone(), use_cache=False)
            hidden = last[0].flatten(0, 1)
        gradient = self._through_head(hidden.detach())
        (gradient,) = torch.autograd.grad(hidden, embedded, gradient)
        if not gradient.isfinite().all():
            raise nqk.QuantizationError(OVERFLOW)
        counts = tokens.flatten().bincount(minlength=model.embedding.num_embeddings)
        self._add_table(model.embedding_name, gain * gradient.flatten(0, 1), counts)
        for name in self.tables if self._has_layers else ():
            self.layers[name] = Sensitivity(*(x[None].numpy() for x in self._of_table(name)))
        self._follow_scales(self._smoothing.scales)

    def _of_table(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        """The sensitivity of the embedding or the head, by row and by column."""
        rows = self.tables[name]
        is_held = self._is_held.repeat_interleave(rows.shape[1])
        shares = surviving_shares(rows.flatten(0, 1), is_held, torch.zeros_like(is_held), 1)[0]
        columns = rows.square().sum((0, 1)) * shares / (2 * len(rows))
        return self._frequencies[name] / rows.shape[1], columns

    def _follow_scales(self, scales: Scales) -> None:
        for name, sensitivity in self.layers.items():
            for axis, costs in zip(("rows", "columns"), sensitivity, strict=True):
                costs /= np.square(scales.get(f"{axis} {name}", 1))
        for name, rows in self.tables.items():
            rows /= torch.as_tensor(scales.get(f"columns {name}", 1))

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
                    raise nqk.QuantizationError(OVERFLOW)
                draws = torch.rand(len(part), 1, generator=generator)
                labels = torch.searchsorted(surprise.cumsum(-1), draws).clamp(max=len(by_token) - 1)
                surprise.scatter_add_(1, labels, -torch.ones_like(draws))
                (gradient,) = torch.autograd.grad(logits, raw, surprise)
                gradients.append(product(gradient, transposed))
                sizes.append(gradient.norm(dim=1, keepdim=True))
                by_token += gradient.square().sum(0)
            self._add_table(model.head_name, hidden * torch.cat(sizes), by_token)
            name, gradient = head.stored[0].name, torch.cat(gradients)
            scales: torch.Tensor | float = 1.0
            if self._smoothing.can_rescale([head]):
                scales = self._smoothing.rescale([head], hidden, [gradient], [self._of_table(name)])
        self._add_activation_costs(name, hidden, gradient, scales)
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
                output = run(stream.clone(), is_watched=True)
                (gradient,) = torch.autograd.grad(output, stream, gradient)
                with torch.no_grad():
                    # Last first, since an input's scales are also those of an earlier layer's rows.
                    for group in reversed(self._wiring.groups(layers_of(model, block))):
                        self._measure(group)
            advance()
            return gradient

        return self._wiring.as_output(_Recomputed.apply(hidden_states, forward_pass, backward_pass))

    def _forwards(self, block: Any, is_watched: bool) -> Iterator[tuple[Any, Any]]:
        for layer in layers_of(self._model, block):
            run = self._run_experts if isinstance(layer, Experts) else self._run_linear
            yield layer.module, partial(run, layer, is_watched)

    def _run_linear(self, layer: Any, is_watched: bool, inputs: torch.Tensor) -> torch.Tensor:
        def watch(gradient: torch.Tensor, of_inputs: torch.Tensor) -> None:
            found, matrix = _Gradients.of(rows, gradient, of_inputs), layer.matrix
            # A transposed matrix's rows share their scales, so they are rounded together.
            if matrix.name in self._with_feedback and not matrix.is_transposed:
                feedback = RowFeedback.of(matrix.values, gradient, self._is_held, self._is_first)
                found = found._replace(feedback=feedback)
            self._gradients[layer.module] = found

        rows = inputs.flatten(0, -2)
        outputs = _Product.apply(rows, layer.matrix.values, is_watched and watch)
        return layer.shaped(outputs, inputs.shape)

    def _run_experts(self, layer: Any, is_watched: bool, *call: torch.Tensor) -> torch.Tensor:
        shares, is_measured = torch.ones(1), is_watched and self._has_layers
        if is_measured:
            shares = surviving_shares(call[0].detach(), self._is_held, self._is_first, 1)[0]

        def watch(matrix: Matrix, expert: int, stage: int, inputs: Any, *gradients: Any) -> None:
            found = _Gradients.of(inputs, *gradients)
            self._add_activation_costs(matrix.name, found.inputs, found.of_inputs)
            columns = found.by_token @ found.inputs.square() * (1 if stage else shares)
            place = (expert, layer.count) if matrix.is_stacked else (0, 1)
            self._note(matrix, place, *self._sensitivity(found, columns))

        def multiply(expert: int, stage: int, values: torch.Tensor) -> torch.Tensor:
            parts = []
            for matrix in [*layer.matrices(expert)][stage]:
                own_watch = is_measured and partial(watch, matrix, expert, stage, values)
                parts.append(_Product.apply(values, matrix.values, own_watch))
            return torch.cat(parts, dim=1)

        outputs = layer.run(multiply, *call)
        if is_watched:
            outputs.register_hook(lambda g: self._weigh_first_tokens(layer, g.square().sum(1)))
        return outputs

    def _weigh_first_tokens(self, layer: Layer, by_token: torch.Tensor) -> None:
        ratio = by_token[self._is_first].mean() / by_token[~self._is_first].mean()
        self.first_token_weights[layer.stored[0].name] = float(ratio.nan_to_num(1, 1))

    def _measure(self, whole_group: Sequence[Linear]) -> None:
        """Takes the gradients of layers that read one input, and has that input rescaled."""
        group = [layer for layer in whole_group if layer.module in self._gradients]
        found = [self._gradients.pop(layer.module) for layer in group]
        for layer, own in zip(group, found, strict=True):
            self._weigh_first_tokens(layer, own.by_token)
            if feedback := own.feedback:
                own.by_row[feedback.rows] *= feedback.share
                if layer.module in self._smoothing.row_scales:
                    feedback = feedback.for_rows_times(self._smoothing.row_scales[layer.module])
                feedback.save(self._store, layer.matrix.name)
                self.saved_feedback.append(layer.matrix.name)
        can_rescale = len(group) == len(whole_group) and self._smoothing.can_rescale(group)
        if not (group and (can_rescale or self._has_layers)):
            return
        inputs, is_first = found[0].inputs, self._is_first
        weight = max(self.first_token_weights[layer.stored[0].name] for layer in group)
        shares = surviving_shares(inputs, self._is_held, is_first, weight)
        kinds, squares = torch.stack([~is_first, is_first]), inputs.square()
        sensitivities = [
            self._sensitivity(own, ((kinds * own.by_token) @ squares * shares).sum(0))
            for own in found
        ]
        gradients = [own.of_inputs for own in found]
        scales: torch.Tensor | float = 1.0
        if can_rescale:
            scales = self._smoothing.rescale(group, inputs, gradients, sensitivities)
        for layer, gradient, sensitivity in zip(group, gradients, sensitivities, strict=True):
            self._note(layer.matrix, (0, 1), *sensitivity)
            self._add_activation_costs(layer.matrix.name, inputs, gradient, scales)

    def _sensitivity(
        self, found: _Gradients, columns: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`columns` are the inputs' squares, summed with the weights `by_token`."""
        rows = found.by_row / (2 * len(self._is_held))
        return rows, (columns / found.by_token.sum()).nan_to_num(1)

    def _add_activation_costs(
        self, name: str, inputs: torch.Tensor, gradient: torch.Tensor, scales: Any = 1.0
    ) -> None:
        if not self._has_layers:
            return
        inputs, gradient = inputs / scales, gradient * scales
        costs = self.activation_costs.setdefault(name, {})
        for kind, (size, _) in ACTIVATION_BLOCKS.items():
            if inputs.shape[1] % size == 0:
                errors = (rounded(inputs, kind) - inputs).mul_(gradient).square_().sum()
                costs[kind] = costs.get(kind, 0) + float(errors) / (2 * len(self._is_held))

    def _note(self, matrix: Matrix, place: tuple[int, int], *sensitivity: torch.Tensor) -> None:
        """`place` is the expert's number, and how many the file's tensor holds."""
        empty = Sensitivity(*(np.zeros((place[1], len(x)), np.float32) for x in sensitivity))
        whole = self.layers.setdefault(matrix.name, empty)
        orders = matrix.change.rows, matrix.change.columns
        for array, values, order in zip(whole, sensitivity, orders, strict=True):
            array[place[0]] = values.numpy() if order is None else values.numpy()[order]
