"""The peak memory of `nqk quantize` on a generated checkpoint of any size. Needs Linux.

The source is a sparse file: each tensor starts with seeded weights, and the rest reads as zeros.
Memory does not depend on the values. The output is real, and is deleted at once.
"""

import argparse
import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

from benchmarks.processes import weights_in_words
from benchmarks.publish.pages import Rows, add_publish_flag, paragraph
from benchmarks.saved import setting_here
from devtools.generate_checkpoint import describe_llama
from devtools.memory import peak_bytes
from nqk._containers.safetensors.header import TYPE_OF_DTYPE, Entry
from nqk._containers.safetensors.writer import make_header

_SEEDED_WEIGHTS = 1 << 20
_MIXTRAL = {"intermediate_size": 14336, "vocab_size": 262_144, "num_local_experts": 8}


@dataclass(frozen=True)
class Row:
    container: str
    format: str
    model: str
    setting: str
    weights: int
    largest_tensor: int
    peak_bytes: int


def _sentence(container: str, rows: Sequence[Row]) -> str:
    return "".join(
        paragraph(
            f"Writing {row.format} from a generated {row.model} of {weights_in_words(row.weights)},"
            f" with {weights_in_words(row.largest_tensor)} in one tensor, peaks at"
            f" {row.peak_bytes / 1e6:.0f} MB of resident memory, on {row.setting}."
        )
        for row in rows
        if row.container == container
    )


_SECTIONS = {container: partial(_sentence, container) for container in ("safetensors", "gguf")}
RESULTS = Rows("memory", _SECTIONS, row=Row, key=lambda row: row.container)


def write_sparse(folder: Path, layers: int, width: int, **changes: int) -> list[int]:
    """Returns the number of weights in each tensor."""
    shapes = describe_llama(folder, layers, width, **changes)
    entries = [Entry(name, TYPE_OF_DTYPE["bfloat16"], shape) for name, shape in shapes.items()]
    weights = np.random.default_rng(0).normal(0, 0.02, _SEEDED_WEIGHTS).astype(ml_dtypes.bfloat16)
    with (folder / "model.safetensors").open("wb") as file:
        head, ranges = make_header(entries, {})
        file.truncate(file.write(head) + sum(entry.nbytes for entry in entries))
        for name, shape in shapes.items():
            file.seek(ranges[name].start)
            file.write(weights[: math.prod(shape)].tobytes())
    return [math.prod(shape) for shape in shapes.values()]


def measure(layers: int, width: int, format: str, is_gguf: bool) -> Row:
    container, model = ("gguf", "Mixtral") if is_gguf else ("safetensors", "Llama")
    # The embedding is the largest tensor, so it must go through the kernels too.
    include = () if is_gguf or "float" in format else ("--include", "embed_tokens")
    # Compiling takes memory too, so a small model fills the kernel cache first.
    for shape in ((1, 256), (layers, width)):
        with tempfile.TemporaryDirectory() as scratch:
            source, output = Path(scratch, "in"), Path(scratch, "out.gguf" if is_gguf else "out")
            sizes = write_sparse(source, *shape, **(_MIXTRAL if is_gguf else {}))
            peak = peak_bytes(source, output, "--format", format, *include)
    return Row(container, format, model, setting_here(None).text, sum(sizes), max(sizes), peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--width", type=int, default=16384)
    parser.add_argument("--format", default="int4")
    parser.add_argument("--gguf", action="store_true", help="write GGUF, and from a Mixtral")
    add_publish_flag(parser)
    arguments = parser.parse_args()
    row = measure(arguments.layers, arguments.width, arguments.format, arguments.gguf)
    RESULTS.report([row], arguments.publish)


if __name__ == "__main__":
    main()
