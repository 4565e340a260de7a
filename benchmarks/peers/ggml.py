"""ggml's quantizer, with the rows shared among as many threads as nqk uses."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import nqk
from benchmarks.case import Call
from tests.support.llama_cpp import empty_blocks, ggml_quantize


def threaded_ggml(x: np.ndarray, format: str, importance: np.ndarray | None) -> Call:
    """Unlike nqk, it writes into a buffer that is ready."""
    threads, data = nqk.get_num_threads(), empty_blocks(x.shape, format)
    parts = zip(np.array_split(x, threads), np.array_split(data, threads), strict=True)
    own, *others = [(rows, format, importance, out) for rows, out in parts]
    pool = ThreadPoolExecutor(threads)

    def quantize() -> np.ndarray:
        futures = [pool.submit(ggml_quantize, *arguments) for arguments in others]
        ggml_quantize(*own)
        for future in futures:
            future.result()
        return data

    return quantize
