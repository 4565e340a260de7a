"""Where every byte of an output goes, settled before any weight is read.

So each tensor can be written by itself: in any order, on any machine, and again after a failure.
"""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nqk._errors import CheckpointError
from nqk._model.reading import SourceFile
from nqk._storage import Encoded

LONE_FILE = ""
"""The name of the one file of an output that is not a folder."""


def _whole(encoded: Any, is_first: bool) -> Sequence[NDArray[Any]]:
    return [encoded if isinstance(encoded, np.ndarray) else encoded.data]


@dataclass(frozen=True)
class Slot:
    """The room for one tensor. Its codes, scales and zero points may each have a range."""

    file: str
    format: str
    """As the summary names it."""
    ranges: tuple[range, ...]
    split: Callable[[Any, bool], Sequence[NDArray[Any]]] = _whole
    """From a slab and whether it is the first, what it adds to each range."""
    own_bytes: int | None = None
    """The tensor's size, if the ranges hold more or less than that."""

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.ranges)) if self.own_bytes is None else self.own_bytes

    @contextmanager
    def filling(self, root: Path, *, sync: bool) -> Iterator[Callable[[Encoded], None]]:
        """Yields a function that takes the tensor's slabs in order."""
        path, ends = root / self.file, [part.start for part in self.ranges]
        _check_wanted(path)

        def append(encoded: Encoded) -> None:
            _check_wanted(path)
            for number, piece in enumerate(self.split(encoded, ends[0] == self.ranges[0].start)):
                data = np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data
                file.seek(ends[number])
                ends[number] += file.write(data)

        # Not for reading too, or NFS may write back whole pages, over a neighbour's bytes.
        with os.fdopen(os.open(path, os.O_WRONLY | getattr(os, "O_BINARY", 0)), "wb") as file:
            yield append
            if sync:
                file.flush()
                os.fsync(file.fileno())
        assert ends == [part.stop for part in self.ranges], "a tensor does not fit its slot"


def _check_wanted(path: Path) -> None:
    """A run that fails removes its files, which also tells its workers to stop."""
    if not path.exists():
        raise CheckpointError(
            f"{path} was removed, or is on storage that a worker does not share; write where all"
            " can reach it, and run this again"
        )


@dataclass
class Blueprint:
    """Files go by their paths within the output."""

    files: dict[str, tuple[bytes, int]] = field(default_factory=dict)
    """Each new file's first bytes, and the room after them for tensors."""
    copies: dict[str, SourceFile] = field(default_factory=dict)
    slots: dict[str, Slot] = field(default_factory=dict)
    """By the tensor's name in the source."""
    is_split: bool = False
    """Whether the files are shards, which go beside the destination, not into a folder."""
    siblings: str = ""
    """A regular expression for the names of files beside the destination that belong to it."""
    reason_not_to_replace: Callable[[Path], str | None] = lambda _: None
    """Why an existing folder is not an earlier output, and so must not be replaced."""

    @property
    def names(self) -> set[str] | None:
        """The names of the output folder's files, or None if the output is no folder."""
        return None if LONE_FILE in self.files or self.is_split else {*self.files, *self.copies}

    @property
    def shards(self) -> list[str]:
        return list(self.files) if self.is_split else []

    @property
    def nbytes(self) -> int:
        written = sum(len(head) + room for head, room in self.files.values())
        return written + sum(source.size for source in self.copies.values())

    @property
    def tensor_bytes(self) -> int:
        return sum(slot.nbytes for slot in self.slots.values())

    def create(self, root: Path) -> None:
        """Writes all but the tensors."""
        for name in self.names or ():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
        for name, source in self.copies.items():
            with source.open() as original, (root / name).open("wb") as copy:
                shutil.copyfileobj(original, copy)
        for name, (head, room) in self.files.items():
            with (root / name).open("wb") as file:
                file.truncate(file.write(head) + room)
