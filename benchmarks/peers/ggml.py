"""ggml's quantizer, with the rows shared among as many threads as nqk uses."""

import numpy as np

from benchmarks.case import Call
from benchmarks.peers.threads import by_rows
from devtools.llama_cpp import empty_blocks, ggml_quantize


def threaded_ggml(x: np.ndarray, format: str, importance: np.ndarray | None, whole: int) -> Call:
    """Unlike nqk, it writes into a buffer that is ready. `x` is part of `whole` weights."""
    data = empty_blocks(x.shape, format)
    ggml_quantize(x[:1], format, importance, data[:1])  # The first call may build tables.
    return by_rows(lambda out, rows: ggml_quantize(rows, format, importance, out), data, x, whole)
