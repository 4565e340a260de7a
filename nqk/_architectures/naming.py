"""The several names that checkpoints have for one tensor, and the language model among them."""

import re
from collections.abc import Iterable
from typing import Any

from nqk._architectures.settings import Values

_RENAMINGS = (
    (r"^(model\.(language|text)_model|language_model\.model)\.", "model."),
    (r"^language_model\.lm_head\.", "lm_head."),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.mlp\.router(\.layer)?\.weight$", ".mlp.gate.weight"),
    (r"\.mlp\.input_linear\.weight$", ".mlp.experts.gate_up_proj"),
    (r"\.mlp\.output_linear\.weight$", ".mlp.experts.down_proj"),
    (r"(\.experts\.\w+_proj)\.weight$", r"\1"),
    (r"(\.experts\.\d+)\.w1\.", r"\1.gate_proj."),
    (r"(\.experts\.\d+)\.w2\.", r"\1.down_proj."),
    (r"(\.experts\.\d+)\.w3\.", r"\1.up_proj."),
    (r"LayerNorm\.gamma$", "LayerNorm.weight"),
    (r"LayerNorm\.beta$", "LayerNorm.bias"),
)
_RENAMERS = [(re.compile(pattern).sub, replacement) for pattern, replacement in _RENAMINGS]
_OF_LANGUAGE_MODEL = re.compile(r"(model\.)?(language|text)_model\.|lm_head\.")
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|gate|up|down)_proj")
# Their text models run only with an image's prefix, or as one half of a pair.
_NOT_WRAPPERS = ("paligemma", "colpali", "t5gemma", "t5gemma2")

COMPUTED = re.compile(r"\.(inv_freq|position_ids|masked_bias)$|(^|\.)h\.\d+\.attn\.bias$")
"""Buffers that old checkpoints hold, and that every loader computes for itself."""


def usual_name(name: str) -> str:
    """The name in a plain language model of today, with experts named as Qwen's are."""
    for rename, replacement in _RENAMERS:
        name = rename(replacement, name)
    return name


def text_config(config: Values) -> dict[str, Any] | None:
    """That of the language model inside a model that also sees or hears, if this is one."""
    inner = config.get("text_config")
    if not isinstance(inner, dict) or (outer := config.get("model_type")) in _NOT_WRAPPERS:
        return None
    shared = {name: config[name] for name in ("dtype", "torch_dtype") if config.get(name)}
    tied = {"tie_word_embeddings": True} if config.get("tie_word_embeddings") else {}
    return {"model_type": f"{outer}_text", **shared, **inner, **tied}


def is_of_language_model(name: str) -> bool:
    """For a tensor of a model that has a `text_config`."""
    return bool(_OF_LANGUAGE_MODEL.match(name))


def modules_of(names: Iterable[str]) -> list[str]:
    """The outermost modules that hold those tensors, for a message."""
    return sorted({name.removeprefix("model.").partition(".")[0] for name in names})


def experts_apart(name: str, count: int) -> list[str]:
    """The matrices that a tensor of stacked experts is made of, in order. Empty for any other."""
    if not (match := _STACKED.fullmatch(name)):
        return []
    ways = match[2].split("_")
    return [f"{match[1]}.{number}.{way}_proj.weight" for number in range(count) for way in ways]
