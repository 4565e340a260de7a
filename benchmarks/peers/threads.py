"""Sharing a serial peer's rows among as many threads as nqk uses."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import nqk
from benchmarks.case import Call

_LEAST_SHARED = 1 << 19  # under this many elements, waking a thread costs more than it saves


def by_rows(
    fill: Callable[[np.ndarray, np.ndarray], object], out: np.ndarray, x: np.ndarray, whole: int = 0
) -> Call:
    """A call that runs `fill(out, x)` on each thread's rows, and returns `out`.

    If `x` is only a part, the count of elements in the `whole` decides on the threads.
    """
    threads = nqk.get_num_threads() if (whole or x.size) >= _LEAST_SHARED else 1
    own, *others = zip(np.array_split(out, threads), np.array_split(x, threads), strict=True)
    pool = ThreadPoolExecutor(threads)

    def call() -> np.ndarray:
        futures = [pool.submit(fill, *pair) for pair in others]
        fill(*own)
        for future in futures:
            future.result()
        return out

    return call
