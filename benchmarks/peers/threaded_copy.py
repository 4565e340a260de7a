"""The yardstick for streaming kernels: a memory copy on as many threads as nqk uses."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import nqk
from benchmarks.case import Call, Setup
from benchmarks.inputs import ready_buffer, weights


def copy_of(dtype: str = "float32") -> Setup:
    def setup(side: int) -> Call:
        source, threads = weights(side, dtype), nqk.get_num_threads()
        target = ready_buffer(side, source.dtype)
        parts = [np.array_split(array.view(np.uint8), threads) for array in (target, source)]
        own, *others = zip(*parts, strict=True)
        pool = ThreadPoolExecutor(threads)

        def copy() -> np.ndarray:
            futures = [pool.submit(np.copyto, *pair) for pair in others]
            np.copyto(*own)
            for future in futures:
                future.result()
            return target

        return copy

    return setup
