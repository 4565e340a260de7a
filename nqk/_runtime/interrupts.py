"""Ctrl-C while Numba compiles.

Inside one of LLVM's callbacks an interrupt is printed and lost, and while Numba loads its
registries it breaks every later compilation in the process. So it waits for a safe moment.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

_waiting: list[Callable[[], object]] = []


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def deliver() -> None:
    """The compiler calls this wherever it is safe to stop."""
    while _waiting and _in_main_thread():
        _waiting.pop()()


@contextmanager
def deferred() -> Iterator[None]:
    """The program's own SIGINT handler runs at the next `deliver`, or on leaving."""
    handler = signal.getsignal(signal.SIGINT)
    if not _in_main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda *press: _waiting.append(partial(handler, *press)))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        deliver()
