"""The peak memory of `nqk quantize` on a generated Llama of any size. Needs Linux.

The source is a sparse file: each tensor starts with seeded weights, and the rest reads as zeros.
Memory does not depend on the values. The output is real, and is deleted at once.
"""

import argparse
import math
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

from devtools.generate_checkpoint import describe_llama
from devtools.memory import peak_bytes
from nqk._containers.safetensors.header import TYPE_OF_DTYPE, Entry
from nqk._containers.safetensors.writer import make_header

_SEEDED_WEIGHTS = 1 << 20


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--width", type=int, default=16384)
    parser.add_argument("--format", default="int4")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source, destination = Path(scratch, "source"), Path(scratch, "quantized")
        sizes = write_sparse(source, arguments.layers, arguments.width)
        # The embedding is the largest tensor, so it must go through the kernels too.
        include = () if "float" in arguments.format else ("--include", "embed_tokens")
        peak = peak_bytes(source, destination, "--format", arguments.format, *include)
    print(f"{sum(sizes):,} weights, {max(sizes):,} in the largest tensor: {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
