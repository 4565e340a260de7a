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


def change_json(path, **changes):
    old = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(old | changes), encoding="utf-8")


def contents(folder):
    files = (path for path in folder.rglob("*") if not path.is_dir())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def add_files(folder, *names):
    """Each holds its own name, unless it is a safetensors file or a config."""
    for name in names:
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            save(path, **{name.replace("/", "."): matrix()})
        else:
            path.write_text(json.dumps({"name": name}))
    return folder


def save_blocks(folder, config=CONFIG, rename=str, without="", blocks=3, dtype="float32"):
    """A Llama with every matrix, in one file, but for those whose names hold `without`."""
    layers = [f"self_attn.{x}_proj" for x in "qkvo"] + [
        f"mlp.{x}_proj" for x in ("gate", "up", "down")
    ]
    names = [f"model.layers.{n}.{layer}.weight" for n in range(blocks) for layer in layers]
    tensors = {
        rename(name): matrix(16, 64, seed).astype(dtype)
        for seed, name in enumerate([EMBEDDING, HEAD, *names])
        if not (without and without in name)
    }
    folder.mkdir(exist_ok=True)
    save(folder / "model.safetensors", **tensors)
    described = {"num_hidden_layers": blocks, "architectures": ["LlamaForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(described | config))
    return folder


def stored(path):
    """Each tensor's dtype, shape and data, as the safetensors library reads them."""
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    return {name: t for file in files for name, t in safetensors.deserialize(file.read_bytes())}


def values(tensor, dtype):
    return np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])


def config_of(folder):
    return json.loads((folder / "config.json").read_text())
