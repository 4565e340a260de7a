"""The codebook types' error beside that of `ggml_quantize_chunk`, on a real model's matrices.

The error is squared, and weighted by an importance matrix from the sample text.
"""

import argparse
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import numpy as np

import nqk
from benchmarks.peers.ggml import threaded_ggml
from benchmarks.publish.pages import Rows, add_publish_flag, paragraph, settings, table
from benchmarks.quality.runs import Runs
from devtools import SAMPLE_TEXT, llama_cpp
from nqk._containers.gguf.imatrix import read_imatrix
from nqk._containers.gguf.model import GgufModel
from nqk._formats import BLOCK_FORMATS

_CHUNKS, _CONTEXT = 4, 256

Matrix = tuple[np.ndarray, np.ndarray]
"""Weights, and each column's importance."""


@dataclass(frozen=True)
class Row:
    format: str
    setting: str
    ratios: list[float]
    """For each matrix, nqk's error over ggml's."""


def _table(rows: Sequence[Row]) -> str:
    heads = "Format", "Squared error over ggml's: mean", "Worst matrix"
    cells = ((f"`{r.format}`", f"{mean(r.ratios):.2f}", f"{max(r.ratios):.2f}") for r in rows)
    return f"{table(heads, cells)}\n\n{paragraph(f'On {settings(rows)}.')}"


RESULTS = Rows("codebooks", {"errors": _table}, row=Row, key=lambda row: row.format)


def some_matrices(model: Path, imatrix: Path, count: int, rows: int) -> list[Matrix]:
    entries = read_imatrix(imatrix).entries
    fitting = [t for t in GgufModel(model).tensors if t.name in entries and t.columns % 256 == 0]
    chosen = (fitting[place] for place in np.linspace(0, len(fitting) - 1, count, dtype=int))
    return [
        (t.read().reshape(-1, t.columns)[:rows].astype("f4"), entries[t.name].read(t.columns)[0])
        for t in chosen
    ]


def error_ratio(format: str, x: np.ndarray, importance: np.ndarray) -> float:
    tensors = (
        nqk.quantize(x, format, importance=importance),
        nqk.BlockTensor(threaded_ggml(x, format, importance, x.size)(), format),
    )
    ours, theirs = (np.sum(importance * (nqk.dequantize(q) - x) ** 2, dtype=float) for q in tensors)
    return float(ours / theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path, help="the model, in floats")
    parser.add_argument("--name", help="the model's, in the table (default: its file's)")
    parser.add_argument("--matrices", type=int, default=6)
    parser.add_argument("--rows", type=int, default=256, help="to take of each")
    add_publish_flag(parser)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runs = Runs(Path(scratch), arguments.gguf, nqk.get_num_threads(), _CHUNKS, _CONTEXT, 0)
        imatrix, _ = runs.imatrix(SAMPLE_TEXT)
        matrices = some_matrices(arguments.gguf, imatrix, arguments.matrices, arguments.rows)
    setting = (
        f"the first {arguments.rows} rows of {len(matrices)} matrices of"
        f" {arguments.name or arguments.gguf.stem}, beside llama.cpp {llama_cpp.version()}"
    )
    formats = (format.name for format in BLOCK_FORMATS if not format.equals_ggml)
    rows = [Row(f, setting, [error_ratio(f, *matrix) for matrix in matrices]) for f in formats]
    RESULTS.report(rows, arguments.publish)


if __name__ == "__main__":
    main()
