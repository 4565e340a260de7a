"""Each format's bits and error by `nqk report`, on those matrices of a model that fit them all."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from safetensors.numpy import save_file

from benchmarks.processes import weights_in_words
from benchmarks.publish.pages import Rows, add_publish_flag, paragraph, settings, table
from nqk._containers.registry import open_model
from nqk._formats import BLOCK_FORMATS

_FORMATS = (
    *("int8:row:symmetric", "uint4:32", "uint4:128", "uint3:32", "nf4:64"),
    *("float8_e4m3fn:row", "float8_e5m2:row"),
    *("float6_e2m3fn:32", "float6_e3m2fn:32", "float4_e2m1fn:32"),
    *("mxfp8", "mxfp6", "ocp_mxfp4", "nvidia_nvfp4"),
    *(format.name for format in BLOCK_FORMATS),
)
_LARGEST_BLOCK = 256


@dataclass(frozen=True)
class Row:
    format: str
    setting: str
    bits: float
    error: float


def _table(rows: Sequence[Row]) -> str:
    ranked = sorted(rows, key=lambda row: (-round(row.bits, 2), row.error))
    cells = ((f"`{row.format}`", f"{row.bits:.2f}", f"{row.error:.2%}") for row in ranked)
    text = paragraph(f"On {settings(rows)}.")
    return f"{table(('Format', 'Bits/weight', 'Error'), cells)}\n\n{text}"


RESULTS = Rows("formats", {"errors": _table}, row=Row, key=lambda row: row.format)


def measure(model: str) -> list[Row]:
    matrices = {
        tensor.name: tensor.read()
        for tensor in open_model(model).tensors
        if len(tensor.shape) == 2 and tensor.columns % _LARGEST_BLOCK == 0
    }
    with tempfile.TemporaryDirectory() as scratch:
        save_file(matrices, path := Path(scratch, "matrices.safetensors"))
        command = sys.executable, "-m", "nqk", "report", path, "--format", ",".join(_FORMATS)
        report = json.loads(subprocess.check_output([*command, "--json"]))
    setting = (
        f"the {len(matrices)} matrices of `{model}` whose rows are a multiple of {_LARGEST_BLOCK}"
        f" long, which hold {weights_in_words(report['weights'])}"
    )
    return [
        Row(format, setting, found["bits_per_weight"], found["relative_error"])
        for format, found in zip(_FORMATS, report["formats"], strict=True)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add_publish_flag(parser)
    arguments = parser.parse_args()
    RESULTS.report(measure(arguments.model), arguments.publish)
