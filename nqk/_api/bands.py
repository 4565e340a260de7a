"""Running a kernel over a strided or permuted array, without a copy of all of it.

A *band* is a stretch of the first axis. Its copy is still in the cache when the kernel reads it.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np

from nqk._api.arrays import Array, clean, is_clean, source
from nqk._api.reorder import copy_bits, memory_order
from nqk._runtime.parallel import parallel_for, with_threads
from nqk._runtime.vector import LANES, WIDE

_T = TypeVar("_T")

_BAND, _LARGEST_BAND = 1 << 19, 1 << 22  # elements
_LEAST_RUN_BYTES = 256  # A band reads runs of neighbours at least this long.


def _band_rows(x: Array) -> int | None:
    """None if the array is small, or if its bands would not fit the cache."""
    if x.size <= 2 * _BAND:
        return None
    rows = max(_BAND * len(x) // x.size, 1)
    if memory_order(x)[0]:
        rows = max(rows, _LEAST_RUN_BYTES // max(abs(x.strides[0]), x.itemsize))
    rows = 1 << rows.bit_length() - 1  # so that the bands of a vector hold whole blocks
    size = rows * x.size // len(x)
    if size % WIDE and x.size > 1 << 32:  # No vector may span two of `random_words`' keys.
        return None
    return rows if rows < len(x) and size <= _LARGEST_BAND else None


def in_clean_bands(
    body: Callable[[Array, int], _T], x: Array, spare: Array | None = None
) -> list[_T]:
    """Calls `body(band, first)` on every thread, where `first` is the band's first element.

    An array that is not cut is one band. Its copy goes into `spare`, if that has its type.
    """
    if is_clean(x):
        return [body(clean(x), 0)]
    if not (rows := _band_rows(x)):
        if spare is None or spare.dtype.type is not x.dtype.type:
            spare = np.empty(x.shape, x.dtype.type)
        copy_bits(spare, x)
        return [body(spare, 0)]
    row_size = x.size // len(x)

    def run(start: int, stop: int) -> list[_T]:
        room, results = np.empty((rows, *x.shape[1:]), x.dtype.type), []
        for top in range(start, stop, rows):
            copy_bits(band := room[: stop - top], x[top : top + rows])
            results.append(body(band, top * row_size))
        return results

    def alone(start: int, stop: int) -> list[_T]:
        return with_threads(1, partial(run, start, stop))

    parts = parallel_for(alone, len(x), cost=row_size, multiple=rows)
    return [result for part in parts for result in part]


def for_each_element(
    kernel: Callable[..., None], x: Array, result: Array, *arguments: object
) -> None:
    """Calls `kernel(band, *arguments, first, start, stop)` over all of `x`.

    `result` is the array that the kernel fills, which it can also do in place.
    """

    def run(band: Array, first: int) -> None:
        parallel_for(kernel, band.size, source(band), *arguments, first, multiple=4 * LANES)

    in_clean_bands(run, x, result)
