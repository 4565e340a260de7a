"""Tries each type on some rows of a tensor, and finds what it would cost the model."""

import math
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

import nqk
from nqk._model.plan import Sensitivity
from nqk._model.tensors import StoredTensor
from nqk._storage import Storage

Floats = NDArray[np.float32]


def _drawn(chances: Floats, count: int) -> NDArray[np.intp]:
    """Rows in order, each about as often as its chance says."""
    totals = np.cumsum(chances.ravel(), dtype=np.float64)
    return np.ravel(np.searchsorted(totals, (np.arange(count) + 0.5) / count * totals[-1]))


def _read_rows(tensor: StoredTensor, rows: NDArray[np.intp]) -> Floats:
    """Reads only these rows. Each run of neighbours takes one read."""
    columns, (distinct, places) = tensor.shape[-1], np.unique(rows, return_inverse=True)
    data = np.empty((len(distinct), tensor.type.nbytes(columns)), np.uint8)
    starts = np.flatnonzero(np.diff(distinct, prepend=-2) != 1).tolist()
    with tensor.reader() as read:
        for start, stop in zip(starts, [*starts[1:], len(distinct)], strict=True):
            read(int(distinct[start]) * columns, data[start:stop].reshape(-1))
    return nqk.cast(tensor.type.decode(data[places].ravel()), "float32").reshape(-1, columns)


class Sample:
    """Rows of a tensor, drawn by how much they matter."""

    def __init__(self, tensor: StoredTensor, sensitivity: Sensitivity, weights: int) -> None:
        rows, columns = sensitivity
        peaks = np.maximum(columns.max(axis=1, keepdims=True), np.float32(1e-30))
        chances = rows * columns.mean(axis=1, keepdims=True, dtype=np.float64)
        drawn = _drawn(
            chances if chances.any() else chances + 1, max(weights // tensor.shape[-1], 8)
        )
        values, experts = _read_rows(tensor, drawn), drawn // rows.shape[1]
        self._parts = [(values[experts == e], columns[e] / peaks[e]) for e in np.unique(experts)]
        self._unit = float(chances.sum()) / len(drawn)

    def _weighted(self, squares: Sequence[Floats]) -> float:
        pairs = zip(squares, (importance for _, importance in self._parts), strict=True)
        # Not by BLAS, whose sums differ among CPUs.
        sums = (
            (s.sum(0, np.float64) * w).sum() / max(w.mean(dtype=np.float64), 1e-30)
            for s, w in pairs
        )
        return self._unit * float(sum(sums))

    def mean_square(self) -> float:
        values = np.concatenate([values for values, _ in self._parts])
        return float(np.square(values, dtype=np.float64).mean())

    def cost(self, storage: Storage | None, *, is_guided: bool) -> float:
        """Infinite if the type cannot hold the weights. `is_guided` gives its search importance."""
        if storage is None:
            return 0.0
        try:
            with warnings.catch_warnings(action="ignore"):
                cost = self._weighted(list(self._squared_errors(storage, is_guided)))
        except nqk.QuantizationError:
            return math.inf
        return cost if math.isfinite(cost) else math.inf

    def _squared_errors(self, storage: Storage, is_guided: bool) -> Iterator[Floats]:
        is_guided = is_guided and getattr(storage.format, "uses_importance", False)
        for values, importance in self._parts:
            if storage.is_cast:
                restored = nqk.cast(nqk.cast(values, storage.format.name), "float32")
            else:
                restored = nqk.dequantize(
                    storage.quantize(values, importance if is_guided else None)
                )
            yield np.square(restored - values)
