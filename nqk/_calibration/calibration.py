"""Calibrates a whole model: joins the walk over its blocks, the method and the store."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from pathlib import Path
from statistics import median

import torch

import nqk
from nqk._calibration.corpus import Corpus, gather
from nqk._calibration.fisher import BackwardPass
from nqk._calibration.gptq import Gptq, can_solve, rounded_to_nearest
from nqk._calibration.layers import Layer, check_calibratable, find_wiring, layers_of
from nqk._calibration.settings import Settings
from nqk._calibration.store import Store, Work
from nqk._calibration.walk import Walk
from nqk._errors import OptionError, keyword, some_of
from nqk._formats import SOLVABLE
from nqk._inference.chats import prepared
from nqk._inference.model import StreamedModel, borrowed_torch, check_runnable
from nqk._inference.text import read_text
from nqk._inference.tokens import spread_samples
from nqk._model.plan import Plan, Sensitivity, Step, targets_of
from nqk._model.request import Request
from nqk._model.tensors import Model
from nqk._storage import Storage

_TABLE_ROWS_AT_ONCE = 4096
_TOKENS_FOR_A_COLUMN = 2


def _size(layer: Layer) -> int:
    return sum(math.prod(weight.shape) for weight in layer.stored)


def check_before_download(model: Model, settings: Settings) -> None:
    check_runnable(model, settings.shape[1], check_calibratable)


class Calibration:
    """Making one checks the model, the text and the options, so that errors come before any long
    work. The methods need the `store` to be held."""

    def __init__(
        self,
        source: Model,
        candidates: Sequence[Sequence[Step]],
        request: Request,
        settings: Settings,
    ) -> None:
        self._request, self._settings, self._given = request, settings, None
        text = settings.text and read_text(settings.text, math.prod(settings.shape), spread=True)
        offered = {own[0].tensor.name: [step.storage for step in own] for own in candidates}
        with borrowed_torch():
            self._model = model = StreamedModel(source)
            check_calibratable(model)
            model.check_context(settings.shape[1])
            self._layers = [layers_of(model, block) for block in model.blocks]
            self._tables = {
                model.weights[n].name: n for n in (model.head_name, model.embedding_name)
            }
            if not (request.budget or self._solvable(targets_of(own[0] for own in candidates))):
                raise OptionError(
                    f"{keyword('calibrate')} has nothing to do: no layer changes to a format that"
                    f" GPTQ serves (int4, int8, {', '.join(SOLVABLE)})"
                )
            self._tokenizer = model.source.tokenizer()
            if text:
                content, self._tokenizer = prepared(text, self._tokenizer)
                self._given = spread_samples(content, text.path, self._tokenizer, *settings.shape)
                model.check_tokens(self._given)
            head_and_table = {*model.weights_of(model.head), *model.weights_of(model.embedding)}
            self._around_blocks = [name for name in model.outer if name not in head_and_table]
            with model.loaded(self._around_blocks):
                self._wiring = find_wiring(model, model.embedding.embedding_dim)
        tokens = None if self._given is None else hashlib.sha256(self._given.data).hexdigest()
        # A dry run has its own store, since it must not remove an unfinished run's.
        budget = request.budget and (request.budget.size, request.budget.bits, request.dry_run)
        job = offered, budget, settings.shape, settings.seed or 0, settings.damp, tokens
        adapter = model.source.adapter.files if model.source.adapter else []
        files = [*source.files, *adapter]
        self.store = Store(Path(request.destination), files, (job, source.settings()))

    def _solvable(self, targets: Mapping[str, Storage]) -> set[str]:
        stored = (w for layers in self._layers for layer in layers for w in layer.stored)
        names = {name for weight in stored for name in (weight.name, *weight.pieces)}
        return {n for n in (names | self._tables.keys()) & targets.keys() if can_solve(targets[n])}

    @cached_property
    def _corpus(self) -> Corpus:
        self._model.check_finite()
        arguments = self._given, self._settings, self.store, self._request.report_stage
        return gather(self._model, self._tokenizer, *arguments)

    def _backward_pass(self, *, has_layers: bool) -> BackwardPass:
        found = BackwardPass(self._model, self._wiring, self.store, has_layers=has_layers)
        tokens, steps, total = self._corpus.for_backward_pass(), count(1), 2 * len(self._layers)
        report = self._request.report_stage
        with self._model.loaded(self._around_blocks):
            found.run(*tokens, lambda: report("Measuring sensitivity", next(steps), total))
        self.store.save("tables", {name: rows.numpy() for name, rows in found.tables.items()})
        return found

    def sensitivities(self) -> Mapping[str, Sensitivity]:
        """Of each matrix, by the file's name for it."""
        with borrowed_torch():
            return self._backward_pass(has_layers=True).layers

    def applied(self, plan: Plan) -> Plan:
        """The plan with its layers fitted. Their codes wait in the store."""
        targets = {name: how for name, how in targets_of(plan.steps).items() if not how.is_cast}
        work = Work(self.store, targets)
        if self._solvable(targets) and not self._request.dry_run:
            with borrowed_torch():
                self._fit(targets, work)
        steps = [work.applied(step) for step in plan.steps]
        return replace(plan, steps=steps, notes=[*plan.notes, *self._notes(targets, work)])

    def _fit(self, targets: Mapping[str, Storage], work: Work) -> None:
        model, corpus, streams = self._model, self._corpus, work.resume()
        method = Gptq(targets, self._settings.damp, model.loras, work)
        # These come first, since a tied head is also the input that the blocks are fitted to.
        for name in () if work.resumed else sorted(self._tables.keys() & self._solvable(targets)):
            rows = (self.store.load("tables") or self._backward_pass(has_layers=False).tables)[name]
            with model.loaded([self._tables[name]]):
                table = model.network.get_parameter(self._tables[name])
                method.fit_table(name, table, torch.as_tensor(rows), corpus.for_backward_pass()[1])
        sizes = [sum(map(_size, layers)) for layers in self._layers]
        done, total = sum(sizes[: work.resumed]), sum(sizes)
        stage = "Calibrating (resumed)" if work.resumed else "Calibrating"

        def advance(layer: Layer | None) -> None:
            nonlocal done
            done += _size(layer) if layer else 0
            self._request.report_stage(stage, done, total)

        advance(None)
        walk, (batches, are_held_out) = Walk(model, self._wiring, method), corpus.batches()
        embedded, streams = (
            self._embedded(batches, targets, work),
            [*map(torch.from_numpy, streams)],
        )
        with (
            walk.started(embedded, are_held_out, work.resumed, streams),
            model.loaded(self._around_blocks),
        ):
            for number, block in enumerate(model.blocks[work.resumed :], work.resumed + 1):
                with model.loaded(model.weights_of(block), is_block=True):
                    work.finish_block(number, [s.numpy() for s in walk.run_block(advance)])

    def _embedded(
        self, batches: list[torch.Tensor], targets: Mapping[str, Storage], work: Work
    ) -> list[torch.Tensor]:
        """Each batch from the original table, then from the table as the file will hold it."""
        model = self._model
        name = model.weights[model.embedding_name].name
        with model.loaded(model.weights_of(model.embedding)):
            originals = [model.embedding(batch) for batch in batches]
            if name in work.codes:
                nqk.dequantize(work.codes[name].read(), out=model.embedding.weight.numpy())
            elif target := targets.get(name):
                for rows in model.embedding.weight.split(_TABLE_ROWS_AT_ONCE):
                    rows[...] = rounded_to_nearest(rows, target)
            return [torch.cat([originals.pop(0), model.embedding(batch)]) for batch in batches]

    def _notes(self, targets: Mapping[str, Storage], work: Work) -> Iterator[str]:
        yield from (*self._tokenizer.notes, *self._model.source.notes)
        solvable, fits = self._solvable(targets), [codes.fit for codes in work.codes.values()]
        if rounded := sorted(targets.keys() - solvable):
            yield f"Rounded to nearest, without calibration: {some_of(rounded)}."
        tokens, samples = math.prod(self._settings.shape), keyword("samples")
        widest = max(
            max(layer.stored[-1].shape[-2:]) for layers in self._layers for layer in layers
        )
        if tokens < _TOKENS_FOR_A_COLUMN * widest:
            yield (
                f"{tokens:,} tokens are few for layers with {widest:,} inputs, which may overfit;"
                f" raise {samples}, and check the result with `nqk compare`."
            )
        for folder in self.store.others():
            yield f"{folder} holds unfinished work for another source, text or options."
        if work.resumed:
            yield f"Resumed after block {work.resumed} of {len(self._layers)}."
        if fits and len(self._corpus.held_out) and self._settings.damp is None:
            damps, share = sorted(fit.damp for fit in fits), median(fit.refit_share for fit in fits)
            yield (
                f"Held-out text chose dampings from {damps[0]:.2g} to {damps[-1]:.2g}. The median"
                f" layer has {median(damps):.2g}, and {share:.0%} of its refit."
            )
        if work.rare_experts:
            yield (
                "Some experts saw few tokens, and lean on those of their layer:"
                f" {some_of(work.rare_experts)}. More {samples} would reach them."
            )
        if fits and (silent := sorted(solvable - work.codes.keys())):
            yield f"Rounded to nearest, since the text gave no input: {some_of(silent)}."
