"""The several names that checkpoints have for one tensor, and the language model among them."""

import re
from collections.abc import Iterable
from typing import Any

from nqk._containers.gguf.families.settings import Values

_RENAMINGS = (
    # Some releases of transformers repeat the prefix each time that they save.
    (r"^(model\.)?((language|text)_model\.(model\.)?)+", "model."),
    (r"^model\.(lm_head|mtp)\.", r"\1."),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.(switch_mlp|experts\.switch_glu)\.", ".experts."),  # MLX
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
_OF_LANGUAGE_MODEL = re.compile(
    r"(?!.*\.visual\.)(model\.)?((language|text)_model|mtp|lm_head|score|classifier|v_head)\."
    r"|model\.(embed_tokens|layers|norm)\."
)
# transformers took in Phi-3's code as it was, and its configs still name their copy.
_CODE_IN_TRANSFORMERS = re.compile(r"(.*--)?(configuration|modeling)_phi3\.Phi3(Config|For\w+)")
_OTHER_TASK = re.compile(
    r"For(?!CausalLM|ConditionalGeneration|MultimodalLM|MaskedLM|PreTraining)[A-Z]"
    r"|Reward|Classifi|ValueHead|Bidirectional"
)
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
    """The config of a multimodal model's language model, or None for any other model."""
    inner = config.get("text_config")
    if not isinstance(inner, dict) or (outer := config.get("model_type")) in _NOT_WRAPPERS:
        return None
    shared = {name: config[name] for name in ("dtype", "torch_dtype") if config.get(name)}
    tied = {"tie_word_embeddings": True} if config.get("tie_word_embeddings") else {}
    return {"model_type": f"{outer}_text", **shared, **inner, **tied}


def is_of_language_model(name: str) -> bool:
    """Whether a multimodal model's tensor belongs to its language model."""
    return bool(_OF_LANGUAGE_MODEL.match(name))


def own_code(config: Values) -> Any:
    """The class in the model's own code that `auto_map` names in place of transformers', if any."""
    classes, is_phi3 = config.get("auto_map"), config.get("model_type") == "phi3"
    for auto, name in classes.items() if isinstance(classes, dict) else ():
        is_stock = is_phi3 and _CODE_IN_TRANSFORMERS.fullmatch(str(name))
        if auto.startswith(("AutoConfig", "AutoModel")) and not is_stock:
            return name
    return None


def has_other_head(config: Values) -> bool:
    """Whether `architectures` names a model that gives scores or labels, and not tokens."""
    return bool(_OTHER_TASK.search(str(config.get("architectures"))))


def modules_of(names: Iterable[str]) -> list[str]:
    """The outermost modules that hold those tensors, for a message."""
    return sorted({usual_name(name).removeprefix("model.").partition(".")[0] for name in names})


def experts_apart(name: str, count: int) -> list[str]:
    """The matrices that a tensor of stacked experts is made of, in order. Empty for any other."""
    if not (match := _STACKED.fullmatch(name)):
        return []
    ways = match[2].split("_")
    return [f"{match[1]}.{number}.{way}_proj.weight" for number in range(count) for way in ways]
