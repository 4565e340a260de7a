"""Output that appears under its name whole, or not at all."""

import os
import secrets
import shutil
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from nqk._files.destination import check_destination

_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_IS_WINDOWS = os.name == "nt"
_PAUSES = 0.05, 0.2, 0.75, 2.0  # seconds


@contextmanager
def atomic_output(
    destination: Path,
    sources: Iterable[Path],
    *,
    force: bool,
    names: Collection[str] | None = None,
    shards: Sequence[str] = (),
) -> Iterator[Path]:
    """Yields an empty file or folder beside `destination`, and renames it if the block ends.

    The arguments are those of `check_destination`.
    """
    sources, folder = list(sources), names is not None or bool(shards)
    target = check_destination(destination, sources, force=force, names=names, shards=shards)
    stem = f"{target.name[:40]}.{secrets.token_hex(4)}"
    partial, aside = target.with_name(f"{stem}.partial"), target.with_name(f"{stem}.replaced")

    def clean_up() -> None:
        if aside.exists() and not target.exists():
            _move(aside, target)
        # While the new folder has not taken its place, the old one is still wanted.
        if not partial.exists():
            _remove(aside)
        _remove(partial)

    with _before_termination(clean_up):
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            if folder:
                partial.mkdir()
            else:
                partial.touch(exist_ok=False)
            yield partial
            for path in (*(partial.rglob("*") if folder else ()), partial):
                _sync(path)
            # Something may have taken the name during a long run.
            check_destination(target, sources, force=force, names=names, shards=shards)
            if shards:
                _move_shards(partial, target.parent, shards)
            else:
                if folder and target.exists():
                    _move(target, aside)  # No rename replaces a folder that holds files.
                _move(partial, target)
            _sync(target.parent)
        except OSError as error:
            if error.errno and (error.filename is None or stem in str(error.filename)):
                raise OSError(error.errno, error.strerror, str(destination)) from None
            raise
        finally:
            clean_up()


def _move_shards(partial: Path, folder: Path, shards: Sequence[str]) -> None:
    """A model is opened by its first shard, so that is absent while the others arrive."""
    (folder / shards[0]).unlink(missing_ok=True)
    for name in reversed(shards):
        _move(partial / name, folder / name)


def _move(path: Path, place: Path) -> None:
    """Windows refuses while a file is open, and its virus scanner opens each new one briefly."""
    for pause in _PAUSES if _IS_WINDOWS else ():
        with suppress(PermissionError):
            path.replace(place)
            return
        time.sleep(pause)
    path.replace(place)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def _sync(path: Path) -> None:
    if path.is_dir():
        with suppress(OSError):  # Windows and some network disks cannot sync a folder.
            _sync_opened(path, os.O_RDONLY)
    else:
        _sync_opened(path, os.O_RDWR)


def _sync_opened(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _before_termination(clean_up: Callable[[], None]) -> Iterator[None]:
    """A signal that would end the process still does, after `clean_up`."""
    owner = os.getpid()

    def terminate(number: int, _: object) -> None:
        if os.getpid() == owner:  # A forked worker inherits this handler.
            clean_up()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    ours = []
    if threading.current_thread() is threading.main_thread():
        ours = [number for number in _ENDING_SIGNALS if signal.getsignal(number) is signal.SIG_DFL]
    for number in ours:
        signal.signal(number, terminate)
    try:
        yield
    finally:
        for number in ours:
            signal.signal(number, signal.SIG_DFL)
