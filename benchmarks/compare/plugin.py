"""What pytest does under `--compare`."""

import tempfile
from pathlib import Path

import pytest

from benchmarks import sources
from benchmarks.cases import GAINS
from benchmarks.compare.comparison import Comparison, Trial
from benchmarks.compare.pair import Pair
from benchmarks.functions import GUARDS
from benchmarks.saved import setting_here, snapshot_in
from benchmarks.suites import BY_NAME, SUITES


class Comparing:
    def __init__(self, config: pytest.Config) -> None:
        self._option, self._comparison = config.getoption, Comparison()
        if name := self._option("commit"):
            commit, package = sources.of_commit(name)
            scratch = tempfile.TemporaryDirectory(prefix="nqk-bench-")
            config.add_cleanup(scratch.cleanup)
            sources.write(package, folder := Path(scratch.name))
            self._earlier = f"commit {commit[:7]}"
            self._comparison.goals = GAINS.get(commit[:7], {})
        else:
            folder, self._earlier = snapshot_in(self._option("folder")), "the last run's snapshot"
            if not (package := sources.read(folder)):
                raise ValueError(
                    f"{folder} has no snapshot; run `make bench` or `make bench-quick`"
                )
        if package == sources.read(sources.TREE):
            self._earlier += ", which is the same code"
        self._pair = Pair(sources.TREE, folder)
        config.add_cleanup(self._pair.close)

    def _trials(self) -> list[Trial]:
        if slowed := self._option("slow"):
            functions = GUARDS if slowed == "each" else [slowed]
            chosen = [(BY_NAME[name], f) for f in functions for name in GUARDS[f]]
        else:
            chosen = [(case, None) for case in SUITES[self._option("suite")] if case.is_compared]
        return [Trial(case.name, self._option("side") or case.side, f) for case, f in chosen]

    @pytest.fixture
    def comparison(self) -> Comparison:
        return self._comparison

    @pytest.fixture
    def pair(self) -> Pair:
        return self._pair

    def pytest_generate_tests(self, metafunc):
        if "trial" in metafunc.fixturenames:
            metafunc.parametrize("trial", self._trials(), ids=lambda t: t.case.replace(" ", "_"))

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items):
        """The verdict comes last, whatever `-k` selects."""
        verdicts = [item for item in items if "trial" not in item.fixturenames]
        items[:] = [item for item in items if item not in verdicts]
        yield
        items += verdicts

    @pytest.hookimpl(wrapper=True)
    def pytest_terminal_summary(self, terminalreporter):
        yield
        terminalreporter.section("times as fast as earlier code")
        terminalreporter.line(f"The tree beside {self._earlier}")
        for line in (setting_here(self._option("side")).text, *self._comparison.lines()):
            terminalreporter.line(line)
