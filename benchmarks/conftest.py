"""The suite's options, and its closing table."""

import pytest

import nqk
from benchmarks.cases import CASES, MEMORY_CASES
from benchmarks.ratios import Measurements, ratios, table
from benchmarks.sweep.cases import SHAPES, slowest

_SUITES = {"whole": CASES, "shapes": SHAPES}
_MEASURED = pytest.StashKey[Measurements]()


def pytest_addoption(parser):
    add = parser.getgroup("nqk benchmarks").addoption
    add("--suite", choices=_SUITES, default="whole", help="which cases to time")
    add("--rounds", type=int, help="turns of each contender (default: up to 9, by its time)")
    add("--side", type=int, help="the matrices' side, a multiple of 256")
    add("--threads", type=int, help="threads for nqk and every peer that has any")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore:torch.quantize_per_tensor:UserWarning")
    if threads := config.getoption("threads"):
        nqk.set_num_threads(threads)
    config.stash[_MEASURED] = Measurements()


def pytest_ignore_collect(collection_path, config):
    is_left_out = collection_path.name == "test_memory.py" and config.getoption("suite") != "whole"
    return is_left_out or None


def pytest_generate_tests(metafunc):
    if metafunc.function.__name__ == "test_speed":
        cases = _SUITES[metafunc.config.getoption("suite")]
        metafunc.parametrize("case", cases, ids=lambda case: case.name.replace(" ", "_"))


@pytest.fixture
def measurements(pytestconfig):
    return pytestconfig.stash[_MEASURED]


@pytest.hookimpl(wrapper=True)
def pytest_terminal_summary(terminalreporter, config):
    yield
    cases = _SUITES[config.getoption("suite")]
    if rows := list(ratios(config.stash[_MEASURED], cases, MEMORY_CASES)):
        terminalreporter.section("ratios")
        for line in [*table(rows), *slowest(rows)]:
            terminalreporter.line(line)
