"""Ctrl-C while Numba compiles.

Inside one of LLVM's callbacks an interrupt is printed and lost, and while Numba loads its
registries it breaks every later compilation in the process. So it waits for a safe moment.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from numba.core import event


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class _BeforeEachPass(event.Listener):  # type: ignore[misc]
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_start(self, _: object) -> None:
        if _in_main_thread():
            self._action()

    def on_end(self, _: object) -> None:
        pass


@contextmanager
def interrupts_between_passes() -> Iterator[None]:
    """The program's own SIGINT handler runs before Numba's next pass, or on leaving."""
    handler = signal.getsignal(signal.SIGINT)
    if not _in_main_thread() or not callable(handler):
        yield
        return
    presses: list[tuple[int, FrameType | None]] = []

    def deliver() -> None:
        while presses:
            handler(*presses.pop())

    signal.signal(signal.SIGINT, lambda number, frame: presses.append((number, frame)))
    try:
        with event.install_listener("numba:run_pass", _BeforeEachPass(deliver)):
            yield
    finally:
        signal.signal(signal.SIGINT, handler)
        deliver()
