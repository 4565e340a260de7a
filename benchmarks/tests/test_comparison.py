"""How the benchmarks take turns and judge times, on times that are made up."""

import re
import subprocess
import time

import pytest

from benchmarks import sources
from benchmarks.case import Arranged, Case, Work
from benchmarks.cases import CASES, GAINS
from benchmarks.compare.comparison import Comparison, Trial
from benchmarks.functions import GUARDS, QUICK, at_half_speed
from benchmarks.ratios import Measurements, paired, ratios
from benchmarks.suites import BY_NAME
from benchmarks.sweep.cases import SHAPES, slowest
from benchmarks.timing import Contender, Contest
from devtools import ROOT

JOB = Trial("job", 256)
DO_NO_WORK = {"nqk.get_num_threads", "nqk.set_num_threads", "nqk.patch"}


@pytest.fixture
def clock(monkeypatch):
    """Stands still but for `clock(seconds)`, and for a microsecond at each reading."""
    now = 0.0

    def advance(seconds=1e-6):
        nonlocal now
        now += seconds
        return now

    monkeypatch.setattr(time, "perf_counter", advance)
    monkeypatch.setattr("benchmarks.timing.wait_for_idle_threads", lambda: False)
    return advance


def test_contenders_alternate_and_slow_ones_get_fewer_turns(clock):
    order = []

    def taking(name, seconds):
        return Contender(lambda: (order.append(name), clock(seconds)))

    costs = {"nqk": 0.1, "slow": 1.5, "slower": 3}
    seconds = Contest({name: taking(name, cost) for name, cost in costs.items()}).finish()
    assert order == ["nqk", "slow", "slower", "slow", "nqk", "nqk", "nqk", "nqk"]
    assert seconds["slow"] == pytest.approx([1.5, 1.5], rel=1e-3)


def test_a_short_call_is_warmed_and_a_share_scaled_and_a_reset_untimed(clock):
    costs = iter([0.03, 0.004, 0.004, 0.004])
    call = Arranged(lambda: clock(next(costs)), share=1 / 8, reset=lambda: clock(1))
    assert Contender(call)() == pytest.approx(0.032, rel=1e-3)


def test_a_slowed_function_takes_twice_as_long(clock):
    assert Contender(at_half_speed(lambda: clock(0.05)))() == pytest.approx(0.1, rel=1e-3)


def test_a_ratio_is_of_times_in_the_same_round():
    ratio = paired("job", {"nqk": [1, 10, 4, 99], "peer": [2, 30, 40]}, "peer", as_speedup=True)
    assert (ratio.of, ratio.value, ratio.spread) == ("peer/nqk", 3, (2.5, 6.5))


def test_verdicts():
    work = Work(dict.fromkeys(["nqk", "copy", "paper", "other"]))
    case = Case("job", work, {"copy": 1.5}, {"paper": 8}, error_within=1.005)
    run = Measurements(
        seconds={"job": {"nqk": [2], "copy": [1], "paper": [18], "other": [4]}},
        errors={"job": {"nqk": 101, "paper": 100}},
    )
    found = [(row.value, row.verdict) for row in ratios(run, [case], [])]
    assert found == [(2, "MISSED"), (9, "met"), (0.5, ""), (1.01, "MISSED")]


def test_the_sweep_names_its_slowest_cases():
    first, second = (case.name for case in SHAPES[:2])
    seconds = {
        first: {"nqk": [2], "usual": [1], "numpy": [1]},
        second: {"nqk": [9], "usual": [1], "numpy": [10]},
    }
    assert [line.strip() for line in slowest(list(ratios(Measurements(seconds), SHAPES, [])))] == [
        f"9.0 times the usual cost for each weight: {second}",
        f"2.0 times the usual cost for each weight: {first}",
        f"2.00 times NumPy's time: {first}",
    ]


def compared(*slowdowns, **goals):
    """The machine's speed changes tenfold from round to round."""
    timings = ({"nqk": [by, 10 * by, by], "earlier": [1, 10, 1]} for by in slowdowns)
    comparison = Comparison(goals, {JOB: [next(timings)]})
    comparison.retime(lambda trials: [next(timings) for _ in trials])
    assert next(timings, None) is None
    return comparison


@pytest.mark.parametrize(
    "slowdowns", [[1.24], [0.1], [2, 1, 1], [1.4, 1.4, 1.4, 1.2], [2, 2, 1, 1.4]]
)
def test_a_slip_that_is_small_or_does_not_repeat_passes(slowdowns):
    assert compared(*slowdowns).has_passed


def test_one_lucky_timing_does_not_hide_a_large_slip():
    assert not compared(2, 2, 1, 2).has_passed
    comparison = Comparison(timings={JOB: [{"nqk": [1, 1, 2], "earlier": [1, 1, 1]}]})
    comparison.retime(lambda trials: [{"nqk": [2], "earlier": [1]}])
    assert comparison.slipped == [JOB]


def test_a_slip_in_every_timing_fails():
    comparison = compared(2, 1.3, 2, 2)
    assert not comparison.has_passed
    assert list(comparison.lines())[-2:] == [
        "SLIPPED: job took 2.00, 1.30, 2.00, 2.00 times as long",
        "Compared 1 of 1 cases; 1 slipped.",
    ]


@pytest.mark.parametrize(("slowdown", "verdict"), [(0.5, "met"), (0.8, "MISSED")])
def test_a_gain_shows_beside_its_goal_and_fails_nothing(slowdown, verdict):
    comparison = compared(slowdown, job=1.4)
    assert comparison.has_passed
    assert list(comparison.lines())[1].endswith(f">= 1.4 {verdict}")


def test_comparing_nothing_does_not_pass():
    assert not Comparison(unrun={JOB: "no such function"}).has_passed


def test_every_public_function_is_guarded_in_the_quick_comparison():
    pinned = (ROOT / "tests/public_api.txt").read_text(encoding="utf-8")
    functions = set(re.findall(r"^(nqk[\w.]*\.[a-z]\w*)\(", pinned, re.MULTILINE))
    functions -= {name for name in functions if name.endswith("Tensor.numpy")}  # only views
    functions -= {name for name in functions if ".scalar." in name}  # steps of guarded kernels
    assert set(GUARDS) == functions - DO_NO_WORK | {"nqk.Hessian.matrix"}
    quick = {case.name for case in QUICK if case.is_compared}
    assert {name for names in GUARDS.values() for name in names} <= quick


def test_names_are_unique_and_gains_are_of_compared_cases():
    assert len(BY_NAME) == len(CASES + SHAPES)
    assert all(BY_NAME[name].is_compared for goals in GAINS.values() for name in goals)


def test_a_commit_gives_the_package_as_it_was(tmp_path):
    old, new = {"nqk/a/old.py": b"1"}, {"nqk/new.py": b"2"}
    sources.write(old, tmp_path)
    for command in "init", "add .", "-c user.name=a -c user.email=a@b commit --no-gpg-sign -m a":
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True, capture_output=True)
    sources.write(new | {"nqk/__pycache__/new.pyc": b""}, tmp_path)
    assert (sources.of_commit("HEAD", tmp_path)[1], sources.read(tmp_path)) == (old, new)
    with pytest.raises(ValueError, match="absent"):
        sources.of_commit("absent", tmp_path)
