"""Compiled kernels on disk.

Numba's own cache misses edits to a helper in another file, shares an index among racing
processes, trusts damaged files and raises where nothing is writable. This one keeps a single
checksummed file for each compiled kernel, named by everything that went into it.
"""

import contextlib
import hashlib
import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import llvmlite
import numba

from nqk._runtime import permission, pruning, sources, target
from nqk._runtime.internals import settings

_CHECKSUM_BYTES = 32
_LONGEST_LABEL = 24  # A whole path may have only 260 characters on Windows.

_unsaved: OSError | None = None


def _roots() -> list[Path]:
    """Where to keep kernels, best first."""
    if chosen := os.environ.get("NQK_CACHE_DIR"):
        return [Path(chosen)]
    if numbas := settings.cache_folder():
        return [Path(numbas, "nqk")]
    roots = []
    with contextlib.suppress(RuntimeError):  # no home folder
        roots.append(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nqk"))
    # Last, since files left there keep an uninstalled nqk importable, as an empty package.
    return [*roots, sources.PACKAGE / "__pycache__"]


@cache
def key() -> str:
    """A digest of all that a kernel is compiled from."""
    tools = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
    machine = target.TRIPLE, target.CPU_NAME, target.FEATURES
    options = settings.checks_bounds(), settings.optimization()
    digest = hashlib.sha256(repr((tools, machine, options)).encode())
    for source in sources.FILES:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _folders() -> list[Path]:
    """None once the sources change: this process would file its old code under their new key."""
    try:
        name = f"kernels-{key()}"
    except OSError:
        return []
    return [root / name for root in _roots()] if sources.are_as_imported() else []


def _paths(name: str, signature: object) -> list[Path]:
    label = re.sub(r"\W", "", name.rpartition(".")[2], flags=re.ASCII)[:_LONGEST_LABEL]
    digest = hashlib.sha256(f"{name}{signature}".encode()).hexdigest()[:16]
    return [folder / f"{label}-{digest}.bin" for folder in _folders()]


@contextlib.contextmanager
def _draft(folder: Path, content: bytes) -> Iterator[Path]:
    """A new file. Not `tempfile`'s, which only their owner may read, even after a rename."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{os.urandom(8).hex()}.draft"
    try:
        with draft.open("xb") as file:
            file.write(content)
        yield draft
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def writable_folder() -> Path:
    """Where new kernels go. An `OSError` says why there is no such place."""
    refusals = []
    for folder in _folders():
        try:
            with _draft(folder, b""):
                return folder
        except OSError as error:
            refusals.append(f"{folder.parent} ({error.strerror})")
    if not refusals:
        raise OSError(
            "kernels cannot be cached: nqk's source files are missing or have changed;"
            " run this again, or reinstall nqk"
        )
    raise OSError(
        f"kernels cannot be cached in {' or '.join(refusals)};"
        " set NQK_CACHE_DIR to a writable folder"
    )


def why_unwritable() -> OSError | None:
    try:
        writable_folder()
    except OSError as error:
        return error
    return None


def before_compiling() -> None:
    """Announces the first kernel that the cache lacks, if the command line asked for that."""
    granted = permission.current
    if granted and granted.only_loads:
        raise permission.NotCompiledError
    if granted and granted.announce:
        announce, granted.announce = granted.announce, None
        announce(why_unwritable())


def check_all_saved() -> None:
    """Raise if a kernel could not be written. Ordinary calls do without the cache."""
    folder = writable_folder()
    if _unsaved:
        raise OSError(
            f"a kernel could not be cached in {folder.parent} ({_unsaved.strerror});"
            " make room there, or set NQK_CACHE_DIR to another folder"
        )


def _read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return payload if hashlib.sha256(payload).digest() == checksum else None


def _write(path: Path, payload: bytes) -> None:
    with _draft(path.parent, hashlib.sha256(payload).digest() + payload) as draft:
        try:
            draft.replace(path)
        except PermissionError:
            # Windows replaces no file that is open, and a sticky folder none of another user's.
            if _read(path) is None:
                raise


def load(name: str, signature: object) -> bytes | None:
    for path in _paths(name, signature):
        if payload := _read(path):
            pruning.note_use(path.parent)
            return payload
    before_compiling()
    return None


def save(name: str, signature: object, payload: bytes) -> None:
    global _unsaved
    failure = None
    for path in _paths(name, signature):
        try:
            _write(path, payload)
        except OSError as error:
            failure = OSError(error.errno, error.strerror)  # without the caller's frames
        else:
            pruning.note_use(path.parent)
            return
    _unsaved = failure or _unsaved
