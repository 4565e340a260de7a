"""The codebook types beside `ggml_quantize_chunk` on a real model's matrices: speed and error."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import nqk
from benchmarks.cases import CODEBOOK_ERROR, TIMES_GGML_WITH_CODEBOOKS
from benchmarks.peers.ggml import threaded_ggml
from nqk._containers.gguf.imatrix import read_imatrix
from nqk._containers.gguf.model import GgufModel

Matrix = tuple[np.ndarray, np.ndarray]
"""Weights, and each column's importance."""


def some_matrices(model: Path, imatrix: Path, count: int, rows: int) -> list[Matrix]:
    entries = read_imatrix(imatrix).entries
    fitting = [t for t in GgufModel(model).tensors if t.name in entries and t.columns % 256 == 0]
    chosen = (fitting[place] for place in np.linspace(0, len(fitting) - 1, count, dtype=int))
    return [
        (t.read().reshape(-1, t.columns)[:rows].astype("f4"), entries[t.name].read(t.columns)[0])
        for t in chosen
    ]


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    began, result = perf_counter(), call()
    return perf_counter() - began, result


def compare(format: str, x: np.ndarray, importance: np.ndarray) -> list[float]:
    """Both libraries' seconds, and then their errors."""
    ours = partial(nqk.quantize, x, format, importance=importance)
    tensor = ours()
    threaded_ggml(x[:1], format, importance, x.shape[1])()  # It builds its tables.
    seconds, data = timed(threaded_ggml(x, format, importance, x.size))
    restored = map(nqk.dequantize, (tensor, nqk.BlockTensor(data, format)))
    errors = [np.sum(importance * (y - x) ** 2, dtype=float) for y in restored]
    return [statistics.median(timed(ours)[0] for _ in range(3)), seconds, *errors]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path, help="the model, in floats")
    parser.add_argument("imatrix", type=Path)
    parser.add_argument("--matrices", type=int, default=6)
    parser.add_argument("--rows", type=int, default=768, help="to take of each")
    arguments = parser.parse_args()
    matrices = some_matrices(arguments.gguf, arguments.imatrix, arguments.matrices, arguments.rows)
    weights = sum(x.size for x, _ in matrices)
    print(f"| Type | ns a weight | Times faster | Goal | Error (goal {CODEBOOK_ERROR}) | Worst |")
    print("|---" * 6 + "|")
    for format, goal in TIMES_GGML_WITH_CODEBOOKS.items():
        ours, theirs, error, peer = np.array([compare(format, *matrix) for matrix in matrices]).T
        speed = f"{1e9 * sum(ours) / weights:.1f} | {sum(theirs) / sum(ours):.1f} | {goal:g}"
        print(f"| {format} | {speed} | {np.mean(error / peer):.3f} | {max(error / peer):.3f} |")


if __name__ == "__main__":
    main()
