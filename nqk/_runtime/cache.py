"""Compiled kernels on disk.

Numba's own cache misses edits to a helper in another file, shares an index among racing
processes, trusts damaged files and raises where nothing is writable. This one keeps a single
checksummed file for each compiled kernel, named by everything that went into it.
"""

import contextlib
import hashlib
import os
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba import config

from nqk._runtime import internals, sources, target

_CHECKSUM_BYTES = 32

_unsaved: OSError | None = None


def _roots() -> list[Path]:
    """Where to keep kernels, best first."""
    if chosen := os.environ.get("NQK_CACHE_DIR"):
        return [Path(chosen)]
    if config.CACHE_DIR:
        return [Path(config.CACHE_DIR, "nqk")]
    roots = []
    with contextlib.suppress(RuntimeError):  # no home folder
        roots.append(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nqk"))
    # Last, since files left there keep an uninstalled nqk importable, as an empty package.
    return [*roots, sources.PACKAGE / "__pycache__"]


@cache
def _key() -> str:
    tools = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
    machine = target.TRIPLE, target.CPU_NAME, target.FEATURES, config.BOUNDSCHECK, int(config.OPT)
    digest = hashlib.sha256(repr((tools, machine)).encode())
    for source in sources.FILES:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _folders() -> list[Path]:
    """None once the sources change: this process would file its old code under their new key."""
    try:
        key = _key()
    except OSError:
        return []
    return [root / f"kernels-{key}" for root in _roots()] if sources.are_as_imported() else []


def writable_folder() -> Path:
    """Where new kernels go. An `OSError` says why there is no such place."""
    refusals = []
    for folder in _folders():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryDirectory(dir=folder).cleanup()
            return folder
        except OSError as error:
            refusals.append(f"{folder.parent} ({error.strerror})")
    if not refusals:
        raise OSError("kernels cannot be cached: nqk's source files are missing or have changed")
    raise OSError(
        f"kernels cannot be cached in {' or '.join(refusals)};"
        " set NQK_CACHE_DIR to a writable folder"
    )


def check_all_saved() -> None:
    """Raise if a kernel could not be written. Ordinary calls do without the cache."""
    folder = writable_folder()
    if _unsaved:
        raise OSError(f"a kernel could not be cached in {folder.parent} ({_unsaved.strerror})")


def _write_whole(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(content)
        draft.replace(path)


class KernelCache:
    """The part of Numba's cache interface that a dispatcher calls."""

    cache_path = None

    def __init__(self, name: str) -> None:
        self._name = name

    def _paths(self, signature: object, folders: list[Path]) -> list[Path]:
        digest = hashlib.sha256(f"{self._name}{signature}".encode()).hexdigest()[:16]
        return [folder / f"{self._name}-{digest}.bin" for folder in folders]

    def load_overload(self, signature: object, target_context: Any) -> Any:
        for path in self._paths(signature, _folders()):
            try:
                content = path.read_bytes()
            except OSError:
                continue
            checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if hashlib.sha256(payload).digest() == checksum:
                return internals.from_bytes(payload, target_context)
        return None

    def save_overload(self, signature: object, result: Any) -> None:
        global _unsaved
        payload, failure = internals.to_bytes(result), None
        if payload is None:
            return
        for path in self._paths(signature, _folders()):
            try:
                _write_whole(path, hashlib.sha256(payload).digest() + payload)
                return
            except OSError as error:
                failure = OSError(error.errno, error.strerror)  # without the caller's frames
        _unsaved = failure or _unsaved

    def flush(self) -> None:
        """Nothing to forget: a file's name changes with its sources."""
