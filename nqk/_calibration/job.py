"""Calibrates a whole model, a block at a time, and hands its tensors to the file's writer."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import nqk
from nqk._calibration.fit import LayerInput, can_solve, fit_layer, plainly_rounded
from nqk._calibration.layers import Layer, find_wiring, layers_of
from nqk._calibration.lockstep import Lockstep
from nqk._calibration.model import StreamedModel
from nqk._calibration.outcome import Calibration, Tensor
from nqk._calibration.sampling import sample_text
from nqk._calibration.settings import Settings, StageProgress
from nqk._calibration.source import Source
from nqk._calibration.store import Store
from nqk._calibration.text import read_text
from nqk._calibration.tokens import Tokens, spread_samples
from nqk._calibration.torch_state import borrowed_torch
from nqk._files.errors import CheckpointError, OptionError
from nqk._files.recipes import Recipe
from nqk._files.results import TensorResult, some_of

_TOKENS_IN_A_BATCH = 512
_ROWS_ROUNDED_AT_ONCE = 4096
_TOKENS_FOR_A_COLUMN = 2


class Job(Calibration):
    """Making one refuses all that can be refused. `run` does the work."""

    def __init__(
        self,
        open_source: Callable[[], Source],
        targets: Mapping[str, Recipe],
        settings: Settings,
        destination: Path,
    ) -> None:
        """`targets` has each tensor that is to be quantized, by the file's name for it."""
        self._targets, self._settings = targets, settings
        text = None if settings.text is None else read_text(settings.text)
        with borrowed_torch():
            self._model = model = StreamedModel(open_source())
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
        self._store = Store(destination, model.source.files, job)
        self._figures: dict[str, tuple[float, float, float]] = {}
        self.notes = list(self._first_notes())

    def _find_solvable(self) -> set[str]:
        names = {layer.stored.name for layers in self._layers for layer in layers}
        solvable = {name for name in names & self._targets.keys() if can_solve(self._targets[name])}
        if not solvable:
            raise OptionError(
                "--calibrate has nothing to do: no layer of a block changes to a format that GPTQ"
                " serves (int4, int8, Q4_0 to Q8_0, the K-quants, IQ4_NL and IQ4_XS)"
            )
        return solvable

    def _first_notes(self) -> Iterator[str]:
        yield from self._tokenizer.notes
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

    def run(self) -> None:
        folder = self._store.folder
        with borrowed_torch():
            self._model.check_finite()
            self._store.create()
            try:
                if (tokens := self._tokens) is None:
                    tokens = sample_text(self._model, self._tokenizer, self._settings, self._store)
                self._calibrate(tokens, self._settings.progress)
            except BaseException as error:
                if not any(folder.glob("*.npz")):
                    self._store.remove()
                elif isinstance(error, KeyboardInterrupt):
                    error.add_note(f"the same command goes on from the work in {folder}")
                raise
        if silent := sorted(self._solvable - self._figures.keys()):
            self.notes.append(f"Rounded plainly, since the text gave no input: {some_of(silent)}.")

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
            self._figures[name] = fitted.figures
        return matrix

    def _save_state(self, finished: int, streams: list[torch.Tensor]) -> None:
        arrays = {f"stream{number}": stream.numpy() for number, stream in enumerate(streams)}
        self._store.save("state", {"finished": finished, "names": list(self._figures), **arrays})

    def _resume(self) -> tuple[int, list[torch.Tensor]]:
        """How many blocks an earlier run finished, and the last one's outputs."""
        if not (state := self._store.load("state")):
            return 0, []
        for name in state.pop("names").tolist():
            if (fitted := self._store.load_fitted(name)) is None:
                self._figures.clear()
                return 0, []
            self._figures[name] = fitted.figures
        finished = int(state.pop("finished"))
        self.notes.append(f"Resumed after block {finished} of {len(self._layers)}.")
        return finished, [torch.from_numpy(stream) for stream in state.values()]

    def tensor(self, name: str) -> "Tensor | None":
        if name not in self._figures:
            return None
        if (fitted := self._store.load_fitted(name)) is None:
            raise CheckpointError(f"{self._store.folder} lost the tensor {name}; run this again")
        return fitted.tensor

    def annotated(self, result: TensorResult) -> TensorResult:
        if (figures := self._figures.get(result.name)) is None:
            return result
        error, plain_error, damp = figures
        raised = damp if damp != self._settings.damp else None
        return replace(
            result, output_error=error, plain_output_error=plain_error, raised_damp=raised
        )

    def finish(self) -> None:
        self._store.remove()
