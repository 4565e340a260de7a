"""Giving each contender a fair timing."""

import gc
import statistics
import time
import timeit

from benchmarks.case import Call, Case

_WARM_UP_SECONDS, _TIMED_SECONDS, _FEWEST_ROUNDS = 0.1, 1.0, 5
_SLOW_SECONDS, _SLOW_ROUNDS = 0.5, 3


def _wait_for_idle_threads() -> None:
    """Thread pools spin for a while after their work, and would take a core from the next call."""
    gc.collect()
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.025)
        if time.process_time() - before < 0.002:
            return
    raise RuntimeError("a thread is still spinning after 5 s, so no timing here would be fair")


def warm_up(call: Call) -> int:
    """Brings the contender's threads and the cores' clocks up to speed. Returns the rounds."""
    _wait_for_idle_threads()
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _WARM_UP_SECONDS or not calls:
        call()
        calls += 1
    seconds = elapsed / calls
    fewest = _SLOW_ROUNDS if seconds > _SLOW_SECONDS else _FEWEST_ROUNDS
    return max(fewest, round(_TIMED_SECONDS / seconds))


def time_again(case: Case, contender: str, side: int | None, rounds: int | None) -> float:
    """The median, taken as the suite takes it."""
    call = case.work.contenders[contender](side or case.side)
    usual_rounds = warm_up(call)
    return statistics.median(timeit.repeat(call, number=1, repeat=rounds or usual_rounds))
