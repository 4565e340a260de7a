"""Timing contenders in turns, so that a change in the machine's speed hits them all."""

import gc
import statistics
import time
from collections.abc import Callable

from benchmarks.case import Arranged, Call

Turn = Callable[[], float]
"""Times a contender once more, and returns the seconds of one call."""

_TURN_SECONDS, _LONG_CALL_SECONDS = 0.01, 0.04
_IDLE_SECONDS = 0.012  # The system may count another thread's time only every 10 ms.
_TURNS_IF_UNDER = {0.06: 9, 0.2: 5, 1.0: 3, 2.5: 2}
_FEWEST_ROUNDS = 3


def wait_for_idle_threads() -> bool:
    """Pools spin after their work, and would take a core from the next call. True if one did."""
    for attempt in range(400):
        before = time.process_time()
        time.sleep(_IDLE_SECONDS)
        if time.process_time() - before < _IDLE_SECONDS / 8:
            return attempt > 0
    raise RuntimeError("a thread is still spinning after 5 s, so no timing here would be fair")


class Contender:
    """Takes a call's turns, and keeps its last result if asked to."""

    def __init__(self, call: Call, keeps_result: bool = False) -> None:
        self._work = call if isinstance(call, Arranged) else Arranged(call)
        self._keeps_result, self._may_spin, self._has_spun = keeps_result, True, False
        self.result = None

    def _time_a_call(self) -> float:
        if self._work.reset:
            self._work.reset()
        start = time.perf_counter()
        result = self._work.call()
        seconds = time.perf_counter() - start
        self.result = result if self._keeps_result else None
        return seconds

    def __call__(self) -> float:
        """A short call runs once untimed, to wake its threads and to refill the caches."""
        gc.disable()
        try:
            times = [self._time_a_call()]
            if times[0] < _LONG_CALL_SECONDS:
                times, end = [], time.perf_counter() + _TURN_SECONDS
                while not times or time.perf_counter() < end:
                    times.append(self._time_a_call())
        finally:
            gc.enable()
        if self._may_spin:
            self._may_spin = self._has_spun = wait_for_idle_threads() or self._has_spun
        return statistics.median(times) / self._work.share


def _turns_for(seconds: float, is_brief: bool) -> int:
    turns = next((turns for limit, turns in _TURNS_IF_UNDER.items() if seconds < limit), 1)
    return min(turns, max(turns // 2 + 1, _FEWEST_ROUNDS)) if is_brief else turns


class Contest:
    """Rounds in which each contender has a turn. A slow peer sits out the later ones.

    The first round is played at once, and its times decide how many follow. A brief contest
    has about half as many.
    """

    def __init__(
        self, turns: dict[str, Turn], rounds: int | None = None, is_brief: bool = False
    ) -> None:
        self._turns, self._quotas = turns, {}
        self.seconds: dict[str, list[float]] = {}
        for name, turn in turns.items():
            start = time.perf_counter()
            self.seconds[name] = [turn()]
            self._quotas[name] = rounds or _turns_for(time.perf_counter() - start, is_brief)
        self.rounds = self._quotas["nqk"] = rounds or max(self._quotas["nqk"], _FEWEST_ROUNDS)

    def play(self, round_number: int) -> float:
        """Returns nqk's seconds. The order reverses each round, so that none is always first."""
        for name in list(self._turns)[:: -1 if round_number % 2 else 1]:
            if len(self.seconds[name]) == round_number < self._quotas[name]:
                self.seconds[name].append(self._turns[name]())
        return self.seconds["nqk"][round_number]

    def finish(self) -> dict[str, list[float]]:
        for round_number in range(self.rounds):
            self.play(round_number)
        return self.seconds
