"""Writes a small Llama of seeded, heavy-tailed weights, for `make demo` with no network."""

import argparse
import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file


def write_tokenizer(folder: Path, size: int) -> None:
    """Byte-level BPE of `size` tokens, whose merges mean nothing. The last token ends a text."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    words = [*map(chr, visible), *map(chr, range(256, 512 - len(visible)))]
    merges = [[words[n // 256], words[n % 256]] for n in range(min(size - 257, 256 * 256))]
    merges += [["".join(merges[n // 256]), words[n % 256]] for n in range(size - 257 - len(merges))]
    vocabulary = {word: id for id, word in enumerate([*words, *map("".join, merges)])}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    tokenizer = {
        "added_tokens": [{"id": size - 1, "content": "<|endoftext|>", "special": True, **flags}],
        **dict.fromkeys(("pre_tokenizer", "decoder"), step),
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }
    text = json.dumps(tokenizer, ensure_ascii=False, indent=2)
    (folder / "tokenizer.json").write_text(text, encoding="utf-8")
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}', "utf-8")


def describe_llama(
    folder: Path, layers: int, width: int, **changes: int
) -> dict[str, tuple[int, ...]]:
    """Writes a config and a tokenizer, and returns the tensors' shapes. Experts make a Mixtral."""
    experts = changes.get("num_local_experts", 0)
    config = {
        "model_type": "mixtral" if experts else "llama",
        "dtype": "bfloat16",
        "vocab_size": 8 * width,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    } | changes
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    write_tokenizer(folder, tokens := config["vocab_size"])
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    block = {f"self_attn.{part}_proj": (keys if part in "kv" else width, width) for part in "qkvo"}
    inner = config["intermediate_size"]
    for network in [f"mlp.experts.{number}" for number in range(experts)] or ["mlp"]:
        block |= {f"{network}.{part}_proj": (inner, width) for part in ("gate", "up")}
        block[f"{network}.down_proj"] = (width, inner)
    block |= {"mlp.gate": (experts, width)} if experts else {}
    block |= {f"{part}_layernorm": (width,) for part in ("input", "post_attention")}
    shapes = {"model.embed_tokens": (tokens, width), "model.norm": (width,)}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head": (tokens, width)}
    for layer in range(layers):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def generate(folder: Path, layers: int = 2, width: int = 512, **changes: int) -> None:
    rng = np.random.default_rng(0)
    tensors = {
        name: (0.02 * rng.standard_t(rng.uniform(4, 12), shape)).astype(ml_dtypes.bfloat16)
        for name, shape in describe_llama(folder, layers, width, **changes).items()
    }
    save_file(tensors, folder / "model.safetensors")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    generate(parser.parse_args().folder)
