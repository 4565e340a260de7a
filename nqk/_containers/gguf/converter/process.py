"""Starts the converter's process, and reads the tensors that only it can compute."""

import os
import pickle
import secrets
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import nqk
from nqk._containers.gguf.converter.job import Entry, Job
from nqk._containers.gguf.metadata import Metadata
from nqk._errors import CheckpointError
from nqk._model.tensors import Bytes, Reader, StoredTensor, StoredType

# With -P, nothing is imported from the current folder, which may be a model's.
_START = (
    "import sys, pathlib; sys.path.insert(0, sys.argv[1]); import nqk; del sys.path[0];"
    " from nqk._containers.gguf.converter.child import serve; serve(pathlib.Path(sys.argv[2]))"
)
_SETTINGS = {"HF_HUB_OFFLINE": "1", "NO_LOCAL_GGUF": "1"}  # The child sets its own path to gguf.


class Converter:
    """A checkout's process. It serves any number of jobs, and ends when nothing refers to it."""

    def __init__(self, checkout: Path) -> None:
        self._checkout, self._lock = checkout, threading.RLock()
        self._jobs: set[str] = set()
        root = Path(nqk.__file__).parents[1]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, root, checkout],
            env=os.environ | _SETTINGS,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self.end = weakref.finalize(self, _end, self._process, os.getpid())

    def _ask(self, job: Job, method: str, *arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        request = pickle.dumps((job.place, method, arguments))
        with self._lock:
            try:
                self._process.stdin.write(request)
                self._process.stdin.flush()
                reply = pickle.load(self._process.stdout)
            except BaseException as error:
                self.end()  # Otherwise the next request would get this one's reply.
                if not isinstance(error, EOFError | OSError | ValueError | pickle.PickleError):
                    raise
                raise CheckpointError(
                    f"{job.place}: the converter in {self._checkout} stopped, perhaps for lack of"
                    " memory; free some, and run this again"
                ) from None
        if isinstance(reply, BaseException):
            raise reply
        return reply

    def describe(self, job: Job) -> tuple[Metadata, list[Entry]]:
        with job.staged() as folder:
            try:
                description: tuple[Metadata, list[Entry]] = self._ask(job, "describe", job, folder)
            except CheckpointError as error:
                raise type(error)(str(error).replace(str(folder), job.place)) from None
        self._jobs.add(job.key)
        return description

    def misfits(self, job: Job, config: Any, entries: Iterable[Entry]) -> list[str] | None:
        """Where the tensors contradict the config, as `skeleton.misfits` finds it."""
        used = {name for entry in entries for name in entry.sources}
        found: list[str] | None = self._ask(job, "misfits", config, job.tensors, used)
        return found

    @contextmanager
    def reader(self, job: Job, entry: str, kind: StoredType) -> Iterator[Reader]:
        def read(first: int, slab: Bytes) -> None:
            place = entry, kind.nbytes(first), len(slab)
            slab[:] = np.frombuffer(self._ask(job, "read", name, job.key, *place), np.uint8)

        name = secrets.token_hex()
        with self._lock:
            if job.key not in self._jobs:
                self.describe(job)
        try:
            yield read
        finally:
            if self.end.alive:
                self._ask(job, "close", name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A worker starts its own.


def _end(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:  # A forked worker inherits this call.
        process.kill()
        with suppress(OSError), process:
            pass


_RUNNING: weakref.WeakValueDictionary[tuple[int, Path], Converter] = weakref.WeakValueDictionary()
_OF_WORKER: set[Converter] = set()
_STARTING = threading.Lock()


def converter_in(checkout: Path) -> Converter:
    """The checkout's running process, or a new one."""
    with _STARTING:
        converter = _RUNNING.get(key := (os.getpid(), checkout))
        if converter is None or not converter.end.alive:
            converter = _RUNNING[key] = Converter(checkout)
        return converter


@dataclass(frozen=True)
class Computed(StoredTensor):
    """A tensor that the converter computes whole, each time that it is read."""

    entry: str
    """The converter's name for it. Pruning layers changes its own."""
    job: Job = field(compare=False)
    converter: Converter | None = field(compare=False)
    """Keeps the process running. It is None on a worker."""

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        converter = converter_in(self.job.checkout)
        if self.converter is None:
            _OF_WORKER.add(converter)  # for its next task
        with converter.reader(self.job, self.entry, self.type) as read:
            yield read
