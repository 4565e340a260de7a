"""A model's perplexity in transformers, and in llama.cpp once nqk has written it as F32 GGUF."""

import argparse
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import nqk
from benchmarks.publish.pages import Rows, add_publish_flag, settings, table
from devtools import llama_cpp
from devtools.perplexity import CONTEXT, in_llama_cpp, in_transformers


@dataclass(frozen=True)
class Row:
    model: str
    setting: str
    transformers: float
    llama_cpp: float


def _table(rows: Sequence[Row]) -> str:
    cells = ((f"`{r.model}`", f"{r.transformers:.3f}", f"{r.llama_cpp:.3f}") for r in rows)
    return f"{table(('Model', 'transformers', 'llama.cpp'), cells)}\n\nOn {settings(rows)}."


RESULTS = Rows("perplexity", {"table": _table}, row=Row, key=lambda row: row.model)


def measure(model: str, chunks: int) -> Row:
    with tempfile.TemporaryDirectory() as scratch:
        nqk.quantize_file(model, converted := Path(scratch, "model.gguf"), "F32")
        perplexity = in_llama_cpp(converted, chunks)
    versions = f"transformers {version('transformers')} and llama.cpp {llama_cpp.version()}"
    setting = f"{chunks} chunks of {CONTEXT} tokens, with {versions}"
    return Row(model, setting, in_transformers(model, chunks), perplexity)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="folders or hub names")
    parser.add_argument("--chunks", type=int, default=4, help=f"of {CONTEXT} tokens each")
    add_publish_flag(parser)
    arguments = parser.parse_args()
    rows = [measure(model, arguments.chunks) for model in arguments.models]
    RESULTS.report(rows, arguments.publish)
