"""`nqk.Hessian`."""

from __future__ import annotations

import os
import threading
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nqk._api.arrays import FLOAT32, Array, aligned_floats, as_floats, source
from nqk._api.factor import Factored, factor_hessian
from nqk._api.values import largest_finite_magnitude
from nqk._errors import QuantizationError, whole_number
from nqk._kernels.hessian import add_samples, samples_to_panels
from nqk._kernels.panels import TILE, WIDTH
from nqk._runtime import interrupts
from nqk._runtime.float_mode import in_standard_float_mode
from nqk._runtime.parallel import parallel_for

_FEW_SAMPLES, _SAMPLES_IN_A_BATCH = 128, 512
_LARGEST_SUM = 1e38


def _check_room(columns: int, nbytes: int) -> None:
    """The system may promise more memory than it has. Windows, which has no `sysconf`, does not."""
    if not hasattr(os, "sysconf"):
        return
    if nbytes > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise MemoryError(
            f"a Hessian of {columns:,} columns needs {nbytes // 10**9:,} GB, and the limit is this"
            f" machine's memory, {memory / 1e9:,.0f} GB; check that columns is the number of inputs"
        )


class Hessian:
    """`X'X` over a layer's inputs `X`, summed in float32 as they arrive.

    The result is the same however the samples are split among calls to `add`.

    >>> hessian = nqk.Hessian(2)
    >>> hessian.add([[1.0, 2.0], [3.0, 0.0]])
    >>> hessian.matrix.tolist()
    [[10.0, 2.0], [2.0, 4.0]]
    """

    __module__ = "nqk"

    def __init__(self, columns: int) -> None:
        self._columns = whole_number(columns, "columns")
        if self._columns < 1:
            raise ValueError(f"columns must be at least 1, not {columns}")
        self._samples = 0
        self._lock = threading.RLock()
        self._panels = -(-self._columns // WIDTH)
        # Only the tiles on and below the diagonal are kept.
        _check_room(self._columns, self._panels * (self._panels + 1) // 2 * TILE * FLOAT32.itemsize)
        self._places = np.column_stack(np.tril_indices(self._panels)).astype(np.int64)
        self._tiles = aligned_floats(len(self._places), WIDTH, WIDTH)
        # A pass over the tiles costs as much as many samples do, so a few wait for company.
        self._waiting, self._waiting_count = np.empty((_FEW_SAMPLES, self._columns), FLOAT32), 0
        self._bound = 0.0
        """No entry of the sum is larger, once the waiting samples are in it."""
        self._last_factor: tuple[tuple[float, int], Factored] | None = None

    @property
    def columns(self) -> int:
        return self._columns

    @property
    def samples(self) -> int:
        """How many rows of activations were added."""
        return self._samples

    @property
    @in_standard_float_mode
    def matrix(self) -> Array:
        """The sum so far, as a new float32 array."""
        matrix = np.empty((self._columns, self._columns), np.float32)
        with self._lock:
            self._add_waiting()
            for tile, (top, left) in zip(self._tiles, (self._places * WIDTH).tolist(), strict=True):
                part = tile[: self._columns - top, : self._columns - left]
                matrix[top : top + WIDTH, left : left + WIDTH] = part
                matrix[left : left + WIDTH, top : top + WIDTH] = part.T
        return matrix

    @in_standard_float_mode
    def add(self, activations: ArrayLike) -> None:
        """Add activations of shape `(..., columns)`. If they are refused, nothing changes.

        >>> (hessian := nqk.Hessian(8)).add(np.ones((4, 100, 8), np.float32))
        >>> hessian.samples
        400
        """
        values = as_floats(activations, "activations")
        if values.shape[-1:] != (self._columns,):
            raise ValueError(
                f"activations have shape {values.shape}; this Hessian needs (..., {self._columns})"
            )
        largest, rows = (
            largest_finite_magnitude(values, "activations"),
            values.reshape(-1, self._columns),
        )
        with self._lock:
            growth = largest * largest * len(rows)
            if self._bound + growth > _LARGEST_SUM / 2:  # the bound leaves roundings out
                self._add_waiting()
                self._bound = float(self._tiles.diagonal(axis1=1, axis2=2).max())
            if self._bound + growth > _LARGEST_SUM:
                raise QuantizationError(
                    f"activations as large as {largest:g} would overflow the float32 Hessian;"
                    " divide them all by a constant"
                )
            self._bound, self._last_factor = self._bound + growth, None
            if self._waiting_count + len(rows) > _FEW_SAMPLES:
                self._add_waiting()
            if len(rows) < _FEW_SAMPLES:
                with np.errstate(under="ignore"):
                    self._waiting[self._waiting_count :][: len(rows)] = rows
                self._waiting_count += len(rows)
                self._samples += len(rows)
                return
            panels = aligned_floats(self._panels * min(len(rows), _SAMPLES_IN_A_BATCH) * WIDTH)
            for start in range(0, len(rows), _SAMPLES_IN_A_BATCH):
                batch = rows[start : start + _SAMPLES_IN_A_BATCH]
                self._to_panels(batch, panels)
                self._add_panels(panels, len(batch))
                self._samples += len(batch)

    def _add_waiting(self) -> None:
        """All or none of them, since even a read of the sum comes here."""
        if count := self._waiting_count:
            panels = aligned_floats(self._panels * count * WIDTH)
            self._to_panels(self._waiting[:count], panels)
            add_samples(panels, count, self._tiles.reshape(-1), self._places, 0, 0)  # It compiles.
            with interrupts.deferred():
                self._add_panels(panels, count)
                self._waiting_count = 0

    def _to_panels(self, rows: Array, panels: Array) -> None:
        count, columns = rows.shape
        parallel_for(samples_to_panels, count, source(rows), columns, panels, cost=columns)

    def _add_panels(self, panels: Array, count: int) -> None:
        arguments = panels, count, self._tiles.reshape(-1), self._places
        parallel_for(add_samples, len(self._places), *arguments, cost=count * TILE // 16)

    def _factored(self, damp: float, run: int) -> Factored:
        """The last factor is kept, for layers that read the same input."""
        with self._lock:
            if self._last_factor is None or self._last_factor[0] != (damp, run):
                self._last_factor = None  # frees its memory first
                self._last_factor = (damp, run), factor_hessian(self.matrix, damp, run)
            return self._last_factor[1]

    def __getstate__(self) -> dict[str, Any]:
        return {"matrix": self.matrix, "samples": self._samples}

    def __setstate__(self, state: dict[str, Any]) -> None:
        matrix = state["matrix"]
        Hessian.__init__(self, len(matrix))
        self._samples, self._bound = state["samples"], float(matrix.diagonal().max())
        for tile, (top, left) in zip(self._tiles, (self._places * WIDTH).tolist(), strict=True):
            part = matrix[top : top + WIDTH, left : left + WIDTH]
            tile[: part.shape[0], : part.shape[1]] = part

    def __repr__(self) -> str:
        return f"Hessian(columns={self._columns}, samples={self._samples})"
