"""The one flow from a model to its smaller copy, for every container."""

import difflib
import os
import re
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nqk._calibration.settings import Settings
from nqk._calibration.store import Store
from nqk._containers import registry
from nqk._errors import OptionError, keyword
from nqk._model.blueprint import Blueprint
from nqk._model.container import Container, MixedContainer
from nqk._model.destination import check_apart, check_destination, check_sources
from nqk._model.disk_space import check_disk_space
from nqk._model.downloads import Downloads
from nqk._model.options import Options
from nqk._model.publisher import Commands
from nqk._model.request import Budget, Request
from nqk._model.results import FileResult
from nqk._model.tensors import Model
from nqk._pipeline.choose import check_budget, choose
from nqk._pipeline.disk_needs import disk_needs, largest_output
from nqk._pipeline.encode import rehearsals
from nqk._pipeline.measurements import measure
from nqk._pipeline.summary import summarize
from nqk._pipeline.write import write
from nqk._runtime.ahead import compile_meanwhile

if TYPE_CHECKING:
    from nqk._calibration.calibration import Calibration

PathName = str | os.PathLike[str]


def option_groups() -> list[type[Options]]:
    """The classes that declare `quantize_file`'s keywords, and so the command line's flags."""
    return [*dict.fromkeys([Request, Budget, Settings, *(k.options for k in registry.CONTAINERS)])]


def _takes(container: type[Container], group: type[Options]) -> bool:
    is_mixed = issubclass(container, MixedContainer)
    is_own = issubclass(container.options, group)
    return is_own or group in (Request, Settings) or (group is Budget and is_mixed)


class Conversion:
    """One run. The constructor checks options and headers and plans the output; `run` writes it."""

    def __init__(
        self, source: PathName, destination: PathName, format: str | None, **options: Any
    ) -> None:
        source, destination = os.fspath(source), os.fspath(destination)
        given = {
            group: {name: options.pop(name) for name, *_ in group.declared() if name in options}
            for group in option_groups()
        }
        for name in options:
            known = [own for group in given for own, *_ in group.declared()]
            nearest = difflib.get_close_matches(name, known, n=1)
            advice = f"did you mean {nearest[0]!r}?" if nearest else "`help` on it lists them"
            raise TypeError(
                f"quantize_file() got an unexpected keyword argument {name!r}; {advice}"
            )
        groups: Any = {
            group: group(**ChainMap(*(given.get(base, {}) for base in group.__mro__)))
            for group in given
            if group is not Request
        }
        budget, self.settings = groups[Budget], groups[Settings]
        if [format, budget.size, budget.bits].count(None) != 2:
            names = map(keyword, ("format", "size", "bits"))
            only = "only " * any(aim is not None for aim in (format, budget.size, budget.bits))
            raise OptionError("pass {}one of {}, {} and {}".format(only, *names))
        self._kind, is_folder = self._judge(source, destination, given[Request].get("onnx_file"))
        for group, values in groups.items():
            for name in () if _takes(self._kind, group) else values.given():
                takers = " and ".join(k.name for k in registry.CONTAINERS if _takes(k, group))
                raise OptionError(
                    f"{keyword(name)} applies only to {takers}, and {destination} will be"
                    f" {self._kind.name}; leave it out, or name another kind of destination"
                )
        if format is not None and budget.measurements:
            raise OptionError(
                f"{keyword('measurements')} applies only with {keyword('size')} or"
                f" {keyword('bits')}"
            )
        self.request = request = Request(
            source=source,
            destination=destination,
            is_folder=is_folder,
            format=format or "",
            budget=budget if format is None else None,
            options=groups[self._kind.options],
            is_calibrated=bool(self.settings.calibrate),
            **given[Request],
        )
        self._outputs = [budget.measurements] if budget.measurements else []
        self._kind.check_request(request)
        self.settings.check(has_executor=request.executor is not None)
        self._downloads = Downloads(request)
        with self._downloads.planning():
            self._make_plan(self._kind.view(registry.open_source(request), request))

    def _judge(
        self, source: str, destination: str, onnx_file: str | None
    ) -> tuple[type[Container], bool]:
        return registry.judge_destination(registry.container_of(source, onnx_file), destination)

    def _make_plan(self, model: Model) -> None:
        """Plans with each tensor's smallest candidate. Under a budget, `run` chooses again."""
        self._model, self._container = model, self._kind(model, self.request)
        self._candidates = self._container.candidates()
        self.plan = self._container.lay_out([own[0] for own in self._candidates])
        self._check_outputs()
        if isinstance(self._container, MixedContainer):
            check_budget(self._container, self._candidates, self.plan)

    @property
    def sources(self) -> list[Path]:
        """Every file and folder here that the run reads."""
        request, copies = self.request, self.plan.blueprint.copies.values()
        named = *request.options.inputs(), *self.settings.inputs()
        own = registry.paths_of(request.source, self.plan.model)
        return [*dict.fromkeys([*own, *named, *(file.path for file in copies if file.location)])]

    def add_output(self, path: Path) -> None:
        """Checks a further file that the caller will write, against all that the run touches."""
        self._outputs.append(path)
        self._check_outputs()
        check_destination(path, self.sources, force=self.request.force)

    @property
    def _blueprint(self) -> Blueprint:
        """Of what appears at the destination."""
        return self.plan.blueprint

    def _check_outputs(self) -> None:
        destination, blueprint = Path(self.request.destination), self._blueprint
        store = re.escape(Store.stem(destination)) + Store.ENDING
        beside = [
            destination.with_name(name) for name in self.plan.beside if not self.request.is_folder
        ]
        check_apart(destination, [*beside, *self._outputs], f"{store}|{blueprint.siblings}")
        check_destination(destination, self.sources, blueprint, force=self.request.force)
        for path in beside:
            check_destination(path, self.sources, force=self.request.force)

    def run(self) -> FileResult:
        request = self.request
        with self._downloaded(), self._calibration() as calibration:
            if isinstance(container := self._container, MixedContainer):
                arguments = container, self._candidates, self.sources, calibration
                self.plan = choose(
                    container, self._candidates, self.plan, lambda: measure(*arguments)
                )
                self._check_outputs()  # Its shards have their names only now.
            if calibration:
                (self.plan,) = calibration.applied(self.plan)
            tallies = {} if request.dry_run else write(self.plan, request, self.sources)
        return summarize(self.plan, request, tallies)

    def commands(self) -> Commands:
        """How to run what was written."""
        publisher, plans = self._kind.publisher, {self.request.destination: self.plan}
        return publisher.commands(plans, is_release=False) if publisher else {}

    @contextmanager
    def _downloaded(self) -> Iterator[None]:
        """Checks the disks, and makes the model readable for the block."""
        with self._downloads.running():
            check_disk_space(*disk_needs(self.plan, self.request, self.settings, self._sizes()))
            self._download()
            yield

    def _sizes(self) -> list[int]:
        """The most bytes that each output may take."""
        return [largest_output(self._container, self._candidates, self.plan)]

    def _download(self) -> None:
        """Downloads a hub model's weights and plans again, unless a dry run needs none."""
        request, is_remote = self.request, self._model.is_remote
        if request.is_calibrated and is_remote:
            from nqk._calibration.calibration import check_before_download  # It imports torch.

            check_before_download(self.plan.model, self.settings)
        if request.dry_run and not request.budget and (is_remote or not request.is_calibrated):
            return
        if is_remote and request.compiles_ahead:
            compile_meanwhile(rehearsals(self.plan.steps))
        if (here := self._model.downloaded(self.plan.blueprint.copies)) is not self._model:
            self._make_plan(here)

    @contextmanager
    def _calibration(self) -> Iterator["Calibration | None"]:
        """Yields the calibration, if any. Its progress stays on disk until the block succeeds."""
        request = self.request
        if not request.is_calibrated or self.plan.model.is_remote:
            yield None
            return
        from nqk._calibration.calibration import Calibration  # It imports torch.

        calibration = Calibration(self.plan.model, self._candidates, request, self.settings)
        check_sources(calibration.store.folder, self.sources)
        with nullcontext() if request.dry_run and not request.budget else calibration.store.held():
            yield calibration
