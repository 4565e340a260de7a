"""Runs calls on several threads, while the caller prepares later ones and uses earlier results."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from nqk._runtime import pool
from nqk._runtime.parallel import get_num_threads, with_threads

_T = TypeVar("_T")

_MOST_CALLS_AT_ONCE = 4  # With more threads, each call has several. So memory stays flat.


def overlapped(calls: Iterable[tuple[int, Callable[[], _T]]]) -> Generator[_T, None, None]:
    """Yields the results in order. Each call comes with its size. Close it to end the threads.

    Only the calling thread iterates over `calls`. It stays ahead by two of the largest calls for
    each that can run, and runs one itself whenever it would otherwise wait.
    """
    threads = get_num_threads()
    if (takers := min(threads, _MOST_CALLS_AT_ONCE)) == 1:
        yield from (call() for _, call in calls)
        return
    jobs: SimpleQueue[tuple[Callable[[], _T], Future[_T]] | None] = SimpleQueue()
    results: deque[tuple[int, Future[_T]]] = deque()
    helpers: list[Future[None]] = []
    ahead = largest = 0

    def serve(share: int) -> None:
        while job := jobs.get():
            _run(*job, share)

    def oldest() -> _T:
        nonlocal ahead
        size, future = results.popleft()
        ahead -= size
        with suppress(Empty):
            while not future.done() and (job := jobs.get_nowait()):
                _run(*job, threads // takers if helpers else threads)
        return future.result()

    try:
        for size, call in calls:
            results.append((size, future := Future[_T]()))
            jobs.put((call, future))
            ahead, largest = ahead + size, max(largest, size)
            for number in range(1, takers) if len(results) > 1 and not helpers else ():
                helpers.append(helper := Future[None]())
                pool.offer(partial(copy_context().run, serve, (threads + number) // takers), helper)
            while results and (results[0][1].done() or ahead >= 2 * takers * largest):
                yield oldest()
        while results:
            yield oldest()
    finally:
        for _, future in results:
            future.cancel()
        for _ in helpers:
            jobs.put(None)
        wait([helper for helper in helpers if not helper.cancel()])


def _run(call: Callable[[], _T], future: Future[_T], threads: int) -> None:
    """An error waits for its turn, so the first in order is raised. Ctrl-C does not wait."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(with_threads(threads, call))
        except BaseException as error:
            future.set_exception(error)
            if isinstance(error, KeyboardInterrupt):
                raise
