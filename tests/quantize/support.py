"""A tiny sharded Llama, and ways to look at what was written."""

import json

import numpy as np
import safetensors

from tests.cli.support import SHARDS, matrix, save, write_index

UP, DOWN = "model.layers.0.mlp.up_proj.weight", "model.layers.1.mlp.down_proj.weight"
EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
CONFIG = {"model_type": "llama", "torch_dtype": "float32", "tie_word_embeddings": False}


def save_llama(folder, config=CONFIG, **more):
    folder.mkdir(exist_ok=True)
    first = {EMBEDDING: matrix(seed=1), UP: matrix(21, 64, seed=2)}
    second = {DOWN: matrix(16, 96, seed=3), NORM: matrix()[0], HEAD: matrix(seed=4)} | more
    save(folder / SHARDS[0], **first)
    save(folder / SHARDS[1], **second)
    write_index(folder, **dict.fromkeys(first, SHARDS[0]), **dict.fromkeys(second, SHARDS[1]))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text('{"vocabulary": "é"}', encoding="utf-8")
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def stored(path):
    """Each tensor's dtype, shape and data, as the safetensors library reads them."""
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    return {name: t for file in files for name, t in safetensors.deserialize(file.read_bytes())}


def values(tensor, dtype):
    return np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])


def config_of(folder):
    return json.loads((folder / "config.json").read_text())
