"""The suite's options, its closing table, and its comparison with a saved run."""

from pathlib import Path

import pytest
import torch

import nqk
from benchmarks.cases import CASES, MEMORY_CASES
from benchmarks.ratios import Measurements, ratios, regressions, table
from benchmarks.saved import SavedRun

_RUN, _BASELINE = pytest.StashKey[SavedRun](), pytest.StashKey[SavedRun]()
_FAILURES = pytest.StashKey[list[str]]()


def pytest_addoption(parser):
    add = parser.getgroup("nqk benchmarks").addoption
    add("--rounds", type=int, help="timed calls of each contender (default: 1 s)")
    add("--side", type=int, help="the matrices' side, a multiple of 256")
    add("--threads", type=int, help="threads for nqk and every peer that has any")
    add("--save", type=Path, help="a file to save the run in")
    add("--against", type=Path, help="a saved run; fail if a ratio is over 20%% worse than there")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore:torch.quantize_per_tensor:UserWarning")
    if threads := config.getoption("threads"):
        nqk.set_num_threads(threads)
    torch.set_num_threads(nqk.get_num_threads())
    run = config.stash[_RUN] = SavedRun.here(Measurements(), config.getoption("side"))
    if path := config.getoption("against"):
        try:
            baseline = config.stash[_BASELINE] = SavedRun.load(path)
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise pytest.UsageError(f"{path} is no saved run ({error}); run `make bench`") from None
        if baseline.setting != run.setting:
            raise pytest.UsageError(f"{path} is of {baseline.setting}, and this is {run.setting}")


@pytest.fixture
def measurements(pytestconfig):
    return pytestconfig.stash[_RUN].measurements


def _rows(run):
    return list(ratios(run.measurements, CASES, MEMORY_CASES))


def pytest_sessionfinish(session):
    config, run = session.config, session.config.stash[_RUN]
    if session.exitstatus != pytest.ExitCode.OK:
        return
    if (path := config.getoption("save")) and _rows(run):
        run.save(path)
    if baseline := config.stash.get(_BASELINE, None):
        config.stash[_FAILURES] = regressions(_rows(baseline), _rows(run))
        if config.stash[_FAILURES]:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.hookimpl(wrapper=True)
def pytest_terminal_summary(terminalreporter, config):
    yield
    if rows := _rows(run := config.stash[_RUN]):
        terminalreporter.section("ratios of medians")
        terminalreporter.line(f"{run.setting} (NumPy has one thread)")
        terminalreporter.line(", ".join(map(" ".join, run.versions.items())))
        if run.side:
            terminalreporter.line("The goals were not set for that side.")
        for line in table(rows):
            terminalreporter.line(line)
    if _FAILURES in config.stash:
        terminalreporter.section(f"against {config.getoption('against')}")
        for line in config.stash[_FAILURES] or ["No ratio has slipped."]:
            terminalreporter.line(line)
