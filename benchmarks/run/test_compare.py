"""Times the tree in turns with earlier code, and fails if a case has become slower."""

from functools import partial

import pytest

from benchmarks.compare.pair import EarlierCodeError
from benchmarks.recording import on_own_time, record


@pytest.fixture
def contest(pair, pytestconfig):
    is_brief = not pytestconfig.getoption("commit")  # Finding a slip takes less than sizing a gain.
    return partial(pair.contest, rounds=pytestconfig.getoption("rounds"), is_brief=is_brief)


@on_own_time
def test_gain(benchmark, contest, comparison, trial):
    try:
        comparison.timings[trial] = [record(benchmark, contest(trial))]
    except EarlierCodeError as error:
        comparison.unrun[trial] = str(error)
        pytest.skip(f"the earlier code cannot run it: {error}")


def test_nothing_has_slipped(pair, contest, comparison):
    def in_new_processes(trials):
        pair.close()
        return [contest(trial).finish() for trial in trials]

    comparison.retime(in_new_processes)
    if not comparison.has_passed:
        slipped = "; ".join(map(str, comparison.slipped))
        pytest.fail(f"slipped: {slipped}" if slipped else "nothing was compared", pytrace=False)
