"""The benchmarks run, and their peers do the same work as nqk. Nothing here judges a time."""

import sys
import threading

import numpy as np
import pytest
import torch

import nqk
from benchmarks import start_up
from benchmarks.case import Case, Work
from benchmarks.cases import CASES, MEMORY_CASES
from benchmarks.inputs import weights
from benchmarks.peers.threads import by_rows
from benchmarks.ratios import Measurements, ratios
from benchmarks.saved import SavedRun
from tests.cli.support import run_process
from tests.support.compare import assert_same, threads

SIDE = 256


def values(result):
    if isinstance(result, nqk.AffineTensor):
        result = result.codes
    if isinstance(result, tuple):
        result = result[0]
    if isinstance(result, torch.Tensor):
        result = (result.int_repr() if result.is_quantized else result.float()).numpy()
    return result.astype(np.float32).reshape(SIDE, SIDE)


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor:UserWarning")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_peers_do_the_same_work(case):
    results = {name: setup(SIDE)() for name, setup in case.work.contenders.items()}
    ours = results.pop("nqk")
    for name, theirs in results.items():
        if name == "one thread":
            assert_same(theirs, ours)
        elif case.work.error:
            expected = pytest.approx(case.work.error(SIDE, ours), rel=0.01)
            assert case.work.error(SIDE, theirs) == expected
        elif name == "ggml":
            assert np.array_equal(theirs, ours.data)
        elif name == "gguf":
            assert np.array_equal(theirs, ours)
        elif name.endswith("copy"):
            assert np.array_equal(theirs, weights(SIDE, theirs.dtype.name))
        elif case.name.startswith("quantize"):
            # nqk rounds a scale up and its peers to nearest, which moves a tie by one code.
            # bfloat16 has many ties, some in a zero point, and those move a whole block.
            difference = np.abs(values(theirs) - values(ours))
            assert difference.max() <= 1, name
            assert np.count_nonzero(difference) < 0.02 * difference.size, name
        else:
            assert np.array_equal(values(theirs), values(ours)), name


def test_a_large_copy_is_shared_among_threads():
    callers = set()

    def fill(out, x):
        callers.add(threading.get_ident())
        out[...] = x

    with threads(2):
        out = by_rows(fill, np.zeros((1024, 1024), np.float32), weights(1024))()
    assert (len(callers), np.array_equal(out, weights(1024))) == (2, True)


def test_verdicts():
    work = Work(dict.fromkeys(["nqk", "copy", "paper", "other"]))
    case = Case("job", work, {"copy": 1.5}, {"paper": 8}, error_within=1.005)
    run = Measurements(
        seconds={"job": {"nqk": 2, "copy": 1, "paper": 18, "other": 4}},
        errors={"job": {"nqk": 101, "paper": 100}},
    )
    found = [(row.value, row.verdict) for row in ratios(run, [case], [])]
    assert found == [(2, "MISSED"), (9, "met"), (0.5, ""), (1.01, "MISSED")]


def test_suite_ends_with_a_verdict_for_every_goal(monkeypatch, tmp_path):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # It would turn the timing off.
    pytest_command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider"]
    saved, arguments = tmp_path / "run.json", ("benchmarks", "--rounds=1", f"--side={SIDE}")
    outcome = run_process(*arguments, f"--save={saved}", command=pytest_command)
    assert outcome.status == 0, outcome.out
    table = outcome.out.partition("ratios of medians")[2].splitlines()
    goals = sum(len(case.within | case.faster) + bool(case.error_within) for case in CASES)
    assert sum(line.endswith((" met", " MISSED")) for line in table) == goals + len(MEMORY_CASES)

    # No noise could hide a saved run in which nqk took no time.
    run = SavedRun.load(saved)
    run.measurements.seconds["round ceil"]["nqk"] = 1e-15
    run.save(saved)
    outcome = run_process(*arguments, "-kceil", f"--against={saved}", command=pytest_command)
    assert outcome.status == 1
    assert "round ceil: nqk/copy slipped" in outcome.out

    outcome = run_process(*arguments, "-kceil", f"--save={saved}", command=pytest_command)
    assert "Not saved" in outcome.out
    assert SavedRun.load(saved) == run


def test_start_up_gives_a_verdict_for_every_figure():
    outcome = run_process("-m", "benchmarks.start_up", "--rounds=1", command=[sys.executable])
    assert outcome.status == 0, outcome.err
    verdicts = [line for line in outcome.out.splitlines() if line.endswith((" met", " MISSED"))]
    assert len(verdicts) == len(start_up.FIRST_CALLS) + len(start_up.small_calls())


def test_gptq_beats_plain_rounding_on_held_out_tokens_of_a_real_model():
    outcome = run_process("benchmarks/gptq_real_layer.py", command=[sys.executable])
    assert outcome.status == 0, outcome.err
    rows = (line.rsplit(maxsplit=2) for line in outcome.out.splitlines() if line.endswith("%"))
    held_out = {name: float(unseen.rstrip("%")) for name, _, unseen in rows}
    assert held_out["GPTQ"] < 0.9 * held_out["plain rounding"]
