"""The progress bar, which goes to standard error and only to a terminal."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def quieten_hub() -> None:
    """Holds the hub's client to the same rule. It reads these settings when it is imported."""
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


@contextmanager
def progress_bar(activity: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes the work just done and the total."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(
        console=Console(stderr=True), transient=True, refresh_per_second=4, redirect_stdout=False
    ) as bar:
        task = bar.add_task("Preparing kernels", total=None)
        yield lambda done, total: bar.update(task, advance=done, total=total, description=activity)
