"""The suite's options, and which of its tests they call for."""

from pathlib import Path

import pytest

import nqk
from benchmarks.compare.plugin import Comparing
from benchmarks.functions import GUARDS
from benchmarks.plugin import Measuring
from benchmarks.suites import SUITES


def pytest_addoption(parser):
    add = parser.getgroup("nqk benchmarks").addoption
    add("--suite", choices=SUITES, default="whole", help="which cases to time")
    add("--rounds", type=int, help="turns of each contender (default: up to 9, by its time)")
    add("--side", type=int, help="the matrices' side, a multiple of 256")
    add("--threads", type=int, help="threads for nqk and every peer that has any")
    add("--folder", type=Path, default=Path("build/bench"), help="where runs are saved")
    add("--save", action="store_true", help="save the run, and a snapshot of nqk's code")
    add("--publish", action="store_true", help="with --suite=shapes: write it into the manual")
    add("--compare", action="store_true", help="time that snapshot in turns with the tree")
    add("--commit", help="with --compare: a commit to time in place of the snapshot")
    add(
        "--slow",
        choices=[*GUARDS, "each"],
        metavar="FUNCTION",
        help="with --compare: halve the speed of a function such as nqk.cast, or of `each` in turn",
    )


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore:torch.quantize_per_tensor:UserWarning")
    option = config.getoption
    if not option("compare") and (option("commit") or option("slow")):
        raise pytest.UsageError("--commit and --slow are options of `make bench-compare`")
    is_whole = not (option("keyword") or option("side") or option("compare"))
    if option("publish") and not (option("suite") == "shapes" and is_whole):
        raise pytest.UsageError("--publish is for a whole run of `make bench-shapes`")
    try:
        if threads := option("threads"):
            nqk.set_num_threads(threads)
        config.pluginmanager.register((Comparing if option("compare") else Measuring)(config))
    except ValueError as error:
        raise pytest.UsageError(error) from None


def pytest_ignore_collect(collection_path, config):
    is_comparing = config.getoption("compare")
    is_wanted = {
        "test_compare.py": is_comparing,
        "test_speed.py": not is_comparing,
        "test_memory.py": not is_comparing and config.getoption("suite") == "whole",
    }
    return None if is_wanted.get(collection_path.name, True) else True
