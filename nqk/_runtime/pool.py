"""Threads that wait for tasks, and start when none is idle.

Ctrl-C inside `ThreadPoolExecutor.submit` can lose the task's future, and leave a thread that keeps
the process from ever exiting. Here the caller owns the future, and the threads are daemons.
"""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue

_jobs: SimpleQueue[tuple[Callable[[], None], Future[None]]]
_idle: SimpleQueue[None]
"""One token for each thread that has no job."""


def _start_over() -> None:
    """A forked child has none of its parent's threads."""
    global _jobs, _idle
    _jobs, _idle = SimpleQueue(), SimpleQueue()


_start_over()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_over)


def _do(task: Callable[[], None], future: Future[None]) -> None:
    if not future.set_running_or_notify_cancel():
        _idle.put(None)
        return
    try:
        try:
            task()
        finally:
            _idle.put(None)  # before the caller wakes, so that its next call starts no thread
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(None)


def _serve() -> None:
    while True:
        _do(*_jobs.get())


def offer(task: Callable[[], None], future: Future[None]) -> None:
    """Run `task` on another thread. If there is none to be had, `future` stays pending."""
    if sys.is_finalizing():
        return
    try:
        _idle.get_nowait()
    except Empty:
        try:
            threading.Thread(target=_serve, name="nqk", daemon=True).start()
        except RuntimeError:
            return
    _jobs.put((task, future))
