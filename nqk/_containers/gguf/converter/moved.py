"""Tensors that the converter makes by moving weights, which nqk then reads from the checkpoint."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from nqk._model.rearrangement import Order
from nqk._model.tensors import Bytes, Reader, StoredTensor


@dataclass(frozen=True, eq=False)
class Move:
    """Where each weight of a tensor comes from, with its sources laid end to end.

    The weight at `[i, j]` has the address `offsets[0][i] + offsets[1][j]`, and likewise with more
    axes. A vector counts as one column. No row spans two sources, and the least column offset is 0.
    """

    offsets: tuple[Order, ...]

    @property
    def columns(self) -> Order:
        return self.offsets[-1]

    def starts(self, rows: range | None = None) -> Order:
        """The least address in each of these rows, or in all."""
        lengths = [len(offsets) for offsets in self.offsets[:-1]]
        rows = range(math.prod(lengths)) if rows is None else rows
        index = np.unravel_index(np.arange(rows.start, rows.stop), lengths)
        parts = [offsets[i] for offsets, i in zip(self.offsets, index, strict=False)]
        return np.asarray(np.sum(parts, axis=0))


def first_addresses(sources: Sequence[StoredTensor]) -> Order:
    return np.cumsum([0, *(source.size for source in sources[:-1])])


@dataclass(frozen=True)
class Moved(StoredTensor):
    sources: Sequence[StoredTensor]
    move: Move

    @property
    def grain(self) -> int:
        return len(self.move.columns)

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        firsts = first_addresses(self.sources)

        def read(first: int, slab: Bytes) -> None:
            out = self.type.decode(slab).reshape(-1, self.grain)
            starts = self.move.starts(range(top := first // self.grain, top + len(out)))
            owners = np.searchsorted(firsts, starts, "right") - 1
            for owner in np.unique(owners):
                rows = np.flatnonzero(owners == owner)
                is_run = rows[-1] - rows[0] + 1 == len(rows)
                part = out[rows[0] : rows[-1] + 1] if is_run else out[rows]
                window.fill(self.sources[owner], starts[rows] - firsts[owner], part)
                if not is_run:
                    out[rows] = part

        with ExitStack() as stack:
            window = _Window(self.move.columns, stack)
            yield read


class _Window:
    """The stretch of one source that was read last. Many slabs of a transposed matrix share it."""

    def __init__(self, columns: Order, stack: ExitStack) -> None:
        self._columns, self._span, self._stack = columns, int(columns.max()) + 1, stack
        step = max(int(columns[1:2].sum()), 1)
        self._step = step if np.array_equal(columns, step * np.arange(len(columns))) else 0
        self._source: StoredTensor | None = None

    def fill(self, source: StoredTensor, starts: Order, out: NDArray[Any]) -> None:
        """Reads the rows that have these first addresses in the source."""
        if source is not self._source:
            self._stack.close()
            self._source, self._read = source, self._stack.enter_context(source.reader())
            self._held, self._data = range(0), np.empty(0, np.uint8)
        low, high, unit = int(starts.min()), int(starts.max()) + self._span, source.grain
        is_run = self._step == 1 and bool((np.diff(starts) == self._span).all())
        if is_run and out.dtype == source.type.dtype and low % unit == high % unit == 0:
            self._read(low, out.reshape(-1).view(np.uint8))
            return
        if self._step != 1 and self._span > math.prod(source.shape[-1:]):
            unit = math.lcm(unit, math.prod(source.shape[-2:]))
        if low not in self._held or high > self._held.stop:
            self._held = range(low - low % unit, high + -high % unit)
            self._data = np.empty(source.type.nbytes(len(self._held)), np.uint8)
            self._read(self._held.start, self._data)
        # NumPy moves its own types faster than bfloat16.
        bits, starts = self._data.view(f"u{source.type.block_bytes}"), starts - self._held.start
        if self._step:
            found = sliding_window_view(bits, self._span)[:, :: self._step][starts]
        else:
            found = bits[starts[:, None] + self._columns]
        with np.errstate(over="ignore", invalid="ignore"):  # The encoder refuses what results.
            out[...] = source.type.decode(found)
