"""Times each case's contenders in turns. A missed goal shows in the table and fails nothing."""

from benchmarks.recording import on_own_time, record
from benchmarks.timing import Contender, Contest, wait_for_idle_threads


@on_own_time
def test_speed(benchmark, measurements, pytestconfig, case):
    side, error = pytestconfig.getoption("side") or case.side, case.work.error
    calls = {name: setup(side) for name, setup in case.work.contenders.items()}
    for name in calls.keys() & {"nqk", "usual", "plain"}:
        calls[name]()  # Compiles.
    wait_for_idle_threads()
    contenders = {name: Contender(call, keeps_result=bool(error)) for name, call in calls.items()}
    contest = Contest(contenders, pytestconfig.getoption("rounds"))
    measurements.seconds[case.name] = record(benchmark, contest)
    if error:
        errors = {name: error(side, contender.result) for name, contender in contenders.items()}
        measurements.errors[case.name] = benchmark.extra_info["errors"] = errors
