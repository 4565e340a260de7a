"""A tensor that lies in a file, and is read a few rows at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nqk._files.errors import CheckpointError

SLAB_WEIGHTS = 1 << 22
_SHORTEST_ROW = 32

TypeListener: TypeAlias = Callable[[np.dtype[Any]], None]
"""Is told the type of most of a model's weights, before they are here."""


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor's bytes are, whatever the kind of file."""

    name: str
    shape: tuple[int, ...]
    stored_as: str
    """The file's own name for the element type."""
    dtype: np.dtype[Any] | None
    """None unless the elements are floats that the kernels take."""
    path: Path
    offset: int
    nbytes: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def columns(self) -> int:
        """A row is the last axis, or all but the first where that is short, as in a convolution."""
        return self.shape[-1] if self.shape[-1] >= _SHORTEST_ROW else math.prod(self.shape[1:])

    @property
    def reason_to_leave(self) -> str | None:
        """Why the kernels have nothing to take from it, or None if they have."""
        if self.dtype is None:
            return f"stored as {self.stored_as}, not as floats of 16 bits or more"
        return None if self.size else "empty"

    def index_of(self, position: int) -> list[int]:
        return [int(i) for i in np.unravel_index(position, self.shape)]

    def slabs(self) -> Iterator[NDArray[Any]]:
        """Runs of whole rows, in order. Each overwrites the one before it."""
        for _, run in self.runs(max(1, SLAB_WEIGHTS // self.columns) * self.columns):
            yield run.reshape(-1, self.columns)

    def runs(self, length: int = SLAB_WEIGHTS) -> Iterator[tuple[int, NDArray[Any]]]:
        """Flat runs of `length` elements, each with its start. Each overwrites the one before."""
        # Not a memory map: its pages count as ours, and a file that shrinks kills the process.
        buffer = np.empty(min(length, self.size), self.dtype)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.size, length):
                run = buffer[: self.size - start]
                if file.readinto(run.view(np.uint8).data) != run.nbytes:
                    raise CheckpointError(f"{self.path} was truncated while it was being read")
                yield start, run
