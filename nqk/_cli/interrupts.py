"""Makes Ctrl-C end in KeyboardInterrupt, wherever it lands."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def prompt_interrupts() -> Iterator[None]:
    """A finalizer swallows an interrupt, and an import may disguise it as another error."""
    pressed = False

    def interrupt(*_: object) -> None:
        nonlocal pressed
        pressed = True
        raise KeyboardInterrupt

    def press_again(unraisable: "sys.UnraisableHookArgs") -> None:
        if not pressed:
            old_hook(unraisable)
        elif unraisable.exc_type is KeyboardInterrupt:
            timer = threading.Timer(0.02, _thread.interrupt_main)
            timer.daemon = True
            timer.start()

    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    old_hook, sys.unraisablehook = sys.unraisablehook, press_again
    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        if pressed:
            # The process is on its way out: half-built objects and late presses stay quiet.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            raise KeyboardInterrupt
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = old_hook
