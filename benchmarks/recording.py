"""Letting pytest-benchmark run a contest's rounds, and record nqk's part of each."""

import pytest

from benchmarks.timing import Contest

_elapsed = 0.0


def own_time() -> float:
    """A clock that each round advances by the time of one call of nqk's."""
    return _elapsed


on_own_time = pytest.mark.benchmark(timer=own_time)
"""The mark for a test that calls `record`."""


def record(benchmark, contest: Contest) -> dict[str, list[float]]:
    numbers = iter(range(contest.rounds))

    def play() -> None:
        global _elapsed
        _elapsed += contest.play(next(numbers, 0))  # A profiler asks for one more.

    benchmark.pedantic(play, rounds=contest.rounds)
    benchmark.extra_info["seconds"] = contest.seconds
    return contest.seconds
