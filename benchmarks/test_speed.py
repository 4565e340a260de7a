"""Times every contender of every case. A missed goal shows in the table and fails nothing."""

import pytest

from benchmarks.cases import CASES
from benchmarks.timing import warm_up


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
    rounds = warm_up(call)

    benchmark.group = case.name
    benchmark.extra_info |= {"contender": contender, "side": side}
    benchmark.pedantic(call, rounds=pytestconfig.getoption("rounds") or rounds)
    if benchmark.stats:  # None under --benchmark-disable.
        measurements.seconds.setdefault(case.name, {})[contender] = benchmark.stats.stats.median
