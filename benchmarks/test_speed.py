"""Times every contender of every case. A missed goal shows in the table and fails nothing."""

import gc
import time

import pytest

from benchmarks.cases import CASES

_WARM_UP_SECONDS, _TIMED_SECONDS, _FEWEST_ROUNDS = 0.1, 1.0, 5
_SLOW_SECONDS, _SLOW_ROUNDS = 0.5, 3


def wait_for_idle_threads():
    """Thread pools spin for a while after their work, and would take a core from the next call."""
    gc.collect()
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.025)
        if time.process_time() - before < 0.002:
            return
    pytest.fail("a thread is still spinning after 5 s, so no timing here would be fair")


def warm_up(call):
    """Brings the contender's threads and the cores' clocks up to speed, and times a call."""
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _WARM_UP_SECONDS or not calls:
        call()
        calls += 1
    return elapsed / calls


@pytest.mark.parametrize(
    ("case", "contender"),
    [
        pytest.param(case, name, id=f"{case.name}-{name}".replace(",", "").replace(" ", "_"))
        for case in CASES
        for name in case.work.contenders
    ],
)
def test_speed(benchmark, measurements, pytestconfig, case, contender):
    side = pytestconfig.getoption("side") or case.side
    call = case.work.contenders[contender](side)
    result = call()  # Compiles.
    if case.work.error:
        error = benchmark.extra_info["error"] = case.work.error(side, result)
        measurements.errors.setdefault(case.name, {})[contender] = error
    del result
    wait_for_idle_threads()
    seconds = warm_up(call)
    fewest = _SLOW_ROUNDS if seconds > _SLOW_SECONDS else _FEWEST_ROUNDS
    rounds = max(fewest, round(_TIMED_SECONDS / seconds))

    benchmark.group = case.name
    benchmark.extra_info |= {"contender": contender, "side": side}
    benchmark.pedantic(call, rounds=pytestconfig.getoption("rounds") or rounds)
    if benchmark.stats:  # None under --benchmark-disable.
        measurements.seconds.setdefault(case.name, {})[contender] = benchmark.stats.stats.median
