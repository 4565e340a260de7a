"""Times the tree in turns with earlier code, and fails if a case has become slower."""

import pytest

from benchmarks.compare.pair import EarlierCodeError
from benchmarks.recording import on_own_time, record


@on_own_time
def test_gain(benchmark, pair, comparison, pytestconfig, trial):
    is_brief = not pytestconfig.getoption("commit")  # Finding a slip takes less than sizing a gain.
    try:
        contest = pair.contest(trial, pytestconfig.getoption("rounds"), is_brief)
        comparison.timings[trial] = [record(benchmark, contest)]
    except EarlierCodeError as error:
        comparison.unrun[trial] = str(error)
        pytest.skip(f"the earlier code cannot run it: {error}")


def test_nothing_has_slipped(pair, comparison, pytestconfig):
    def in_new_processes(trials):
        pair.close()
        return [pair.contest(trial, pytestconfig.getoption("rounds")).finish() for trial in trials]

    comparison.retime(in_new_processes)
    if not comparison.has_passed:
        slipped = "; ".join(map(str, comparison.slipped))
        pytest.fail(f"slipped: {slipped}" if slipped else "nothing was compared", pytrace=False)
