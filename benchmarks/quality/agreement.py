"""The KL divergence of some presets by `nqk compare`, beside that by `llama-perplexity`."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import nqk
from benchmarks.publish.pages import Rows, add_publish_flag, settings, table
from benchmarks.quality.runs import Runs
from benchmarks.quality.texts import python_manual
from devtools import llama_cpp
from nqk._calibration.settings import CONTEXT

_PRESETS = "Q8_0", "Q4_K_M", "Q3_K_M", "IQ2_M"


@dataclass(frozen=True)
class Row:
    model: str
    preset: str
    setting: str
    ours: float
    peer: float


def _table(rows: Sequence[Row]) -> str:
    heads = "Model", "Preset", "`nqk compare`", "`llama-perplexity`"
    cells = ((row.model, row.preset, f"{row.ours:.4f}", f"{row.peer:.4f}") for row in rows)
    return f"{table(heads, cells)}\n\nOn {settings(rows)}."


RESULTS = Rows("agreement", {"table": _table}, row=Row, key=lambda row: (row.model, row.preset))


def measure(model: Path, name: str, chunks: int, folder: Path) -> Iterator[Row]:
    (text := folder / "manual.txt").write_text(python_manual(), encoding="utf-8")
    runs = Runs(folder, model, nqk.get_num_threads(), chunks, CONTEXT, chunks)
    guide = "--imatrix", runs.imatrix(text)[0]
    files = [runs.ours(f"{preset}.gguf", "--format", preset, *guide)[0] for preset in _PRESETS]
    options = "--text", text, "--chunks", chunks, "--json"
    command = sys.executable, "-m", "nqk", "compare", model, *files, *options
    results = json.loads(subprocess.check_output([*map(str, command)]))
    setting = f"{chunks} chunks of Python's manual, with llama.cpp {llama_cpp.version()}"
    for preset, file, result in zip(_PRESETS, files, results, strict=True):
        yield Row(name, preset, setting, result["kl_divergence"], runs.divergence(file, text))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path, help="the model, in BF16 or F16")
    parser.add_argument("--name", help="the model's, in the table (default: its file's)")
    parser.add_argument("--chunks", type=int, default=2, help=f"of {CONTEXT} tokens each")
    add_publish_flag(parser)
    arguments = parser.parse_args()
    name = arguments.name or arguments.gguf.stem
    with tempfile.TemporaryDirectory() as scratch:
        rows = list(measure(arguments.gguf, name, arguments.chunks, Path(scratch)))
    RESULTS.report(rows, arguments.publish)


if __name__ == "__main__":
    main()
