"""A release: several files of one model, measured and calibrated together, in one folder."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Any

from nqk._model.blueprint import Blueprint
from nqk._model.container import Container, MixedContainer
from nqk._model.output import atomic_output
from nqk._model.plan import Plan, Step
from nqk._model.publisher import Commands, Recipe
from nqk._model.request import Budget, Request
from nqk._model.results import FileResult
from nqk._model.tensors import Model
from nqk._pipeline.choose import check_budget, choose
from nqk._pipeline.disk_needs import largest_output
from nqk._pipeline.encode import Tally
from nqk._pipeline.measurements import measure
from nqk._pipeline.quantize_file import Conversion
from nqk._pipeline.summary import summarize, summarize_release
from nqk._pipeline.write import write_together

Wanted = tuple[str, Any]
"""One file of a release: "format", "size" or "bits", and its value."""
Spelling = Callable[[str, str, dict[str, Any]], Recipe]
"""Writes a run from its source, its destination and its options."""

_UNITS = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "MiB": 2**20, "GiB": 2**30}
_OF_THIS_RUN_ONLY = (
    "dry_run",
    "force",
    "executor",
    "shard_by_shard",
    "progress",
    "calibration_progress",
)


@dataclass
class _File:
    container: MixedContainer
    candidates: list[list[Step]]
    plan: Plan

    @property
    def request(self) -> Request:
        return self.container.request


def _as_python(source: str, destination: str, options: dict[str, Any]) -> Recipe:
    def plain(value: Any) -> Any:
        return list(map(plain, value)) if isinstance(value, tuple) else _as_text(value)

    words = [repr(source), repr(destination), *(f"{n}={plain(v)!r}" for n, v in options.items())]
    return Recipe("python", f"nqk.quantize_file({', '.join(words)})")


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


class Release(Conversion):
    """Its `plan` is the first file's, and its candidates are those of all the files."""

    spell: Spelling = staticmethod(_as_python)
    """How the model card shows this run. The command line sets it, to have its flags."""

    def __init__(
        self,
        source: str,
        destination: str,
        kind: type[Container],
        wanted: Sequence[Wanted],
        **options: Any,
    ) -> None:
        assert kind.publisher
        self._kind, self._publisher, self._wanted = kind, kind.publisher, wanted
        # The run's own request has a budget if any file has, since the model is then measured.
        name, value = min(wanted, key=lambda one: one[0] == "format")
        super().__init__(source, destination, **{"format": None, name: value}, **options)

    def _judge(
        self, source: str, destination: str, onnx_file: str | None
    ) -> tuple[type[Container], bool]:
        return self._kind, True

    def _make_plan(self, model: Model) -> None:
        files: dict[object, _File] = {}
        for name, value in self._wanted:
            budget = None if name == "format" else Budget(**{name: value})
            if budget and self.request.budget:
                budget = replace(budget, measurements=self.request.budget.measurements)
            request = replace(
                self.request,
                destination=self._path_for(""),
                is_folder=False,
                format="" if budget else value,
                budget=budget,
            )
            self._kind.check_request(request)
            container = self._kind(model, request)
            assert isinstance(container, MixedContainer)
            candidates = container.candidates()
            plan = container.lay_out([own[0] for own in candidates])
            check_budget(container, candidates, plan)
            files.setdefault(budget or plan.format, _File(container, candidates, plan))
        self._model, self._files = model, list(files.values())
        self.plan = self._files[0].plan
        smallest_first = sorted(self._files, key=lambda file: file.plan.blueprint.tensor_bytes)
        self._candidates = [
            [step for own in alike for step in own]
            for alike in zip(*(file.candidates for file in smallest_first), strict=True)
        ]
        self._check_outputs()

    def _path_for(self, label: str) -> str:
        name = self._publisher.file_name(self.request.source, label)
        return str(Path(self.request.destination, name))

    @property
    def _blueprint(self) -> Blueprint:
        return Blueprint(reason_not_to_replace=self._publisher.reason_not_to_replace)

    def _sizes(self) -> list[int]:
        return [largest_output(file.container, file.candidates, file.plan) for file in self._files]

    def run(self) -> FileResult:
        with self._downloaded(), self._calibration() as calibration:
            sized = [file for file in self._files if file.request.budget]
            measured = cache(
                lambda: measure(sized[0].container, sized[0].candidates, self.sources, calibration)
            )
            for file in self._files:
                self._name(file, choose(file.container, file.candidates, file.plan, measured))
            if calibration:
                fitted = calibration.applied(*(file.plan for file in self._files))
                for file, plan in zip(self._files, fitted, strict=True):
                    file.plan = plan
            plans = {Path(file.request.destination).name: file.plan for file in self._files}
            source, base = self.request.source, self.request.base
            texts, notes = self._publisher.documents(source, base, plans, self._recipe())
            tallies = [{}] * len(plans) if self.request.dry_run else self._write(texts)
        pairs = zip(self._files, tallies, strict=True)
        results = [summarize(file.plan, file.request, tally) for file, tally in pairs]
        return summarize_release(self.request, results, texts, notes)

    def _name(self, file: _File, plan: Plan) -> None:
        """A file's name tells its main type, which a budget settles only now. So do its shards'."""
        label = file.container.label(plan)
        if budget := file.request.budget:
            label = f"{_spelled(budget)}{'' if budget.size else 'bpw'}-{label}"
        file.container.request = replace(file.request, destination=self._path_for(label))
        file.plan = replace(plan, blueprint=file.container.lay_out(plan.steps).blueprint)

    def _write(self, texts: dict[str, str]) -> list[dict[str, Tally]]:
        request, origins = self.request, self.plan.origins("")
        folder = Path(request.destination)
        with atomic_output(folder, origins, self._blueprint, force=request.force) as root:
            own = {root / Path(f.request.destination).name: f.plan for f in self._files}
            shared = {root / name: plan for name, plan in self.plan.beside.items()}
            tallies = write_together(shared | own, request, self.sources)
            for name, text in texts.items():
                (root / name).write_bytes(text.encode())
        return [tallies[path] for path in own]

    def commands(self) -> Commands:
        plans = {file.request.destination: file.plan for file in self._files}
        return self._publisher.commands(plans, is_release=True)

    def _recipe(self) -> Recipe:
        options: dict[str, Any] = {}
        for file in self._files:
            budget = file.request.budget
            name = "format" if not budget else "size" if budget.size else "bits"
            value = file.plan.format if not budget else budget.bits or _spelled(budget)
            options[name] = (*options.get(name, ()), value)
        options |= {name: _public(value) for name, value in self._given() if name not in options}
        folder = Path(os.path.realpath(self.request.destination)).name
        return self.spell(str(_public(self.request.source)), f"{folder}/", options)

    def _given(self) -> Iterator[tuple[str, Any]]:
        request = self.request
        for group in filter(None, (request, request.budget, self.settings, request.options)):
            names = (name for name in group.given() if name not in _OF_THIS_RUN_ONLY)
            yield from ((name, getattr(group, name)) for name in names)


def _spelled(budget: Budget) -> str:
    """Its bits, or its size in the unit that gives the shortest exact number."""
    if budget.size is None:
        return repr(budget.bits).removesuffix(".0")
    numbers = {unit: f"{Decimal(budget.size) / size:f}" for unit, size in _UNITS.items()}
    unit = min(numbers, key=lambda unit: (numbers[unit].startswith("0"), len(numbers[unit])))
    return numbers[unit] + unit


def _public(value: Any) -> Any:
    """A path loses its folders, which may tell of its owner. A hub name is no path here."""
    if isinstance(value, tuple):
        return tuple(map(_public, value))
    is_path = isinstance(value, str) and os.path.lexists(value) and not value.isidentifier()
    if is_path or isinstance(value, Path):
        return Path(os.path.abspath(value)).name if is_path else Path(value.absolute().name)  # noqa: PTH100
    return value
