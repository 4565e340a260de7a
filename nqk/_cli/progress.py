"""Progress, which goes to standard error. Bars go only to a terminal."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from time import monotonic

from nqk._errors import printable

_SECONDS_BETWEEN_LINES = 30
_SECONDS_TO_JUDGE_SPEED = 3600  # A large layer takes minutes, and rich would forget them.


def quieten_hub() -> None:
    """Hides the hub client's warnings, and its bars off a terminal. Call it before the import."""
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def say_compiling(why_not_cached: OSError | None) -> None:
    how_often = f"on every run, since {why_not_cached}" if why_not_cached else "once"
    with suppress(OSError):
        line = f"nqk: compiling kernels for this CPU, which happens {how_often}"
        print(printable(line), file=sys.stderr, flush=True)


@contextmanager
def progress_bar(activity: str, done_before: int = 0) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes the work just done and the total."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    class ConsoleWithCursor(Console):
        """A process that is killed or suspended could not show a hidden cursor again."""

        def show_cursor(self, show: bool = True) -> bool:
            return False

    with Progress(
        console=ConsoleWithCursor(stderr=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        speed_estimate_period=_SECONDS_TO_JUDGE_SPEED,
    ) as bar:
        task = bar.add_task("Preparing kernels", total=None, completed=done_before)
        yield lambda done, total: bar.update(task, advance=done, total=total, description=activity)


@contextmanager
def staged_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function that takes a stage's name, its work so far and its total.

    A log gets a line now and then, so that a long job is seen to live.
    """
    with ExitStack() as stack:
        current, began, first, logged, shown, bar = "", 0.0, 0, 0.0, 0, None

        def report(stage: str, done: int, total: int) -> None:
            nonlocal current, began, first, logged, shown, bar
            now = monotonic()
            if bar is None or stage != current:
                stack.close()
                # Not before now, so that it does not fight a download's bar for the line.
                bar = stack.enter_context(progress_bar(stage, done))
                current, began, first, logged, shown = stage, now, done, now, done
            bar(done - shown, total)
            shown = done
            if not sys.stderr.isatty() and now - logged >= _SECONDS_BETWEEN_LINES and done > first:
                left = timedelta(seconds=round((now - began) * (total - done) / (done - first)))
                print(f"{stage}: {done / total:.0%}, {left} left", file=sys.stderr, flush=True)
                logged = now

        yield report
