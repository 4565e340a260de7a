"""Output that appears under its name whole, or not at all."""

import os
import secrets
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path

from nqk._model.blueprint import Blueprint
from nqk._model.destination import check_destination, earlier_files
from nqk._model.permissions import permitted, restrict
from nqk._runtime import pool

_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_IS_WINDOWS = os.name == "nt"
_PAUSES = 0.05, 0.2, 0.75, 2.0  # seconds
_BYTES_BETWEEN_SYNCS = 16 << 20
_CLEAN_UPS: list[tuple[int, Callable[[], None]]] = []


@contextmanager
def atomic_output(
    destination: Path,
    sources: Iterable[Path],
    blueprint: Blueprint | None = None,
    *,
    force: bool,
    origins: Callable[[str], Iterable[Path]] | None = None,
) -> Iterator[Path]:
    """Yields an empty file or folder beside `destination`, and renames it if the block ends.

    `origins` gives the paths that limit the permissions of each name in the output. Without it,
    only those who can read all the sources can read the output. The other arguments are those of
    `check_destination`.
    """
    sources, shards = list(sources), blueprint.shards if blueprint else []
    folder = bool(blueprint and (shards or blueprint.names is not None))
    target = check_destination(destination, sources, blueprint, force=force)
    stem = f"{target.name[:40]}.{secrets.token_hex(4)}"
    partial, aside = target.with_name(f"{stem}.partial"), target.with_name(f"{stem}.replaced")

    with before_termination(lambda: remove_whole(partial)):
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            if folder:
                partial.mkdir()
            else:
                partial.touch(
                    0o666 & permitted(origins("") if origins else sources), exist_ok=False
                )
            usual = partial.stat().st_mode
            restrict(partial, origins("") if origins and not folder else sources)
            yield partial
            # Something may have taken the name during a long run.
            check_destination(destination, sources, blueprint, force=force)
            old = earlier_files(destination, sources, blueprint)
            for path in (*(partial.rglob("*") if folder else ()), *[partial] * (not shards)):
                _sync(path)
                name = "" if path == partial else path.relative_to(partial).as_posix()
                limits = [*(origins(name) if origins else sources), *(old or [target / name])]
                restrict(path, limits, exact=bool(origins), mode=None if name else usual)
            if shards:
                # A model is opened by its first shard, so that is absent while the others arrive.
                new = [(partial / name, target.with_name(name)) for name in reversed(shards)]
            elif folder:
                # No rename replaces a folder that holds files.
                old, new = [target] * target.exists(), [(partial, target)]
            else:
                old, new = [path for path in old if path != destination], [(partial, target)]
            with _signals_deferred():
                _exchange(old, new, aside)
            _sync(target.parent)
        except OSError as error:
            if error.errno and (error.filename is None or stem in str(error.filename)):
                raise OSError(error.errno, error.strerror, str(destination)) from None
            raise
        finally:
            remove_whole(partial)


@contextmanager
def early_syncs() -> Iterator[Callable[[Path, int], None]]:
    """Yields a function to tell of bytes written to a file, which another thread then syncs.

    So the disk works while the kernels do, and the final sync is short. An error is raised here,
    since the system reports it only once.
    """
    unsynced, latest = 0, Future[None]()
    latest.set_result(None)

    def note(path: Path, nbytes: int) -> None:
        nonlocal unsynced, latest
        unsynced += nbytes
        if unsynced >= _BYTES_BETWEEN_SYNCS and latest.done():
            latest.result()
            unsynced, latest = 0, Future()
            pool.offer(lambda: _sync(path), latest)

    try:
        yield note
    finally:
        error = None if latest.cancel() else latest.exception()
    if error:
        raise error


def remove_whole(path: Path) -> None:
    """Removes a file or a folder, and no signal stops that halfway."""
    with _signals_deferred():
        _remove(path)


def _exchange(old: Sequence[Path], new: Sequence[tuple[Path, Path]], aside: Path) -> None:
    """Moves the `old` into the folder `aside`, and the `new` to their places. All, or none."""
    moves = [*((path, aside / path.name) for path in old), *new]
    try:
        if old:
            aside.mkdir(0o700)
        for path, place in moves:
            _move(path, place)
    finally:
        if new[-1][0].exists():
            for path, place in reversed(moves):
                if os.path.lexists(place) and not os.path.lexists(path):
                    _move(place, path)
        _remove(aside)  # If a move back fails, this is not reached, and the old files stay there.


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
def _signals_deferred() -> Iterator[None]:
    """Ctrl-C and the signals that end a process take effect after the block."""
    is_main = threading.current_thread() is threading.main_thread()
    # A handler that Python did not install is None, and could not be put back.
    numbers = [
        n for n in (signal.SIGINT, *_ENDING_SIGNALS) if is_main and signal.getsignal(n) is not None
    ]
    caught: list[int] = []
    handlers = {n: signal.signal(n, lambda number, _: caught.append(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in caught[:1]:
            signal.raise_signal(number)


@contextmanager
def before_termination(clean_up: Callable[[], None]) -> Iterator[None]:
    """A signal that would end the process still does, after `clean_up`. Blocks may be nested."""
    entry = os.getpid(), clean_up

    def terminate(number: int, _: object) -> None:
        for owner, waiting in _CLEAN_UPS[::-1]:
            if os.getpid() == owner:  # A forked worker inherits this handler.
                waiting()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    ours = []
    if threading.current_thread() is threading.main_thread():
        ours = [number for number in _ENDING_SIGNALS if signal.getsignal(number) is signal.SIG_DFL]
    _CLEAN_UPS.append(entry)
    for number in ours:
        signal.signal(number, terminate)
    try:
        yield
    finally:
        _CLEAN_UPS.remove(entry)
        for number in ours:
            signal.signal(number, signal.SIG_DFL)
