"""The suite's options, and its closing table."""

import numba
import numpy as np
import onnxruntime
import pytest
import torch

import nqk
from benchmarks.cases import CASES, MEMORY_CASES
from benchmarks.ratios import Measurements, ratios, table

_RUN = pytest.StashKey[Measurements]()


def pytest_addoption(parser):
    group = parser.getgroup("nqk benchmarks")
    group.addoption("--rounds", type=int, help="timed calls of each contender (default: 1 s)")
    group.addoption("--side", type=int, help="the matrices' side, a multiple of 256")
    group.addoption("--threads", type=int, help="threads for nqk and every peer that has any")


def pytest_configure(config):
    config.stash[_RUN] = Measurements()
    config.addinivalue_line("filterwarnings", "ignore:torch.quantize_per_tensor:UserWarning")
    if threads := config.getoption("threads"):
        nqk.set_num_threads(threads)
    torch.set_num_threads(nqk.get_num_threads())


@pytest.fixture
def measurements(pytestconfig):
    return pytestconfig.stash[_RUN]


@pytest.hookimpl(wrapper=True)
def pytest_terminal_summary(terminalreporter, config):
    yield
    if rows := list(ratios(config.stash[_RUN], CASES, MEMORY_CASES)):
        terminalreporter.section("ratios of medians")
        libraries = (nqk, numba, np, torch, onnxruntime)
        versions = ", ".join(f"{library.__name__} {library.__version__}" for library in libraries)
        terminalreporter.line(f"{versions}; threads: {nqk.get_num_threads()} (NumPy: 1)")
        if side := config.getoption("side"):
            terminalreporter.line(f"Every side is {side}, which the goals were not set for.")
        for line in table(rows):
            terminalreporter.line(line)
