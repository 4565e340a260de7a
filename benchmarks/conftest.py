"""The suite's options, its closing table, and its comparison with a saved run."""

from functools import partial
from pathlib import Path

import pytest
import torch

import nqk
from benchmarks.cases import CASES, MEMORY_CASES
from benchmarks.comparison import compare
from benchmarks.ratios import Measurements, ratios, table
from benchmarks.saved import SavedRun
from benchmarks.timing import time_again

_RUN, _BASELINE = pytest.StashKey[SavedRun](), pytest.StashKey[SavedRun]()
_NOTES = pytest.StashKey[list[str]]()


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
        except ValueError as error:
            raise pytest.UsageError(error) from None
        if baseline.setting != run.setting:
            raise pytest.UsageError(f"{path} is of {baseline.setting}, and this is {run.setting}")


@pytest.fixture
def measurements(pytestconfig):
    return pytestconfig.stash[_RUN].measurements


def _rows(run):
    return list(ratios(run.measurements, CASES, MEMORY_CASES))


def _would_lose_cases(run, path):
    try:
        saved = SavedRun.load(path)
    except ValueError:
        return False
    return bool({row.case for row in _rows(saved)} - {row.case for row in _rows(run)})


def pytest_sessionfinish(session):
    config, run = session.config, session.config.stash[_RUN]
    if session.exitstatus != pytest.ExitCode.OK:
        return
    notes = config.stash[_NOTES] = []
    if (path := config.getoption("save")) and _rows(run):
        if _would_lose_cases(run, path):
            notes.append(f"Not saved, since {path} has more cases. Name another file to save in.")
        else:
            run.save(path)
    if baseline := config.stash.get(_BASELINE, None):
        time = partial(time_again, side=run.side, rounds=config.getoption("rounds"))
        comparison = compare(baseline.measurements, run.measurements, CASES, time)
        notes += comparison.lines
        if not comparison.has_passed:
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
    if notes := config.stash.get(_NOTES, None):
        terminalreporter.section("the saved run")
        for line in notes:
            terminalreporter.line(line)
