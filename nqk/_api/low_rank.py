"""Adds a low-rank product to a matrix, with the same bits on every CPU and any thread count."""

from collections.abc import Callable
from queue import Empty, SimpleQueue

import numpy as np

from nqk._api.arrays import Array, aligned_floats, source, target
from nqk._kernels.cast import cast_nearest
from nqk._kernels.hessian import add_samples, samples_to_panels
from nqk._kernels.panels import TILE, WIDTH
from nqk._runtime.float_mode import in_standard_float_mode
from nqk._runtime.parallel import parallel_for

Finish = Callable[[Array, int], object]
"""Changes some float32 rows in place, given the number of the first. Any thread may call it."""


class LowRankProduct:
    """`scale * (left.T @ right)`. Both are float32, with a row for each unit of rank.

    The Hessian's kernel takes each sum's terms in order, by fused multiply-adds in float32. The sum
    is then scaled and added to the matrix, with a rounding at each step, as in PEFT.
    """

    def __init__(self, left: Array, right: Array, scale: float) -> None:
        self._scale, self._rank = np.float32(scale), len(left)
        self._left, self._across = left, -(-right.shape[1] // WIDTH)
        self._right = aligned_floats(self._across * self._rank * WIDTH)
        _to_panels(right, self._right)
        self._places = np.array([(self._across, tile) for tile in range(self._across)], np.int64)
        self._spare: SimpleQueue[tuple[Array, Array, Array]] = SimpleQueue()

    @in_standard_float_mode
    def add(self, first_row: int, values: Array, out: Array, finish: Finish | None = None) -> None:
        """`values` are the matrix's rows from `first_row` on. Sums are rounded to `out`'s type.

        Each thread takes 64 rows through every step, so that they stay in its cache.
        """

        def add_rows(start: int, stop: int) -> None:
            _, tiles, _ = scratch = self._scratch()
            for top in range(start, stop, WIDTH):
                given = values[top : top + WIDTH]
                sums = self._product(first_row + top, len(given), *scratch)[:, : given.shape[1]]
                _to_panels(given.reshape(1, -1), tiles)  # One row's panels are its float32 values.
                with np.errstate(all="ignore"):  # What is not finite is refused when it is used.
                    sums *= self._scale
                    sums += tiles[: given.size].reshape(given.shape)
                if finish:
                    finish(sums, first_row + top)
                arrays = source(np.ascontiguousarray(sums)), None, target(out[top : top + WIDTH])
                cast_nearest(*arrays, None, False, 0, 0, given.size)
            self._spare.put(scratch)

        parallel_for(add_rows, len(values), cost=4 * values.shape[1], multiple=WIDTH)

    def _scratch(self) -> tuple[Array, Array, Array]:
        """For one thread: the factors' panels, a row of tiles, and the same as plain rows."""
        try:
            return self._spare.get_nowait()
        except Empty:
            factors = aligned_floats(len(self._right) + self._rank * WIDTH)
            factors[: len(self._right)] = self._right
            return factors, aligned_floats(self._across * TILE), aligned_floats(self._across * TILE)

    def _product(self, first: int, count: int, factors: Array, tiles: Array, rows: Array) -> Array:
        _to_panels(self._left[:, first : first + count], factors[len(self._right) :])
        tiles.view(np.uint8).fill(0)
        add_samples(factors, self._rank, tiles, self._places, 0, self._across)
        _to_panels(tiles.reshape(self._across, -1), rows)  # Each tile gives a line to each row.
        return rows.reshape(WIDTH, -1)[:count]


def _to_panels(matrix: Array, panels: Array) -> None:
    samples_to_panels(source(np.ascontiguousarray(matrix)), matrix.shape[1], panels, 0, len(matrix))
