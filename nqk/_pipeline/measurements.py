"""The predicted KL divergence of each candidate, and the file that keeps it for another size."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from nqk._errors import CheckpointError, keyword
from nqk._formats import FORMATS
from nqk._model.container import MixedContainer
from nqk._model.destination import check_destination
from nqk._model.output import atomic_output
from nqk._model.plan import Step
from nqk._model.reading import LARGEST_JSON, SourceFile, check_json_size, read_bytes
from nqk._model.tensors import fingerprint
from nqk._pipeline.encode import rehearsals
from nqk._pipeline.trials import Sample
from nqk._runtime.ahead import compile_together

if TYPE_CHECKING:
    from nqk._calibration.calibration import Calibration

_KIND, _VERSION = "nqk measurements", 2
_TRIED_WEIGHTS, _TRIED_WITH_CALIBRATION = 1 << 14, 1 << 18
_BASES = {
    "calibration": "their measured effect on the model's predictions",
    "imatrix": "their error under the importance matrix, and their tensors' roles",
    "weights": "their error and their tensors' roles",
}


@dataclass(frozen=True)
class Measurements:
    model: str
    """The fingerprint of the model's weights."""
    basis: str
    costs: dict[str, dict[str, float]]
    """By tensor and then by type: the KL divergence that it would add."""
    text: str | None = None
    """The fingerprint of the calibration's tokens or of the importance matrix. A file of version 1
    has none, and its costs leave out the rounding of activations."""
    smoothing: bool = True
    """False if a calibration was told to keep the original's channels."""
    path: Path | None = None
    """The file that they were read from."""

    def describe(self) -> str:
        return _BASES[self.basis] + (f", as {self.path} has kept it" if self.path else "")

    def as_json(self) -> str:
        costs = {
            name: {kind: cost if math.isfinite(cost) else None for kind, cost in by_type.items()}
            for name, by_type in self.costs.items()
        }
        facts = {"kind": _KIND, "version": _VERSION, "model": self.model, "way": self.basis}
        facts |= {} if self.smoothing else {"smoothing": False}
        return json.dumps(facts | {"text": self.text, "costs": costs}, indent=1)

    @classmethod
    def read(cls, path: Path) -> Self:
        check_json_size(content := read_bytes(SourceFile.at(path), LARGEST_JSON), path)
        return replace(cls.parse(content, path), path=path)

    @classmethod
    def parse(cls, content: str | bytes, path: Path) -> Self:
        damaged = CheckpointError(
            f"{path} is not a file of nqk's measurements, or is damaged; give"
            f" {keyword('measurements')} a new name"
        )
        try:
            found = json.loads(content)
            is_ours, is_newer = found["kind"] == _KIND, found["version"] > _VERSION
            if is_ours and not is_newer:
                costs = {
                    name: {kind: math.inf if c is None else float(c) for kind, c in by_type.items()}
                    for name, by_type in found["costs"].items()
                }
                is_sound = all(c >= 0 for by_type in costs.values() for c in by_type.values())
                if is_sound and found["way"] in _BASES:
                    text = str(found["text"]) if found["version"] > 1 else None
                    smoothing = found.get("smoothing") is not False
                    return cls(found["model"], found["way"], costs, text, smoothing)
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            raise damaged from None
        if is_ours and is_newer:
            raise CheckpointError(
                f"{path} is of version {found['version']}, which needs a newer nqk"
            )
        raise damaged


def measure(
    container: MixedContainer,
    candidates: Sequence[Sequence[Step]],
    sources: Sequence[Path],
    calibration: "Calibration | None",
) -> Measurements:
    """Measures each tensor that has several candidates, unless a file has that already."""
    choices, budget = [own for own in candidates if own[1:]], container.request.budget
    basis, path = "calibration" if calibration else container.basis, budget and budget.measurements
    model = fingerprint(container.model.tensors) if path else ""
    text = calibration.text_fingerprint if calibration else container.basis_fingerprint()
    run = Measurements(model, basis, {}, text, not calibration or calibration.has_smoothing)
    if path and path.exists():
        needed = (
            (step.tensor.name, container.stored_as(step)[0]) for own in choices for step in own
        )
        kept = _checked(Measurements.read(path), run, needed)
        # Version 1 has no charge for activations, and that after smoothing is too low without it.
        for own in choices if kept.text is None or (kept.basis != basis and kept.smoothing) else ():
            sample = Sample(own[0].tensor, container.sensitivity(own[0].tensor), _TRIED_WEIGHTS)
            charges = container.activation_costs(own[0].tensor, sample.mean_square())
            for step in own:
                kept.costs[step.tensor.name][container.stored_as(step)[0]] += _charge(step, charges)
        return kept
    if path:
        check_destination(path, sources, force=False)
    if calibration and (saved := calibration.store.load("costs")):
        costs = Measurements.parse(str(saved["json"]), calibration.store.folder).costs
    else:
        costs = dict(_costs(container, choices, calibration))
    measured = replace(run, costs=costs)
    if calibration:
        calibration.store.save("costs", {"json": measured.as_json()})
    if path:
        with atomic_output(path, sources, force=False) as partial:
            partial.write_text(measured.as_json(), encoding="utf-8")
    return measured


def _checked(
    kept: Measurements, run: Measurements, needed: Iterable[tuple[str, str]]
) -> Measurements:
    lacking = next(((n, kind) for n, kind in needed if kind not in kept.costs.get(n, ())), None)
    if kept.model != run.model:
        problem = "was measured on another model"
    elif kept.basis not in (run.basis, "calibration"):
        problem = f"was measured by {kept.basis}, and this run goes by {run.basis}"
    elif kept.basis == run.basis and kept.text not in (None, run.text):
        what = "importance matrix" if run.basis == "imatrix" else "text, or other samples of it"
        problem = f"was measured with another {what}"
    elif kept.basis == run.basis and kept.text and kept.smoothing != run.smoothing:
        problem = f"was measured with{'out' * kept.smoothing} {keyword('smoothing', False)}"
    elif lacking:
        problem = f"has no measurement of {lacking[0]} as {lacking[1]}"
    else:
        return kept
    raise CheckpointError(f"{kept.path} {problem}; give {keyword('measurements')} a new name")


def _costs(
    container: MixedContainer, choices: Sequence[Sequence[Step]], calibration: "Calibration | None"
) -> Iterator[tuple[str, dict[str, float]]]:
    if container.request.compiles_ahead:
        compile_together(rehearsals((step for own in choices for step in own), for_trials=True))
    measured = calibration.backward_pass() if calibration else None
    weights = _TRIED_WITH_CALIBRATION if calibration else _TRIED_WEIGHTS
    for done, own in enumerate(choices, 1):
        tensor = calibration.rescaled(own[0].tensor) if calibration else own[0].tensor
        if measured and (known := measured.layers.get(tensor.name)):
            sample, scale = Sample(tensor, known, weights), 1.0
            charges = measured.activation_costs.get(tensor.name, {})
        else:
            sample, known = Sample(tensor, container.sensitivity(tensor), weights), None
            scale = container.kl_for_squared_error(tensor, mean_square := sample.mean_square())
            charges = container.activation_costs(tensor, mean_square)
        costs = {}
        for step in own:
            cost = scale * sample.cost(step.storage, is_guided=bool(known or step.importance))
            cost += _charge(step, charges)
            costs[container.stored_as(step)[0]] = cost if cost >= 0 else math.inf
        yield tensor.name, costs
        container.request.report_stage("Trying types", done, len(choices))


def _charge(step: Step, activation_costs: Mapping[str, float]) -> float:
    """What the step's type costs by having the runtime round its inputs."""
    format = step.storage.format if step.storage else FORMATS.get(step.tensor.type.name)
    return activation_costs.get(format.activations, 0) if format else 0
