"""Writes a small Llama of seeded, heavy-tailed weights, for `make demo` with no network."""

import argparse
import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file


def describe_llama(folder: Path, layers: int, width: int) -> dict[str, tuple[int, ...]]:
    """Writes the config, and returns the shape of each tensor."""
    config = {
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": 8 * width,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 8,
        "tie_word_embeddings": True,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    block = {f"self_attn.{part}_proj": (width, width) for part in "qkvo"}
    block |= {f"mlp.{part}_proj": (4 * width, width) for part in ("gate", "up")}
    block["mlp.down_proj"] = (width, 4 * width)
    block |= {f"{part}_layernorm": (width,) for part in ("input", "post_attention")}
    shapes = {"embed_tokens": (8 * width, width), "norm": (width,)}
    for layer in range(layers):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in block.items()}
    return {f"model.{name}.weight": shape for name, shape in shapes.items()}


def generate(folder: Path, layers: int = 2, width: int = 512) -> None:
    rng = np.random.default_rng(0)
    tensors = {
        name: (0.02 * rng.standard_t(rng.uniform(4, 12), shape)).astype(ml_dtypes.bfloat16)
        for name, shape in describe_llama(folder, layers, width).items()
    }
    save_file(tensors, folder / "model.safetensors")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    generate(parser.parse_args().folder)
