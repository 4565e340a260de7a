"""What pytest does when nqk is timed beside its peers: the closing table, and saving the run."""

import pytest

from benchmarks import sources
from benchmarks.cases import MEMORY_CASES
from benchmarks.ratios import Measurements, ratios, table
from benchmarks.saved import SavedRun, add_run, setting_here, snapshot_in, versions_here
from benchmarks.suites import SUITES
from benchmarks.sweep import results as sweep
from benchmarks.sweep.cases import slowest


class Measuring:
    def __init__(self, config: pytest.Config) -> None:
        self._cases = SUITES[config.getoption("suite")]
        self._folder = config.getoption("folder") if config.getoption("save") else None
        self._setting, self._measured = setting_here(config.getoption("side")), Measurements()
        self._package = sources.read(sources.TREE)  # Now, as the tree may be edited during the run.
        self._versions = versions_here() if self._folder else {}
        self._publishes = config.getoption("publish")
        self._notes: list[str] = []

    @pytest.fixture
    def measurements(self) -> Measurements:
        return self._measured

    def pytest_generate_tests(self, metafunc):
        if metafunc.function.__name__ == "test_speed":
            metafunc.parametrize("case", self._cases, ids=lambda case: case.name.replace(" ", "_"))

    def pytest_sessionfinish(self, exitstatus):
        if self._folder and exitstatus == pytest.ExitCode.OK and self._measured.seconds:
            code, snapshot = sources.digest(self._package), snapshot_in(self._folder)
            run = SavedRun(code, self._setting, self._versions, self._measured)
            sources.write(self._package, snapshot)
            self._notes.append(f"Saved {add_run(run, self._folder)}, and the code in {snapshot}")
        if self._publishes and exitstatus == pytest.ExitCode.OK:
            sweep.publish(self._setting.text, ratios(self._measured, self._cases, []))

    @pytest.hookimpl(wrapper=True)
    def pytest_terminal_summary(self, terminalreporter):
        yield
        if rows := list(ratios(self._measured, self._cases, MEMORY_CASES)):
            terminalreporter.section("ratios of paired times")
            terminalreporter.line(self._setting.text)
            if self._versions:
                terminalreporter.line(", ".join(map(" ".join, self._versions.items())))
            for line in (*table(rows), *self._notes):
                terminalreporter.line(line)
        if lines := list(slowest(rows)):
            terminalreporter.section("the slowest cases")
            for line in lines:
                terminalreporter.line(line)
