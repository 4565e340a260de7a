"""`--size` and `--bits`: gives each tensor the type that does the model least harm in all."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from nqk._containers.gguf.importance import chosen_imatrix, is_searched
from nqk._containers.gguf.model import GgufModel
from nqk._containers.gguf.priors import Priors, guessed_sensitivity
from nqk._containers.gguf.tensor_types import storage_of
from nqk._errors import CheckpointError, OptionError
from nqk._formats import NEED_IMPORTANCE
from nqk._model.destination import check_destination
from nqk._model.output import atomic_output
from nqk._model.plan import Plan, Request, Step
from nqk._model.tensors import StoredTensor, StoredType
from nqk._pipeline.encode import rehearsals
from nqk._pipeline.knapsack import pick
from nqk._pipeline.measurements import Measurements, fingerprint
from nqk._pipeline.trials import Sample
from nqk._runtime.ahead import compile_together

if TYPE_CHECKING:
    from nqk._calibration.job import Job

Replan = Callable[[Mapping[str, StoredType]], Plan]

_LEAST_FILL = 0.99
_TRIED_WEIGHTS = {"calibration": 1 << 18, "imatrix": 1 << 14, "weights": 1 << 14}
_BASES = {
    "calibration": "their measured effect on the model's predictions",
    "imatrix": "their error under the importance matrix, and their tensors' roles",
    "weights": "their error and their tensors' roles (--calibrate would choose better)",
}


def _weights(plan: Plan) -> int:
    return sum(step.tensor.size for step in plan.steps)


def _used_and_limit(plan: Plan, request: Request) -> tuple[int, int]:
    """As llama.cpp counts them, bits a weight leave out the metadata."""
    if request.size is not None:
        return plan.blueprint.nbytes, request.size
    return plan.blueprint.tensor_bytes, int((request.bits or 0) * _weights(plan) / 8)


def check_budget(smallest: Plan, request: Request) -> None:
    used, limit = _used_and_limit(smallest, request)
    if used > limit:
        bits = math.ceil(800 * smallest.blueprint.tensor_bytes / _weights(smallest)) / 100
        is_bare = request.imatrix is None and not request.calibration
        is_listed = not NEED_IMPORTANCE.isdisjoint(map(str.lower, request.types))
        has_room = any(kinds[0].block_size == 256 for kinds in smallest.options.values())
        helps = is_bare and (is_listed if request.types else has_room)
        advice = "; --calibrate or --imatrix allows smaller types" if helps else ""
        raise OptionError(
            f"{'--bits' if request.size is None else '--size'} is too small: the smallest file has"
            f" {smallest.blueprint.nbytes:,} bytes, or {bits:g} bits a weight{advice}"
        )


def fit_budget(smallest: Plan, request: Request, replan: Replan, job: "Job | None") -> Plan:
    tensors = [step.tensor for step in smallest.steps if step.tensor.name in smallest.options]
    padding = cast(GgufModel, smallest.model).alignment if request.size else 1
    sizes = [
        [_padded(k, tensor, padding) for k in smallest.options[tensor.name]] for tensor in tensors
    ]
    used, limit = _used_and_limit(smallest, request)
    most = limit - used + (least := sum(own[0] for own in sizes))
    if sum(own[-1] for own in sizes) <= most:
        largest = replan({name: kinds[-1] for name, kinds in smallest.options.items()})
        if _used_and_limit(largest, request)[0] <= limit:
            return _noted(
                largest, request, "Every tensor fits in the largest type that it may have."
            )
    is_kept = request.measurements and Path(request.measurements).exists()
    measured = _measurements(smallest, tensors, request, job)
    source = f", as {request.measurements} has kept it" if is_kept else ""
    items = [
        _priced(own, smallest.options[tensor.name], measured.costs[tensor.name])
        for tensor, own in zip(tensors, sizes, strict=True)
    ]
    while True:
        picks = pick(items, most, most - int(limit * (1 - _LEAST_FILL)))
        chosen = zip(tensors, picks, strict=True)
        plan = replan({tensor.name: smallest.options[tensor.name][n] for tensor, n in chosen})
        if (excess := _used_and_limit(plan, request)[0] - limit) <= 0:
            return _noted(plan, request, f"Types were chosen by {_BASES[measured.way]}{source}.")
        most = max(most - excess, least)  # for more shards' heads


def _noted(plan: Plan, request: Request, how: str) -> Plan:
    plan.check_destination(request)  # Its shards have their names only now.
    used, limit = _used_and_limit(plan, request)
    bits = 8 * plan.blueprint.tensor_bytes / _weights(plan)
    note = f"{bits:.2f} bits a weight fill {used / limit:.1%} of the budget. {how}"
    if used < _LEAST_FILL * limit:
        note += " No fuller mix of the allowed types is as good."
    plan = replace(plan, notes=[*plan.notes, note])
    return plan if request.calibration else _with_guided_head(plan)


def _with_guided_head(plan: Plan) -> Plan:
    priors, steps, notes = Priors(cast(GgufModel, plan.model)), [*plan.steps], [*plan.notes]
    for number, step in enumerate(steps):
        if is_searched(step) and not step.importance and (guess := priors.importance(step.tensor)):
            steps[number] = replace(step, importance=guess)
            notes.append(
                f"{step.tensor.name} is rounded with most care for the columns that the last norm"
                " enlarges. A saved plan holds only types, so with a preset it gives a worse model."
            )
    return replace(plan, steps=steps, notes=notes)


def _padded(kind: StoredType, tensor: StoredTensor, padding: int) -> int:
    return -(-kind.nbytes(tensor.size) // padding) * padding


def _priced(
    sizes: Sequence[int], kinds: Sequence[StoredType], costs: Mapping[str, float]
) -> list[tuple[int, float]]:
    """A type that cannot hold the weights is a last resort, which the writer will refuse."""
    return [(size, min(costs[kind.name], 1e6)) for size, kind in zip(sizes, kinds, strict=True)]


def _measurements(
    plan: Plan, tensors: Sequence[StoredTensor], request: Request, job: "Job | None"
) -> Measurements:
    way = "calibration" if job else "weights" if request.imatrix is None else "imatrix"
    path = None if request.measurements is None else Path(request.measurements)
    model = fingerprint(plan.model.tensors) if path else ""
    if path and path.exists():
        return _checked(Measurements.read(path), path, model, way, plan)
    if path:
        check_destination(path, plan.sources(request), force=False)
    if job and (saved := job.store.load("costs")):
        costs = Measurements.parse(str(saved["json"]), job.store.folder).costs
    else:
        costs = dict(_measure(plan, tensors, request, job, _TRIED_WEIGHTS[way]))
    measured = Measurements(model, way, costs)
    if job:
        job.store.save("costs", {"json": measured.as_json()})
    if path:
        with atomic_output(path, plan.sources(request), force=False) as partial:
            partial.write_text(measured.as_json(), encoding="utf-8")
    return measured


def _checked(kept: Measurements, path: Path, model: str, way: str, plan: Plan) -> Measurements:
    needed = ((name, kind.name) for name, kinds in plan.options.items() for kind in kinds)
    if kept.model != model:
        problem = "was measured on another model"
    elif kept.way not in (way, "calibration"):
        problem = f"was measured by {kept.way}, and this run goes by {way}"
    elif lacking := next(
        (pair for pair in needed if pair[1] not in kept.costs.get(pair[0], ())), None
    ):
        problem = f"has no measurement of {lacking[0]} as {lacking[1]}"
    else:
        return kept
    raise CheckpointError(f"{path} {problem}; give --measurements a new name")


def _measure(
    plan: Plan, tensors: Sequence[StoredTensor], request: Request, job: "Job | None", weights: int
) -> Iterator[tuple[str, dict[str, float]]]:
    imatrix = chosen_imatrix(request)
    entries = imatrix.entries if imatrix else {}
    priors = Priors(cast(GgufModel, plan.model))
    guides = {t.name: entries.get(t.name) or priors.importance(t) for t in tensors}
    steps = (
        Step(tensor, storage_of(kind), importance=guides[tensor.name])
        for tensor in tensors
        for kind in plan.options[tensor.name]
        if kind != tensor.type
    )
    if request.compiles_ahead:
        compile_together(rehearsals(steps))
    traced = job.sensitivities() if job else {}
    for done, tensor in enumerate(tensors, 1):
        known = traced.get(tensor.name)
        sensitivity = known or guessed_sensitivity(tensor, guides[tensor.name])
        sample = Sample(tensor, sensitivity, weights)
        scale = 1.0 if known else priors.scale(tensor, sample.mean_square())
        is_guided = bool(known or guides[tensor.name])
        costs = {k.name: sample.cost(k, is_guided=is_guided) for k in plan.options[tensor.name]}
        yield tensor.name, {k: c * scale if c * scale >= 0 else math.inf for k, c in costs.items()}
        if request.stage_progress:
            request.stage_progress("Trying types", done, len(tensors))
