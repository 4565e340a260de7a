"""Writes a small checkpoint of seeded, heavy-tailed weights, for `make demo` with no network."""

import argparse
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file


def generate(path: Path, layers: int = 4, width: int = 512) -> None:
    rng = np.random.default_rng(0)
    shapes = {"embedding.weight": (8 * width, width)}
    for layer in range(layers):
        shapes[f"layers.{layer}.norm.weight"] = (width,)
        shapes[f"layers.{layer}.attention.weight"] = (width, width)
        shapes[f"layers.{layer}.mlp.up.weight"] = (4 * width, width)
        shapes[f"layers.{layer}.mlp.down.weight"] = (width, 4 * width)
    tensors = {
        name: (0.02 * rng.standard_t(rng.uniform(4, 12), shape)).astype(ml_dtypes.bfloat16)
        for name, shape in shapes.items()
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    generate(parser.parse_args().path)
