"""An adapter and its base, written with NumPy alone."""

import json

import numpy as np
from safetensors.numpy import save_file

from devtools.generate_checkpoint import generate

MODULE = "model.layers.0.mlp.down_proj"
SHAPE = 96, 200  # Neither fills its last tile.


def factors(rank=5):
    """Whole numbers over a power of two, so that they are the same everywhere."""
    sizes = {"A": (rank, SHAPE[1]), "B": (SHAPE[0], rank)}
    return {
        part: (np.arange(np.prod(size)) ** 2 % 1009 - 504).astype(np.float32).reshape(size) / 4096
        for part, size in sizes.items()
    }


def save_base(folder):
    generate(
        folder,
        1,
        SHAPE[0],
        intermediate_size=SHAPE[1],
        vocab_size=300,
        num_attention_heads=3,
        num_key_value_heads=3,
    )
    return folder


def save_adapter(folder, base, more=None, **settings):
    folder.mkdir(exist_ok=True)
    tensors = {f"{MODULE}.lora_{part}.weight": values for part, values in factors().items()}
    named = {f"base_model.model.{name}": t for name, t in (tensors | (more or {})).items()}
    save_file(named, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 5, "lora_alpha": 10, "base_model_name_or_path": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    return folder
