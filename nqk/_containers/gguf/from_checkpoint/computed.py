"""Tensors that no file holds as they are. Each is computed a slab at a time, as it is read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nqk._model.rearrangement import Order, Rearrangement
from nqk._model.tensors import Bytes, Reader, StoredTensor

_STRIP = 64  # rows; few enough that transposing them stays in the cache


@dataclass(frozen=True)
class Literal(StoredTensor):
    data: bytes

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        def read(first: int, slab: Bytes) -> None:
            slab[:] = np.frombuffer(self.data, np.uint8, len(slab), self.type.nbytes(first))

        yield read


@dataclass(frozen=True)
class Joined(StoredTensor):
    """Equally long runs of other tensors' rows, one after another."""

    runs: Sequence[tuple[StoredTensor, int]]
    """Each run's tensor, and the position of its first weight there."""

    @property
    def grain(self) -> int:
        return self.shape[-1]

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        length = self.size // len(self.runs)

        def read(first: int, slab: Bytes) -> None:
            while len(slab):
                number, done = divmod(first, length)
                (tensor, start), nbytes = self.runs[number], self.type.nbytes(length - done)
                with tensor.reader() as read_run:
                    read_run(start + done, slab[:nbytes])
                first, slab = first + length - done, slab[nbytes:]

        yield read


@dataclass(frozen=True)
class Rearranged(StoredTensor):
    """Another tensor in GGUF's arrangement, and perhaps in another float type."""

    original: StoredTensor
    change: Rearrangement

    @property
    def grain(self) -> int:
        return self.shape[-1] if self.shape[1:] else 1

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        change, kind = self.change, self.original.type
        whole = self.original.read() if change.transposed else None

        def read(first: int, slab: Bytes) -> None:
            out = self.type.decode(slab).reshape(-1, self.grain)
            rows = slice(first // self.grain, first // self.grain + len(out))
            data = np.empty((len(out), kind.nbytes(self.grain)), np.uint8)
            if whole is not None:
                _transpose(whole[:, rows], kind.decode(data))
            elif change.rows is not None:
                self._read_rows(read_original, change.rows[rows], data)
            else:
                read_original(first, data.reshape(-1))
            values = kind.decode(data)
            if change.columns is not None:
                values = values.take(change.columns, axis=1)
            with np.errstate(over="ignore", invalid="ignore"):  # The encoder refuses what results.
                out[...] = change.values_in_file(values)

        with self.original.reader() as read_original:
            yield read

    def _read_rows(self, read: Reader, wanted: Order, out: Bytes) -> None:
        """Rows that are neighbours in the file are read at once."""
        order = np.argsort(wanted)
        rows, data = wanted[order], np.empty_like(out)
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist()
        for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
            read(int(rows[start]) * self.grain, data[start:stop].reshape(-1))
        out[order] = data


def _transpose(matrix: NDArray[np.generic], out: NDArray[np.generic]) -> None:
    bits = f"u{out.itemsize}"  # NumPy copies its own types faster than bfloat16.
    for top in range(0, len(matrix), _STRIP):
        out.view(bits)[:, top : top + _STRIP] = matrix.view(bits)[top : top + _STRIP].T
