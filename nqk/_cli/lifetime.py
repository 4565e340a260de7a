"""Shortens the start and the end of the command's process, which outlast a small model's work."""

import atexit
import gc
import os
import sys
from collections.abc import Callable
from contextlib import suppress

_USUAL_THRESHOLD = gc.get_threshold()[0]
_STARTING_THRESHOLD = 300_000  # More objects than importing Numba and onnx leaves.


def run_briefly(main: Callable[[], int]) -> int:
    """Puts off the search for cycles until `start_work`, and spares Python its teardown."""
    statuses: list[int] = []
    if not atexit._ncallbacks():  # Only the first handler runs after all the others.
        atexit.register(_exit_now, statuses)
    gc.set_threshold(_STARTING_THRESHOLD)
    statuses.append(main())
    gc.freeze()  # A teardown would otherwise search all of Numba's objects for cycles.
    return statuses[0]


def start_work() -> None:
    """Collects garbage as usual from here on."""
    if gc.get_threshold()[0] == _STARTING_THRESHOLD:
        gc.freeze()
        gc.unfreeze()  # This leaves every object in the oldest generation, unsearched.
        gc.set_threshold(_USUAL_THRESHOLD)


def _exit_now(statuses: list[int]) -> None:
    for status in statuses:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)
