"""Calibrates a whole model, a block at a time, and hands its tensors to the file's writer."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import nqk
from nqk._calibration.fit import LayerInput, can_solve, fit_layer, plainly_rounded
from nqk._calibration.layers import Layer, check_calibratable, find_wiring, layers_of
from nqk._calibration.lockstep import Lockstep
from nqk._calibration.sampling import sample_text
from nqk._calibration.settings import Settings, StageProgress
from nqk._calibration.store import Fitted, Solved, Store
from nqk._files.errors import OptionError, some_of
from nqk._files.storage import Storage
from nqk._files.tensors import Model
from nqk._formats import SOLVABLE
from nqk._inference.model import StreamedModel, borrowed_torch
from nqk._inference.text import read_text
from nqk._inference.tokens import Tokens, spread_samples

_TOKENS_IN_A_BATCH = 512
_ROWS_ROUNDED_AT_ONCE = 4096
_TOKENS_FOR_A_COLUMN = 2


class Job:
    """Making one refuses all that can be refused. `run` does the work."""

    def __init__(
        self, source: Model, targets: Mapping[str, Storage], settings: Settings, destination: Path
    ) -> None:
        """`targets` has each tensor that is to be quantized, by the file's name for it."""
        self._targets, self._settings = targets, settings
        text = None if settings.text is None else read_text(settings.text)
        with borrowed_torch():
            self._model = model = StreamedModel(source)
            check_calibratable(model)
            model.check_context(settings.context)
            self._layers = [layers_of(model, block) for block in model.blocks]
            self._solvable = self._find_solvable()
            self._tokenizer = model.source.tokenizer()
            self._tokens = None if text is None else self._cut(text)
            head_and_table = {*model.weights_of(model.head), *model.weights_of(model.embedding)}
            self._around_blocks = [name for name in model.outer if name not in head_and_table]
            with model.loaded(self._around_blocks):
                self._wiring = find_wiring(model, model.embedding.embedding_dim)
        heard = None if self._tokens is None else hashlib.sha256(self._tokens.data).hexdigest()
        job = sorted(targets.items()), replace(settings, text=None), heard
        self._store = Store(destination, source.files, job)
        self._solved: dict[str, Solved] = {}
        self.notes = list(self._first_notes())

    def _find_solvable(self) -> set[str]:
        names = {layer.stored.name for layers in self._layers for layer in layers}
        solvable = {name for name in names & self._targets.keys() if can_solve(self._targets[name])}
        if not solvable:
            raise OptionError(
                "--calibrate has nothing to do: no layer of a block changes to a format that GPTQ"
                f" serves (int4, int8, {', '.join(SOLVABLE)})"
            )
        return solvable

    def _first_notes(self) -> Iterator[str]:
        yield from (*self._tokenizer.notes, *self._model.source.notes)
        if rounded := sorted(self._targets.keys() - self._solvable):
            yield f"Rounded plainly, without calibration: {some_of(rounded)}."
        tokens = self._settings.samples * self._settings.context
        widest = max(layer.matrix.shape[1] for layer in self._layers[0])
        if tokens < _TOKENS_FOR_A_COLUMN * widest:
            yield (
                f"{tokens:,} tokens are few for layers with {widest:,} inputs, which may overfit;"
                " raise --samples, and check the result with `nqk compare`."
            )
        for folder in self._store.others():
            yield f"{folder} holds unfinished work for another source, text or options."

    def _cut(self, text: str) -> Tokens:
        settings, path = self._settings, self._settings.text or Path()
        tokens = spread_samples(text, path, self._tokenizer, settings.samples, settings.context)
        self._model.check_tokens(tokens)
        return tokens

    @contextmanager
    def run(self) -> Iterator[Mapping[str, Solved]]:
        """Yields the solved tensors by name. They stay on disk until the block succeeds."""
        with self._store.held():
            with borrowed_torch():
                self._model.check_finite()
                if (tokens := self._tokens) is None:
                    tokens = sample_text(self._model, self._tokenizer, self._settings, self._store)
                self._calibrate(tokens, self._settings.progress)
            if silent := sorted(self._solvable - self._solved.keys()):
                note = f"Rounded plainly, since the text gave no input: {some_of(silent)}."
                self.notes.append(note)
            yield self._solved

    def _embedded(self, tokens: Tokens) -> list[torch.Tensor]:
        """Each batch from the original table, then from the table as the file will hold it."""
        model = self._model
        batches = torch.from_numpy(tokens).split(max(_TOKENS_IN_A_BATCH // tokens.shape[1], 1))
        with model.loaded(names := model.weights_of(model.embedding)):
            originals = [model.embedding(batch) for batch in batches]
            if target := self._targets.get(model.weights[names[0]].name):
                for rows in model.embedding.weight.split(_ROWS_ROUNDED_AT_ONCE):
                    rows[...] = plainly_rounded(rows, target)
            return [torch.cat([originals.pop(0), model.embedding(batch)]) for batch in batches]

    def _calibrate(self, tokens: Tokens, progress: StageProgress) -> None:
        model, (finished, streams) = self._model, self._resume()
        sizes = [sum(np.prod(layer.stored.shape) for layer in layers) for layers in self._layers]
        done, total = int(sum(sizes[:finished])), int(sum(sizes))
        stage = "Calibrating (resumed)" if finished else "Calibrating"

        def advance(layer: Layer) -> None:
            nonlocal done
            done += layer.matrix.numel()
            progress(stage, done, total)

        progress(stage, done, total)
        lockstep = Lockstep(model, self._wiring, self._fit)
        with (
            lockstep.started(self._embedded(tokens), finished, streams),
            model.loaded(self._around_blocks),
        ):
            for number, block in enumerate(model.blocks[finished:], finished + 1):
                with model.loaded(model.weights_of(block), is_block=True):
                    self._save_state(number, lockstep.run_block(advance))

    def _fit(self, layer: Layer, inputs: LayerInput, cross: torch.Tensor) -> torch.Tensor:
        if (target := self._targets.get(name := layer.stored.name)) is None:
            return layer.matrix
        try:
            matrix, fitted = fit_layer(layer, target, inputs, cross, self._settings.damp)
        except nqk.QuantizationError as error:
            raise nqk.QuantizationError(f"tensor {name}: {error}") from None
        if fitted:
            self._store.save_fitted(name, fitted)
            self._record(name, fitted)
        return matrix

    def _save_state(self, finished: int, streams: list[torch.Tensor]) -> None:
        arrays = {f"stream{number}": stream.numpy() for number, stream in enumerate(streams)}
        self._store.save("state", {"finished": finished, "names": list(self._solved), **arrays})

    def _resume(self) -> tuple[int, list[torch.Tensor]]:
        """How many blocks an earlier run finished, and the last one's outputs."""
        if not (state := self._store.load("state")):
            return 0, []
        for name in state.pop("names").tolist():
            if (fitted := self._store.load_fitted(name)) is None:
                self._solved.clear()
                return 0, []
            self._record(name, fitted)
        finished = int(state.pop("finished"))
        self.notes.append(f"Resumed after block {finished} of {len(self._layers)}.")
        return finished, [torch.from_numpy(stream) for stream in state.values()]

    def _record(self, name: str, fitted: Fitted) -> None:
        raised = fitted.damp if fitted.damp != self._settings.damp else None
        errors = fitted.output_error, fitted.plain_output_error
        self._solved[name] = Solved(self._store, name, *errors, raised)
