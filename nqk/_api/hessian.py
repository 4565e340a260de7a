"""`nqk.Hessian`."""

import threading
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nqk._api.arrays import Array, aligned_floats, as_floats, source
from nqk._api.values import largest_finite_magnitude
from nqk._errors import QuantizationError, whole_number
from nqk._kernels.hessian import add_samples, samples_to_panels
from nqk._kernels.panels import TILE, WIDTH
from nqk._runtime.float_mode import in_standard_float_mode
from nqk._runtime.parallel import parallel_for

_SAMPLES_IN_A_BATCH = 512
_LARGEST_SUM = 1e38


class Hessian:
    """`X'X` over a layer's inputs `X`, summed in float32 as they arrive.

    The result is the same however the samples are split among calls to `add`.
    """

    __module__ = "nqk"

    def __init__(self, columns: int) -> None:
        self._columns = whole_number(columns, "columns")
        if self._columns < 1:
            raise ValueError(f"columns must be at least 1, not {columns}")
        self._samples = 0
        self._lock = threading.Lock()
        self._panels = -(-self._columns // WIDTH)
        # Only the tiles on and below the diagonal are kept.
        self._places = np.column_stack(np.tril_indices(self._panels)).astype(np.int64)
        self._tiles = aligned_floats(len(self._places), WIDTH, WIDTH)

    @property
    def columns(self) -> int:
        return self._columns

    @property
    def samples(self) -> int:
        """How many rows of activations were added."""
        return self._samples

    @property
    def matrix(self) -> Array:
        """The sum so far, as a new float32 array."""
        matrix = np.empty((self._columns, self._columns), np.float32)
        with self._lock:
            for tile, (top, left) in zip(self._tiles, (self._places * WIDTH).tolist(), strict=True):
                part = tile[: self._columns - top, : self._columns - left]
                matrix[top : top + WIDTH, left : left + WIDTH] = part
                matrix[left : left + WIDTH, top : top + WIDTH] = part.T
        return matrix

    @in_standard_float_mode
    def add(self, activations: ArrayLike) -> None:
        """Add activations of shape `(..., columns)`. If they are refused, nothing changes."""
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
            so_far = float(self._tiles.diagonal(axis1=1, axis2=2).max())
            if so_far + largest * largest * len(rows) > _LARGEST_SUM:
                raise QuantizationError(
                    f"activations as large as {largest:g} would overflow the float32 Hessian"
                )
            panels = aligned_floats(self._panels * min(len(rows), _SAMPLES_IN_A_BATCH) * WIDTH)
            for start in range(0, len(rows), _SAMPLES_IN_A_BATCH):
                self._add_batch(rows[start : start + _SAMPLES_IN_A_BATCH], panels)

    def _add_batch(self, rows: Array, panels: Array) -> None:
        count, columns = rows.shape
        parallel_for(samples_to_panels, count, source(rows), columns, panels, cost=columns)
        arguments = panels, count, self._tiles.reshape(-1), self._places
        parallel_for(add_samples, len(self._places), *arguments, cost=count * TILE // 16)
        self._samples += count

    def __getstate__(self) -> dict[str, Any]:
        return {"matrix": self.matrix, "samples": self._samples}

    def __setstate__(self, state: dict[str, Any]) -> None:
        matrix = state["matrix"]
        Hessian.__init__(self, len(matrix))
        self._samples = state["samples"]
        for tile, (top, left) in zip(self._tiles, (self._places * WIDTH).tolist(), strict=True):
            part = matrix[top : top + WIDTH, left : left + WIDTH]
            tile[: part.shape[0], : part.shape[1]] = part

    def __repr__(self) -> str:
        return f"Hessian(columns={self._columns}, samples={self._samples})"
