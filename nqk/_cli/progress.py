"""Progress, which goes to standard error. Bars go only to a terminal."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from time import monotonic

from nqk._cli.lifetime import start_work
from nqk._errors import printable
from nqk._runtime import permission

_SECONDS_BETWEEN_LINES = 30
_SECONDS_TO_JUDGE_SPEED = 3600  # A large layer takes minutes, and rich would forget them.
_COMPILING = "Compiling kernels"

_listeners: list[Callable[[bool], None]] = []
"""Each is called as a kernel starts to compile, with whether that is the run's first."""


def quieten_hub() -> None:
    """Hides the hub client's warnings, and its bars off a terminal. Call it before the import."""
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def say_compiling(why_not_cached: OSError | None) -> None:
    start_work()
    how_often = f"on every run, since {why_not_cached}" if why_not_cached else "once"
    with suppress(OSError):
        line = f"nqk: compiling kernels for this CPU, which happens {how_often}"
        print(printable(line), file=sys.stderr, flush=True)
    _tell_listeners(is_first=True)


def _tell_listeners(_: OSError | None = None, *, is_first: bool = False) -> None:
    """The runtime announces only once, so this asks to be called for the next kernel too."""
    if permission.current:
        permission.current.announce = _tell_listeners
    if threading.current_thread() is not threading.main_thread():
        return  # The main thread may be drawing a bar.
    for listener in _listeners:  # A listener may open a bar, which then listens too.
        listener(is_first)


@contextmanager
def _listening(listener: Callable[[bool], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def progress_bar(activity: str, done_before: int = 0) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes the work just done and the total.

    While a kernel compiles the bar says so, and that time counts in no estimate.
    """
    start_work()
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress, TaskID

    class ConsoleWithCursor(Console):
        """A process that is killed or suspended could not show a hidden cursor again."""

        def show_cursor(self, show: bool = True) -> bool:
            return False

    bar = Progress(
        console=ConsoleWithCursor(stderr=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        speed_estimate_period=_SECONDS_TO_JUDGE_SPEED,
    )
    task: TaskID
    count, is_counting = done_before, False

    def show_compiling(_: bool) -> None:
        nonlocal task, is_counting
        bar.remove_task(task)  # No update takes a task's total away.
        task, is_counting = bar.add_task(_COMPILING, total=None), False

    def advance(done: int, total: int) -> None:
        nonlocal count, is_counting
        count += done
        if not is_counting:
            bar.reset(task, total=total, completed=count, description=activity)
        bar.update(task, completed=count, total=total)
        is_counting = True

    with bar, _listening(show_compiling):
        task = bar.add_task("Preparing", total=None)
        yield advance


@contextmanager
def staged_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function that takes a stage's name, its work so far and its total.

    A log gets a line now and then, so that a long job is seen to live.
    """
    current, began, first, logged, shown, bar, has_compiled = "", 0.0, 0, 0.0, 0, None, False

    def note_compiling(is_first: bool) -> None:
        nonlocal bar, has_compiled
        has_compiled = True
        # The first notice may be of children that compile during a download, which has its own bar.
        if bar is None and not is_first:
            bar = stack.enter_context(progress_bar(_COMPILING))

    def report(stage: str, done: int, total: int) -> None:
        nonlocal current, began, first, logged, shown, bar, has_compiled
        now = monotonic()
        if bar is None or stage != current:
            stack.close()
            # Not before now, so that it does not fight a download's bar for the line.
            bar = stack.enter_context(progress_bar(stage, done))
            current, began, first, logged, shown = stage, now, done, now, done
        if has_compiled:
            began, first, has_compiled = now, done, False
        bar(done - shown, total)
        shown = done
        if not sys.stderr.isatty() and now - logged >= _SECONDS_BETWEEN_LINES and done > first:
            left = timedelta(seconds=round((now - began) * (total - done) / (done - first)))
            print(f"{stage}: {done / total:.0%}, {left} left", file=sys.stderr, flush=True)
            logged = now

    with ExitStack() as stack, _listening(note_compiling):
        yield report
