"""The benchmarks run, and their peers do the same work as nqk. No time here is a close call."""

import functools
import itertools
import pickle
import threading
import time

import numpy as np
import pytest
import torch

import nqk
from benchmarks import sources, start_up
from benchmarks.case import Arranged
from benchmarks.cases import CASES, MEMORY_CASES, TIMES_GGML_WITH_CODEBOOKS
from benchmarks.functions import GUARDS, wrapped
from benchmarks.inputs import weights
from benchmarks.peers.threads import by_rows
from benchmarks.saved import runs_in, snapshot_in
from benchmarks.suites import BY_NAME
from benchmarks.sweep.cases import SHAPES
from benchmarks.sweep.forms import ORDERS
from benchmarks.tests.support import run_python

pytestmark = [pytest.mark.torch, pytest.mark.llama_cpp, pytest.mark.patched_libraries]

SIDE = 256
CODEBOOKS = set(TIMES_GGML_WITH_CODEBOOKS)


def values(result):
    if isinstance(result, nqk.AffineTensor):
        result = result.codes
    if isinstance(result, nqk.BlockTensor):
        result = result.data
    if isinstance(result, tuple):
        result = result[0]
    if isinstance(result, torch.Tensor):
        result = (result.int_repr() if result.is_quantized else result.float()).numpy()
    return result.astype(np.float32).ravel()


def distinct(cases):
    """The cases of one job at several sizes are the same here.

    So are the codebook types, for each of which ggml would take long to build its tables.
    """
    cases = [c for c in cases if c.name.removeprefix("encode ") not in CODEBOOKS - {"iq3_s"}]
    return [c for c in cases if not c.name.endswith(" elements") or c.side == SIDE]


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor:UserWarning")
@pytest.mark.parametrize("case", distinct(CASES) + SHAPES, ids=lambda case: case.name)
def test_peers_do_the_same_work(case):
    calls = {name: setup(SIDE) for name, setup in case.work.contenders.items() if name != "usual"}
    ours = calls.pop("nqk")()
    for name, call in calls.items():
        theirs, share = call(), call.share if isinstance(call, Arranged) else 1
        if name == "one thread":
            assert pickle.dumps(theirs) == pickle.dumps(ours)
        elif name == "plain":
            assert (theirs.format, theirs.block) == (ours.format, ours.block)
            assert not np.array_equal(theirs.scale, ours.scale)
        elif name == "file copy":
            assert ours.source_bytes > 2 * ours.bytes
        elif case.work.error:
            # hqq has zero points between the codes, and so a little less error.
            expected = pytest.approx(
                case.work.error(SIDE, ours), rel=0.04 if name == "hqq" else 0.01
            )
            assert case.work.error(SIDE, theirs) == expected
        elif name == "ggml" and case.name.removeprefix("encode ") in CODEBOOKS:
            restored = nqk.dequantize(nqk.BlockTensor(theirs, ours.format))
            assert np.std(restored - weights(SIDE)[: len(theirs)]) < 0.25 * np.std(weights(SIDE))
        elif name in ("ggml", "gguf"):
            whole = ours.data if isinstance(ours, nqk.BlockTensor) else ours
            assert np.array_equal(theirs, whole[: round(share * SIDE)])
        elif name.endswith("copy"):
            assert np.array_equal(theirs, weights(SIDE, theirs.dtype.name))
        elif case.name.startswith("Hessian"):
            x = np.concatenate([weights(SIDE), weights(SIDE).T])
            for matrix, part in (ours, x), (theirs, x[: round(share * len(x))]):
                np.testing.assert_allclose(matrix, part.T @ part, atol=0.05)
        elif case.name.startswith("quantize"):
            # nqk rounds a scale up and its peers to nearest, which moves a tie by one code.
            # bfloat16 has many ties, some in a zero point, and those move a whole block.
            difference = np.abs(values(theirs) - values(ours))
            # In a block of one positive value, nqk's code is 1 and NumPy's is the highest.
            difference[(values(ours) == 1) & (values(theirs) == 15) & (case in SHAPES)] = 0
            assert difference.max() <= 1, name
            assert np.count_nonzero(difference) < 0.02 * difference.size, name
        else:
            assert np.array_equal(values(theirs), values(ours)), name


@pytest.mark.parametrize("order", ORDERS)
def test_an_order_moves_the_values_in_memory_alone(order):
    x = weights(SIDE).reshape(4, 8, 16, -1)
    moved = ORDERS[order](x)
    assert np.array_equal(moved, x)
    assert (moved.flags.c_contiguous and moved.dtype.isnative) == (order == "dense")


def test_each_call_folds_a_new_onnx_model():
    call = BY_NAME["onnx qdq_to_dq"].work.contenders["nqk"](SIDE)
    first, second = call(), call()
    assert first is not second
    assert [node.op_type for node in second.graph.node] == ["DequantizeLinear"]


@pytest.mark.parametrize(
    ("function", "case"), [(function, case) for function in GUARDS for case in GUARDS[function]]
)
def test_a_guard_spends_its_time_in_its_function(function, case):
    inside = []

    def timed(original):
        def call(*arguments, **options):
            start = time.perf_counter()
            result = original(*arguments, **options)
            inside.append(time.perf_counter() - start)
            return result

        return call

    def share_inside():
        if getattr(call, "reset", None):
            call.reset()
        inside.clear()
        start = time.perf_counter()
        getattr(call, "call", call)()
        return sum(inside) / (time.perf_counter() - start)

    with wrapped(function, timed):
        call = BY_NAME[case].work.contenders["nqk"](SIDE)
        call()  # Compiles.
        assert any(share_inside() > 0.5 for _ in range(20))


def test_a_large_copy_is_shared_among_threads(request):
    callers = set()

    def fill(out, x):
        callers.add(threading.get_ident())
        out[...] = x

    nqk.set_num_threads(2)
    request.addfinalizer(lambda: nqk.set_num_threads(None))
    out = by_rows(fill, np.zeros((1024, 1024), np.float32), weights(1024))()
    assert (len(callers), np.array_equal(out, weights(1024))) == (2, True)


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the suite on small matrices, with its saved runs in `tmp_path`."""
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # It would turn the timing off.
    command = "-m", "pytest", "-p", "no:cacheprovider", "benchmarks/run"
    options = f"--side={SIDE}", f"--folder={tmp_path}", "--rounds=3"
    return functools.partial(run_python, *command, *options)


def test_a_run_gives_verdicts_and_saves_itself_with_the_code(bench, tmp_path):
    slowed = "-p", "benchmarks.tests.slow_round", "--side=2048"
    outcome = bench("--save", *slowed, "-k", "half_away or test_memory")
    table = outcome.stdout.partition("ratios of paired times")[2].splitlines()
    verdicts = [line.split()[-1] for line in table if line.startswith(("round", "memory:"))]
    assert verdicts == ["MISSED"] + ["met"] * len(MEMORY_CASES), outcome.stdout
    (run,) = runs_in(tmp_path)
    assert [len(times) for times in run.measurements.seconds["round half_away"].values()] == [3, 3]
    assert sources.read(snapshot_in(tmp_path)) == sources.read(sources.TREE) != {}


def test_a_comparison_fails_on_the_slower_case_alone(bench, tmp_path):
    """This snapshot's `round` takes no time, its `cast` takes ages, and it has no `pack_bits`."""
    stand_ins = b"""
import time
del _HOMES["pack_bits"]
def round(*arguments, **options): pass
def cast(*arguments, **options): time.sleep(0.05)
"""
    package = sources.read(sources.TREE)
    package["nqk/__init__.py"] += stand_ins
    sources.write(package, snapshot_in(tmp_path))
    outcome = bench(
        "--compare", "-k", "half_away or cast_float16 or (pack_bits and not unpack)", status=1
    )
    assert "SLIPPED: round half_away took" in outcome.stdout
    assert "cannot run it: pack_bits 4 (AttributeError" in outcome.stdout
    assert "Compared 2 of 3 cases; 1 slipped." in outcome.stdout


def test_a_comparison_needs_a_snapshot(bench):
    assert "run `make bench`" in bench("--compare", status=4).stderr


def test_start_up_gives_a_verdict_for_every_figure(monkeypatch, capsys):
    """Every call runs, but its time is made up: only the first of each table is too slow."""

    def process_seconds(program, clock, run=start_up.process_seconds):
        assert run(program, clock) > 0
        return 2.1 if program.endswith(start_up.FIRST_CALLS[0]) else 1.0

    def microseconds(call):
        call()
        return next(times)

    times = itertools.chain([22.0], itertools.repeat(1.0))
    monkeypatch.setattr(start_up, "process_seconds", process_seconds)
    monkeypatch.setattr(start_up, "microseconds", microseconds)
    start_up.print_first_results(1, "wall")
    start_up.print_overheads(1)
    verdicts = [line.split()[-1] for line in capsys.readouterr().out.splitlines() if line[0] == " "]
    tables = start_up.FIRST_CALLS, start_up.small_calls()
    assert verdicts == ["met" if row else "MISSED" for rows in tables for row in range(len(rows))]


def test_gptq_beats_plain_rounding_on_held_out_tokens_of_a_real_model():
    outcome = run_python("-m", "benchmarks.gptq_real_layer")
    rows = (line.strip("|% ").split(" | ") for line in outcome.stdout.splitlines() if "%" in line)
    held_out = {name: float(unseen) for name, _, unseen in rows}
    assert held_out["GPTQ"] < 0.9 * held_out["Round-to-nearest"]
