"""Adds a low-rank product to a matrix, with the same bits on every CPU and any thread count."""

import numpy as np

from nqk._api.arrays import Array, aligned_floats, source
from nqk._api.cast import cast
from nqk._kernels.hessian import add_samples, samples_to_panels
from nqk._kernels.panels import TILE, WIDTH
from nqk._runtime.float_mode import in_standard_float_mode
from nqk._runtime.parallel import parallel_for

_TILES_AT_ONCE = 256


class LowRankProduct:
    """`left.T @ right`. Both are float32, with a row for each unit of rank.

    The Hessian's kernel adds it to tiles of 64 x 64. Each sum starts from the matrix's element,
    and takes its terms in order by fused multiply-adds in float32.
    """

    def __init__(self, left: Array, right: Array) -> None:
        self._left, self._across = left, -(-right.shape[1] // WIDTH)
        self._down = min(max(_TILES_AT_ONCE // self._across, 1), -(-left.shape[1] // WIDTH))
        self._factors = aligned_floats(self._down + self._across, len(left), WIDTH)
        _to_panels(right, self._factors[self._down :])
        places = np.mgrid[: self._down, self._down : len(self._factors)]
        self._places = np.ascontiguousarray(places.transpose(2, 1, 0), np.int64)
        self._tiles, self._rows = aligned_floats(2, self._down * self._across * TILE)

    @in_standard_float_mode
    def add(self, first_row: int, values: Array, out: Array) -> None:
        """`values` are the matrix's rows from `first_row` on. Sums are rounded to `out`'s type."""
        for top in range(0, len(values), step := self._down * WIDTH):
            sums = self._sums(first_row + top, values[top : top + step])
            cast(sums, out.dtype, out=out[top : top + step])

    def _sums(self, first_row: int, values: Array) -> Array:
        (count, columns), rank = values.shape, len(self._left)
        down = -(-count // WIDTH)
        if count % WIDTH:
            values = np.concatenate([values, np.zeros((-count % WIDTH, columns), values.dtype)])
        tiles = self._tiles[: down * self._across * TILE]
        _to_panels(values, tiles)  # A panel of all the rows is a column of tiles.
        _to_panels(self._left[:, first_row : first_row + count], self._factors)
        places = np.ascontiguousarray(self._places[:, :down]).reshape(-1, 2)
        arguments = self._factors.reshape(-1), rank, tiles, places
        parallel_for(add_samples, len(places), *arguments, cost=rank * TILE // 16)
        _to_panels(tiles.reshape(self._across, -1), self._rows)  # The same move undoes itself.
        rows: Array = self._rows[: len(tiles)].reshape(down * WIDTH, -1)
        return rows[:count, :columns]


def _to_panels(matrix: Array, panels: Array) -> None:
    (count, columns), flat = matrix.shape, source(np.ascontiguousarray(matrix))
    parallel_for(samples_to_panels, count, flat, columns, panels.reshape(-1), cost=columns)
