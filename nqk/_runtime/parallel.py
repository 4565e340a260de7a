"""The one parallel loop: serial kernels, free of the GIL, over ranges that threads take in turn.

Numba's `prange` kills a forked child under GNU OpenMP, and aborts under two calling threads with
its workqueue layer. Plain threads do neither, and let Ctrl-C through between ranges.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import ContextVar
from typing import TypeVar

from nqk._errors import whole_number
from nqk._runtime import pool

_Result = TypeVar("_Result")

# Work is counted in streamed elements, of which a core does a few in a nanosecond.
_LEAST_WORK_IN_A_RANGE = 1 << 18
_MOST_WORK_IN_A_RANGE = 1 << 28
_MOST_THREADS = 1024

_limit: int | None = None
_share: ContextVar[int | None] = ContextVar("share", default=None)


def _default_threads() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    for name in ("NQK_NUM_THREADS", "NUMBA_NUM_THREADS"):
        if text := os.environ.get(name, "").strip():
            if not text.isdecimal() or int(text) < 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {text!r}")
            return min(int(text), cores)
    return cores


def get_num_threads() -> int:
    """The most threads that one call uses.

    Unless `set_num_threads` was called, that is every core the process may use, limited by
    NQK_NUM_THREADS, or else by NUMBA_NUM_THREADS.

    >>> nqk.get_num_threads() >= 1
    True
    """
    return _share.get() or _limit or _default_threads()


def set_num_threads(n: int | None) -> None:
    """Use `n` threads in every later call, in the whole process. None restores the default.

    >>> nqk.set_num_threads(1)
    >>> nqk.get_num_threads()
    1
    >>> nqk.set_num_threads(None)
    """
    global _limit
    if n is not None and not 1 <= whole_number(n, "the number of threads") <= _MOST_THREADS:
        raise ValueError(f"the number of threads must be within 1..{_MOST_THREADS}, not {n}")
    _limit = None if n is None else whole_number(n, "the number of threads")


def with_threads(n: int, call: Callable[[], _Result]) -> _Result:
    """Give `call` only `n` threads, since other calls run beside it."""
    token = _share.set(n)
    try:
        return call()
    finally:
        _share.reset(token)


def _shrinking_ranges(count: int, cost: int, multiple: int, threads: int) -> list[tuple[int, int]]:
    """Long ranges first, for few dispatches; short ones last, so that threads finish together."""
    ranges, start = [], 0
    while start < count:
        share = (count - start) * cost // (2 * threads - 1)
        work = min(max(share, _LEAST_WORK_IN_A_RANGE), _MOST_WORK_IN_A_RANGE)
        stop = min(start + max(work // (cost * multiple), 1) * multiple, count)
        ranges.append((start, stop))
        start = stop
    return ranges


def parallel_for(
    body: Callable[..., _Result], count: int, *arguments: object, cost: int = 1, multiple: int = 1
) -> list[_Result]:
    """Call `body(*arguments, start, stop)` over ranges that cover `range(count)`.

    `cost` is the work of one item, and each `start` is a multiple of `multiple`. The results come
    in the ranges' order. Where the ranges fall depends on the thread count.
    """
    work = count * cost
    if work < 2 * _LEAST_WORK_IN_A_RANGE:
        return [body(*arguments, 0, count)] if count else []
    threads = min(get_num_threads(), work // _LEAST_WORK_IN_A_RANGE)
    ranges = _shrinking_ranges(count, cost, multiple, threads)
    waiting = ranges[::-1]
    results: dict[int, _Result] = {}

    def take_ranges() -> None:
        try:
            while True:
                try:
                    start, stop = waiting.pop()
                except IndexError:
                    return
                results[start] = body(*arguments, start, stop)
        finally:
            waiting.clear()  # after an error or Ctrl-C, the other threads stop too

    _run_on_threads(take_ranges, min(threads, len(ranges)), waiting.clear)
    return [results[start] for start, _ in ranges]


def _in_worker(task: Callable[[], None]) -> None:
    # A thread inherits its creator's float mode. Imported here so that asking for the thread
    # count does not load Numba.
    from nqk._runtime.float_mode import in_standard_float_mode

    in_standard_float_mode(task)()


def _run_on_threads(task: Callable[[], None], threads: int, stop: Callable[[], None]) -> None:
    helpers: list[Future[None]] = [Future() for _ in range(threads - 1)]
    try:
        for helper in helpers:
            pool.offer(functools.partial(_in_worker, task), helper)
        task()
    finally:
        stop()  # Ctrl-C may have come before this thread began the task
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)  # they write into the caller's arrays
    for helper in started:
        helper.result()
