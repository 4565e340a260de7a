"""Calibrates a whole model: joins the walk over its blocks, the method and the store."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from statistics import median

import torch

import nqk
from nqk._calibration import estimate, smoothing
from nqk._calibration.corpus import HELD_OUT_SHARE, Corpus, gather
from nqk._calibration.evaluation import better_of, divergences, with_tensors
from nqk._calibration.fisher import BackwardPass
from nqk._calibration.gptq import Gptq, can_solve, rounded_to_nearest
from nqk._calibration.row_feedback import RowFeedback
from nqk._calibration.settings import Settings
from nqk._calibration.store import Arrays, Store, Work, finish_block, resume
from nqk._calibration.walk import Walk
from nqk._calibration.wiring import check_calibratable, find_wiring
from nqk._errors import OptionError, keyword, some_of
from nqk._formats import SOLVABLE
from nqk._inference.chats import prepared
from nqk._inference.layers import Experts, Layer, layers_of
from nqk._inference.model import StreamedModel, borrowed_torch, check_runnable
from nqk._inference.text import read_text
from nqk._inference.tokens import spread_samples
from nqk._model.plan import Plan, Step, targets_of
from nqk._model.request import Request
from nqk._model.tensors import Model, StoredTensor
from nqk._storage import Storage

_TABLE_ROWS_AT_ONCE = 4096
_TOKENS_FOR_A_COLUMN = 2
_PLANS_AT_ONCE = 3  # Each adds half again to the memory of the activations.
_RESCALED = (
    "Input channels were rescaled for less error, so an adapter that is loaded at run time does not"
    " fit this file, nor does the original's importance matrix. To use an adapter, quantize with it"
    " as the source, or with {}."
)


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
        self._source, self._request, self._settings, self._given = source, request, settings, None
        text = settings.text and read_text(settings.text, math.prod(settings.shape), spread=True)
        self._offered = offered = {
            own[0].tensor.name: [step.storage for step in own] for own in candidates
        }
        self._typical_types = smoothing.typical_types(offered) if settings.smoothing else {}
        self.has_smoothing = settings.smoothing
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
                    f" GPTQ serves (int4, int8, {', '.join(SOLVABLE)}); choose one of those, or"
                    " leave it out"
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
            model.release_buffers()
        tokens = (
            settings.seed or 0
            if self._given is None
            else hashlib.sha256(self._given.data).hexdigest()
        )
        self.text_fingerprint = hashlib.sha256(ascii((settings.shape, tokens)).encode()).hexdigest()
        # A dry run has its own store, since it must not remove an unfinished run's.
        budget = request.budget and (request.budget.size, request.budget.bits, request.dry_run)
        method = settings.damp, settings.smoothing
        job = offered, budget, self.text_fingerprint, method, request.exclude
        adapter = model.source.adapter.files if model.source.adapter else []
        files = [*source.files, *adapter]
        self.store = Store(Path(request.destination), files, (job, source.settings()))

    def _solvable(self, targets: Mapping[str, Storage]) -> set[str]:
        stored = (w for layers in self._layers for layer in layers for w in layer.stored)
        names = {name for weight in stored for name in (weight.name, *weight.pieces)}
        return {n for n in (names | self._tables.keys()) & targets.keys() if can_solve(targets[n])}

    @property
    def _tokens(self) -> int:
        """About as many as the walk takes."""
        return math.prod(self._settings.shape) * (HELD_OUT_SHARE + 1) // HELD_OUT_SHARE

    @cached_property
    def _corpus(self) -> Corpus:
        self._model.check_finite()
        room = estimate.activation_bytes(
            self._layers[0], self._tokens, self._model.embedding.embedding_dim
        )
        arguments = self._given, self._settings, self.store, self._request.report_stage, room
        return gather(self._model, self._tokenizer, *arguments)

    def _measured(self, name: str) -> Arrays:
        """One result of the backward pass, which is run if the store lacks that."""
        if (arrays := self.store.load(name)) is None:
            self.backward_pass(has_layers=False)
        return arrays or self.store.load(name) or {}

    @cached_property
    def _scales(self) -> smoothing.Scales:
        return self._measured("scales") if self._typical_types else {}

    def _may_rescale(self, names: Sequence[str]) -> bool:
        """Types that GPTQ does not serve, such as float8, have too narrow a range for that."""
        floats = {tensor.name for tensor in self._source.tensors if tensor.type.is_float}
        types = (how for name in names for how in self._offered.get(name, ()) if how)
        return (
            floats.issuperset(names)
            and all(how.is_wide_cast or can_solve(how) for how in types)
            and not self._request.selection.reason_to_keep(*names)
        )

    def rescaled(self, tensor: StoredTensor) -> StoredTensor:
        """The tensor that takes this one's place. That may be a norm, or any other float tensor."""
        with borrowed_torch():
            return smoothing.rescaled(tensor, self._scales)

    @cached_property
    def _smoothed(self) -> StreamedModel:
        tensors = (smoothing.rescaled(t, self._scales, is_exact=True) for t in self._source.tensors)
        return with_tensors(self._source, tensors)

    def backward_pass(self, *, has_layers: bool = True) -> BackwardPass:
        """Measures what errors cost, and chooses scales. A size needs that for all the layers."""
        tokens, steps, total = self._corpus.for_backward_pass, count(1), 2 * len(self._layers)
        model, report = self._model, self._request.report_stage
        solvable = {n for n, own in self._offered.items() if any(s and can_solve(s) for s in own)}
        has_feedback = self._settings.damp is None and len(self._corpus.held_out)
        with borrowed_torch():
            rescaling = smoothing.Smoothing(
                model, self._wiring, self._typical_types, self._may_rescale
            )
            found = BackwardPass(
                *(model, self._wiring, self.store, rescaling),
                with_feedback=solvable if has_feedback else (),
                has_layers=has_layers,
            )
            with model.loaded(self._around_blocks):
                found.run(*tokens(), lambda: report("Measuring sensitivity", next(steps), total))
        model.release_buffers()
        self.store.save("tables", {name: rows.numpy() for name, rows in found.tables.items()})
        self.store.save("first tokens", found.first_token_weights)
        self.store.save("feedback", {"names": found.saved_feedback})
        self.store.save("scales", rescaling.scales)
        return found

    def applied(self, *plans: Plan) -> list[Plan]:
        """Each plan with its layers fitted, unless that is no better. Codes wait in the store."""
        works = [self._work(plan) for plan in plans]
        if self._request.dry_run:
            pairs = zip(plans, works, strict=True)
            forecast = self._forecast(len(plans))
            return [replace(p, notes=[*p.notes, *self._notes(w), forecast]) for p, w in pairs]
        numbers = [n for n, work in enumerate(works) if self._solvable(work.targets)]
        versions, report = [], self._request.report_stage
        with borrowed_torch():
            for first in range(0, len(numbers), _PLANS_AT_ONCE):
                self._fit([works[n] for n in numbers[first : first + _PLANS_AT_ONCE]])
            for n in numbers:
                versions += [self._fitted_steps(plans[n], works[n]), plans[n].steps]
            figures = (
                divergences(self._source, self._corpus.test, versions, report) if numbers else []
            )
        pairs = zip(plans, works, strict=True)
        done = [replace(plan, notes=[*plan.notes, *self._notes(work)]) for plan, work in pairs]
        for at, n in enumerate(numbers):
            fitted = replace(done[n], steps=versions[2 * at])
            if self._scales:
                note = _RESCALED.format(keyword("smoothing", False))
                fitted = replace(fitted, is_rescaled=True, notes=[*fitted.notes, note])
            done[n] = better_of(done[n], fitted, *figures[2 * at : 2 * at + 2])
        return done

    def _work(self, plan: Plan) -> Work:
        return Work(
            self.store,
            {n: how for n, how in targets_of(plan.steps).items() if not how.is_wide_cast},
        )

    def _fitted_steps(self, plan: Plan, work: Work) -> list[Step]:
        return [
            replace(s, tensor=self.rescaled(s.tensor), calibrated=work.codes.get(s.tensor.name))
            for s in plan.steps
        ]

    def _operations(self, group: Sequence[Layer]) -> int:
        used = getattr(self._model.network.config, "num_experts_per_tok", None) or 1
        return int(estimate.operations(group, self._tokens, used))

    def _block_operations(self) -> list[int]:
        experts = ([[x] for x in layers if isinstance(x, Experts)] for layers in self._layers)
        pairs = zip(map(self._wiring.groups, self._layers), experts, strict=True)
        return [
            sum(map(self._operations, groups)) + sum(map(self._operations, others))
            for groups, others in pairs
        ]

    def _forecast(self, plans: int) -> str:
        table = self._model.weights[self._model.embedding_name].shape
        work, at_once = sum(self._block_operations()), min(plans, _PLANS_AT_ONCE)
        return estimate.forecast(self._layers, work, self._tokens, table, plans, at_once)

    def _methods(self, works: Sequence[Work]) -> list[Gptq]:
        feedback, first_tokens = partial(RowFeedback.load, self.store), {}
        if self._settings.damp is None:
            if not all(map(feedback, self._measured("feedback")["names"].tolist())):
                self.backward_pass(has_layers=False)
            first_tokens = {name: float(x) for name, x in self._measured("first tokens").items()}
        loras = self._smoothed.loras
        return [Gptq(work, self._settings, loras, first_tokens, feedback) for work in works]

    def _fit(self, works: Sequence[Work]) -> None:
        """Fits a quantized model for each work, in one walk beside the original."""
        methods = self._methods(works)
        # Blocks that were fitted under other scales do not serve.
        digest = hashlib.sha256(b"".join(map(bytes, self._scales.values()))).hexdigest()
        corpus, model, (resumed, streams) = self._corpus, self._smoothed, resume(works, digest)
        # These come first, since a tied head is also the input that the blocks are fitted to.
        for work, method in () if resumed else zip(works, methods, strict=True):
            for name in sorted(self._tables.keys() & self._solvable(work.targets)):
                self._fit_table(name, method)
        sizes = self._block_operations()
        done, total = sum(sizes[:resumed]), sum(sizes)
        stage = "Calibrating (resumed)" if resumed else "Calibrating"

        def advance(layers: Sequence[Layer]) -> None:
            nonlocal done
            done += self._operations(layers) if layers else 0
            self._request.report_stage(stage, done, total)

        walk, (batches, are_held_out) = Walk(model, self._wiring, methods), corpus.batches()
        embedded, begun = self._embedded(batches, works), [*map(torch.from_numpy, streams)]
        del streams
        advance(())
        with (
            walk.started(embedded, are_held_out, resumed, begun),
            model.loaded(self._around_blocks),
        ):
            for number, block in enumerate(model.blocks[resumed:], resumed + 1):
                with model.loaded(model.weights_of(block), is_block=True):
                    outputs = [stream.numpy() for stream in walk.run_block(advance)]
                    finish_block(works, digest, number, outputs)
                    del outputs
        model.release_buffers()

    def _fit_table(self, name: str, method: Gptq) -> None:
        model, is_held_out = self._smoothed, self._corpus.for_backward_pass()[1]
        rows = self._measured("tables")[name]
        with model.loaded([self._tables[name]]):
            table = model.network.get_parameter(self._tables[name])
            method.fit_table(name, table, torch.as_tensor(rows), is_held_out)

    def _embedded(self, batches: list[torch.Tensor], works: Sequence[Work]) -> list[torch.Tensor]:
        """Each batch from the original table, then from the table as each file will hold it."""
        model, versions = self._smoothed, []
        name = model.weights[model.embedding_name].name
        for work in (None, *works):
            with model.loaded(model.weights_of(model.embedding)):
                if work and name in work.codes:
                    nqk.dequantize(work.codes[name].read(), out=model.embedding.weight.numpy())
                elif work and (target := work.targets.get(name)):
                    for rows in model.embedding.weight.split(_TABLE_ROWS_AT_ONCE):
                        rows[...] = rounded_to_nearest(rows, target)
                versions.append([model.embedding(batch) for batch in batches])
        return [torch.cat([version.pop(0) for version in versions]) for _ in batches]

    def _notes(self, work: Work) -> Iterator[str]:
        targets = work.targets
        yield from (*self._tokenizer.notes, *self._model.source.notes)
        solvable, fits = self._solvable(targets), [codes.fit for codes in work.codes.values()]
        if rounded := sorted(targets.keys() - solvable):
            yield f"Rounded to nearest, without calibration: {some_of(rounded)}."
        tokens, samples = math.prod(self._settings.shape), keyword("samples")
        widest = max(map(estimate.most_inputs, self._layers))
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
