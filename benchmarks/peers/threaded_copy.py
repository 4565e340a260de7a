"""The yardstick for streaming kernels: a memory copy on as many threads as nqk uses."""

import numpy as np

from benchmarks.case import Call, Setup
from benchmarks.inputs import ready_buffer, weights
from benchmarks.peers.threads import by_rows


def _copy_bytes(out: np.ndarray, x: np.ndarray) -> None:
    np.copyto(out.view(np.uint8), x.view(np.uint8))


def copy_of(dtype: str = "float32") -> Setup:
    def setup(side: int) -> Call:
        source = weights(side, dtype)
        return by_rows(_copy_bytes, ready_buffer(side, source.dtype), source)

    return setup
