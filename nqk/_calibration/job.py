"""Calibrates a whole model, a block at a time, and hands its tensors to the file's writer."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import count
from pathlib import Path
from statistics import median

import torch

import nqk
from nqk._calibration.corpus import Corpus, gather
from nqk._calibration.fit import can_solve, fit_matrix, joined, plainly_rounded
from nqk._calibration.gradients import Trace
from nqk._calibration.inputs import LayerInput, Moments
from nqk._calibration.layers import Layer, Matrix, check_calibratable, find_wiring, layers_of
from nqk._calibration.lockstep import Lockstep
from nqk._calibration.sensitivity import Sensitivity
from nqk._calibration.settings import Settings
from nqk._calibration.store import Fitted, Solved, Store
from nqk._errors import OptionError, some_of
from nqk._formats import SOLVABLE
from nqk._inference.chats import prepared
from nqk._inference.model import StreamedModel, borrowed_torch
from nqk._inference.text import read_text
from nqk._inference.tokens import spread_samples
from nqk._model.tensors import Model
from nqk._storage import Storage

Targets = Mapping[str, Storage]
"""Each tensor that is to be quantized, by the file's name for it."""

_TABLE_ROWS_AT_ONCE = 4096
_TOKENS_FOR_A_COLUMN = 2


def _size(layer: Layer) -> int:
    return sum(math.prod(weight.shape) for weight in layer.stored)


class Job:
    """Making one refuses all that can be refused. The rest needs its `store` to be held."""

    def __init__(
        self, source: Model, targets: Targets, settings: Settings, destination: Path, aim: object
    ) -> None:
        """The `aim` is whatever else will change the targets before `run`, such as a size."""
        self._targets, self._settings, self._given = targets, settings, None
        sizes = settings.samples, settings.context
        given = settings.text and read_text(settings.text, math.prod(sizes), spread=True)
        with borrowed_torch():
            self._model = model = StreamedModel(source)
            check_calibratable(model)
            model.check_context(settings.context)
            self._layers = [layers_of(model, block) for block in model.blocks]
            self._tables = {
                model.weights[n].name: n for n in (model.head_name, model.embedding_name)
            }
            if aim is None and not self._solvable():
                raise OptionError(
                    "--calibrate has nothing to do: no layer changes to a format that GPTQ serves"
                    f" (int4, int8, {', '.join(SOLVABLE)})"
                )
            self._tokenizer = model.source.tokenizer()
            if given:
                text, self._tokenizer = prepared(given, self._tokenizer)
                self._given = spread_samples(text, given.path, self._tokenizer, *sizes)
                model.check_tokens(self._given)
            head_and_table = {*model.weights_of(model.head), *model.weights_of(model.embedding)}
            self._around_blocks = [name for name in model.outer if name not in head_and_table]
            with model.loaded(self._around_blocks):
                self._wiring = find_wiring(model, model.embedding.embedding_dim)
        heard = None if self._given is None else hashlib.sha256(self._given.data).hexdigest()
        job = sorted(targets.items()), aim, replace(settings, text=None), heard
        keys = getattr(source, "metadata", None)  # as --override-kv has left them
        adapter = model.source.adapter.files if model.source.adapter else []
        self.store = Store(destination, [*source.files, *adapter], (job, keys))
        self._solved: dict[str, Solved] = {}
        self._parts: dict[str, list[Fitted | None]] = {}
        self._borrowers: list[str] = []
        self._resumed = 0

    def _solvable(self) -> set[str]:
        stored = (w for layers in self._layers for layer in layers for w in layer.stored)
        names = {name for weight in stored for name in (weight.name, *weight.pieces)}
        targeted = (names | self._tables.keys()) & self._targets.keys()
        return {name for name in targeted if can_solve(self._targets[name])}

    def notes(self) -> Iterator[str]:
        yield from (*self._tokenizer.notes, *self._model.source.notes)
        if rounded := sorted(self._targets.keys() - self._solvable()):
            yield f"Rounded plainly, without calibration: {some_of(rounded)}."
        tokens = self._settings.samples * self._settings.context
        widest = max(
            max(layer.stored[-1].shape[-2:]) for layers in self._layers for layer in layers
        )
        if tokens < _TOKENS_FOR_A_COLUMN * widest:
            yield (
                f"{tokens:,} tokens are few for layers with {widest:,} inputs, which may overfit;"
                " raise --samples, and check the result with `nqk compare`."
            )
        for folder in self.store.others():
            yield f"{folder} holds unfinished work for another source, text or options."
        if self._resumed:
            yield f"Resumed after block {self._resumed} of {len(self._layers)}."
        if self._solved and len(self._corpus.held_out) and self._settings.damp is None:
            damps = sorted(solved.damp for solved in self._solved.values())
            share = median(solved.refit_share for solved in self._solved.values())
            yield (
                f"Held-out text chose dampings from {damps[0]:.2g} to {damps[-1]:.2g}. The median"
                f" layer has {median(damps):.2g}, and {share:.0%} of its refit."
            )
        if self._borrowers:
            yield (
                "Some experts saw few tokens, and lean on those of their layer:"
                f" {some_of(self._borrowers)}. More --samples would reach them."
            )
        if self._solved and (silent := sorted(self._solvable() - self._solved.keys())):
            yield f"Rounded plainly, since the text gave no input: {some_of(silent)}."

    @cached_property
    def _corpus(self) -> Corpus:
        self._model.check_finite()
        return gather(self._model, self._tokenizer, self._given, self._settings, self.store)

    def _trace(self, *, has_layers: bool) -> Trace:
        trace = Trace(self._model, self._wiring, self.store, has_layers=has_layers)
        tokens, steps, total = self._corpus.to_trace(), count(1), 2 * len(self._layers)
        with self._model.loaded(self._around_blocks):
            trace.run(
                *tokens, lambda: self._settings.progress("Tracing errors", next(steps), total)
            )
        self.store.save("tables", {name: rows.numpy() for name, rows in trace.tables.items()})
        return trace

    def sensitivities(self) -> Mapping[str, Sensitivity]:
        with borrowed_torch():
            return self._trace(has_layers=True).layers

    def aim_at(self, targets: Targets) -> None:
        self._targets = targets

    def run(self) -> Mapping[str, Solved]:
        """The solved tensors by name. They wait in the store."""
        if not self._solvable():
            return {}
        with borrowed_torch():
            corpus, streams = self._corpus, self._resume()
            if not self._resumed:
                self._solve_tables()
            self._solve_blocks(corpus, streams)
        return self._solved

    def _solve_tables(self) -> None:
        """They come first, since a tied head is also the input that the blocks are fitted to."""
        model = self._model
        for name in sorted(self._tables.keys() & self._solvable()):
            traced = self.store.load("tables") or self._trace(has_layers=False).tables
            rows, is_held = torch.as_tensor(traced[name]), self._corpus.to_trace()[1]
            moments = Moments(rows.shape[-1], 0)
            for part, is_held_out in ((rows[~is_held], False), (rows[is_held], True)):
                moments.add(part := part.flatten(0, 1), part[:, :0], is_held_out=is_held_out)
            inputs = LayerInput(moments, None)  # Too few tokens are traced for a given damping.
            with model.loaded([self._tables[name]]):
                for values in model.network.get_parameter(self._tables[name]).split(
                    _TABLE_ROWS_AT_ONCE
                ):
                    self._fit(Matrix(name, values), inputs)
            self._keep_parts()

    def _embedded(self, batches: list[torch.Tensor]) -> list[torch.Tensor]:
        """Each batch from the original table, then from the table as the file will hold it."""
        model = self._model
        name = model.weights[model.embedding_name].name
        with model.loaded(model.weights_of(model.embedding)):
            originals = [model.embedding(batch) for batch in batches]
            if name in self._solved:
                nqk.dequantize(self._solved[name].read(), out=model.embedding.weight.numpy())
            elif target := self._targets.get(name):
                for rows in model.embedding.weight.split(_TABLE_ROWS_AT_ONCE):
                    rows[...] = plainly_rounded(rows, target)
            return [torch.cat([originals.pop(0), model.embedding(batch)]) for batch in batches]

    def _solve_blocks(self, corpus: Corpus, streams: list[torch.Tensor]) -> None:
        model, finished, progress = self._model, self._resumed, self._settings.progress
        sizes = [sum(map(_size, layers)) for layers in self._layers]
        done, total = sum(sizes[:finished]), sum(sizes)
        stage = "Calibrating (resumed)" if finished else "Calibrating"

        def advance(layer: Layer, borrowers: list[int]) -> None:
            nonlocal done
            self._keep_parts()
            self._borrowers += (f"expert {n} of {layer.stored[-1].name}" for n in borrowers)
            done += _size(layer)
            progress(stage, done, total)

        progress(stage, done, total)
        lockstep = Lockstep(model, self._wiring, self._fit, self._settings.damp)
        batches, are_held_out = corpus.batches()
        with (
            lockstep.started(self._embedded(batches), are_held_out, finished, streams),
            model.loaded(self._around_blocks),
        ):
            for number, block in enumerate(model.blocks[finished:], finished + 1):
                with model.loaded(model.weights_of(block), is_block=True):
                    self._save_state(number, lockstep.run_block(advance))

    def _fit(self, matrix: Matrix, inputs: LayerInput) -> torch.Tensor:
        if (target := self._targets.get(matrix.name)) is None:
            return matrix.values
        try:
            values, fitted = fit_matrix(matrix, target, inputs, self._model.loras.get(matrix.name))
        except nqk.QuantizationError as error:
            raise nqk.QuantizationError(f"tensor {matrix.name}: {error}") from None
        self._parts.setdefault(matrix.name, []).append(fitted)
        return values

    def _keep_parts(self) -> None:
        """Stores the tensors that were just fitted. One that lacks a part is rounded plainly."""
        while self._parts:
            name, parts = self._parts.popitem()
            if len(whole := [part for part in parts if part]) == len(parts):
                self._solved[name] = self.store.save_fitted(name, joined(whole))

    def _save_state(self, finished: int, streams: list[torch.Tensor]) -> None:
        arrays = {f"stream{number}": stream.numpy() for number, stream in enumerate(streams)}
        facts = {"finished": finished, "names": list(self._solved), "borrowers": self._borrowers}
        self.store.save("state", facts | {"targets": self._targets_digest(), **arrays})

    def _targets_digest(self) -> str:
        return hashlib.sha256(ascii(sorted(self._targets.items())).encode()).hexdigest()

    def _resume(self) -> list[torch.Tensor]:
        """Takes up an earlier run's blocks, and returns the last one's outputs."""
        if (
            not (state := self.store.load("state"))
            or state.pop("targets") != self._targets_digest()
        ):
            return []
        for name in state.pop("names").tolist():
            if (fitted := self.store.load_fitted(name)) is None:
                self._solved.clear()
                return []
            self._solved[name] = Solved.of(self.store, name, fitted)
        self._resumed, self._borrowers = int(state.pop("finished")), state.pop("borrowers").tolist()
        return [torch.from_numpy(stream) for stream in state.values()]
