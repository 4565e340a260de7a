"""Reads a model's config.json, and says in it how the new checkpoint is to be loaded."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from nqk._files.errors import CheckpointError
from nqk._files.json_file import read_json
from nqk._files.recipes import ROW
from nqk._files.safetensors.architectures import MIXTURES, MODEL_TYPES, RESTORED_ON_LOADING
from nqk._files.safetensors.scheme import CASTS, Scheme
from nqk._files.safetensors.selection import is_block_layer
from nqk._files.tensors import StoredTensor

Config = dict[str, Any]
CONFIG = "config.json"

_DTYPE_KEYS = ("dtype", "torch_dtype")
_HELD_EXACTLY = {"bfloat16": ("bfloat16",), "float16": ("float16",), "float32": CASTS}
_BASE_PREFIXES = ("model", "transformer", "bert", "roberta")
_CAST_ADVICE = "a cast such as --format bfloat16 works on any checkpoint"


def read_any_config(folder: Path) -> Config | None:
    path = folder / CONFIG
    if not path.is_file():
        return None
    config = read_json(path)
    if not isinstance(config, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return config


def read_config(folder: Path) -> Config | None:
    """Of a model that is not quantized yet."""
    path, config = folder / CONFIG, read_any_config(folder)
    if config and (config.get("quantization_config") or config.get("compression_config")):
        raise CheckpointError(f"{path} says that the model is quantized already; use the original")
    return config


def check_loadable(config: Config | None, folder: Path, scheme: Scheme) -> Config:
    if config is None:
        raise CheckpointError(
            f"{folder / CONFIG} is missing, and no loader reads a quantized checkpoint without it;"
            f" {_CAST_ADVICE}"
        )
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise CheckpointError(f"{folder / CONFIG} names no model_type; {_CAST_ADVICE}")
    if model_type not in MODEL_TYPES:
        raise CheckpointError(
            f"nqk does not know which layers transformers can load quantized in a {model_type!r}"
            f" model (see `nqk quantize --help`); {_CAST_ADVICE}"
        )
    loads_experts = scheme.symmetric if scheme.is_integer else scheme.block == ROW
    if model_type in MIXTURES and not loads_experts:
        option = "--symmetric" if scheme.is_integer else "--block row"
        raise CheckpointError(
            f"transformers cannot load a {model_type} model's experts as {scheme}; pass {option}"
        )
    return config


def scale_dtype(config: Config, tensor: StoredTensor) -> str:
    """The type that the model is loaded in, since the loader rounds the scales to it."""
    own = tensor.dtype and tensor.dtype.name
    named = [config.get(key) for key in _DTYPE_KEYS]
    return next((str(name) for name in (*named, own) if name in CASTS[:2]), "float32")


def must_restore(config: Config, quantized: Iterable[StoredTensor]) -> bool:
    """Whether some quantized matrix is more than a Linear layer's own weight."""
    own_head = "lm_head.weight" if config.get("tie_word_embeddings") is False else None
    return config["model_type"] in RESTORED_ON_LOADING or not all(
        is_block_layer(tensor.name) or tensor.name == own_head for tensor in quantized
    )


def would_round(dtype: str, tensor: StoredTensor) -> bool:
    """transformers loads floats in the config's type, whatever they are stored as."""
    own = tensor.dtype
    return own is not None and tensor.size > 0 and own.name not in _HELD_EXACTLY[dtype]


def with_dtype(config: Config, dtype: str) -> Config:
    """A model of several parts has a config, with a type, for each."""
    changed = dict(config)
    for key, value in config.items():
        if key in _DTYPE_KEYS:
            changed[key] = dtype
        elif key.endswith("_config") and isinstance(value, dict):
            changed[key] = with_dtype(value, dtype)
    return changed


def with_quantization(
    config: Config, scheme: Scheme, quantized: Sequence[StoredTensor], kept: Sequence[StoredTensor]
) -> Config:
    layout = "pack-quantized" if scheme.is_integer else "naive-quantized"
    weights = {
        "type": "int" if scheme.is_integer else "float",
        "num_bits": scheme.bits,
        "symmetric": scheme.symmetric,
        "strategy": "channel" if scheme.block == ROW else "group",
        "group_size": None if scheme.block == ROW else scheme.block,
        "dynamic": False,
    }
    prefixes = (*_BASE_PREFIXES, config["model_type"])
    # By name and not by class: a loader may add Linear layers, such as a new head, of its own.
    group = {"targets": _module_patterns(quantized, prefixes), "format": layout, "weights": weights}
    ignore = _module_patterns([t for t in kept if len(t.shape) == 2], prefixes)
    if all(tensor.name != "lm_head.weight" for tensor in quantized):
        ignore.append("lm_head")  # A tied head is in the model, but not in the file.
    section: Config = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layout,
        "config_groups": {"group_0": group},
        "ignore": ignore,
    }
    if must_restore(config, quantized):
        section["dequantize"] = True
    return config | {"quantization_config": section}


def _module_patterns(tensors: Iterable[StoredTensor], prefixes: Sequence[str]) -> list[str]:
    """One for each layer of a block. They match with or without the prefix that a head adds."""
    blocks: dict[tuple[str, str], list[str]] = {}
    for tensor in tensors:
        if (module := tensor.name.removesuffix(".weight")) == tensor.name:
            continue
        first, _, rest = module.partition(".")
        before, *numbered = re.split(
            r"(?<=\.)(\d+)(?=\.)", rest if rest and first in prefixes else module, maxsplit=1
        )
        number, after = numbered or ("", "")
        blocks.setdefault((before, after), []).append(number)
    return [
        rf"re:(\w+\.)?{re.escape(before)}{_any_of(numbers)}{re.escape(after)}$"
        for (before, after), numbers in sorted(blocks.items())
    ]


def _any_of(numbers: list[str]) -> str:
    return f"({'|'.join(sorted(numbers, key=int))})" if all(numbers) else ""
