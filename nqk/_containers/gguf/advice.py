"""Which ways to a better or smaller file are open to a model, so that no message names another."""

from nqk._containers.gguf.families.from_gguf import family_of
from nqk._containers.gguf.metadata import decoded
from nqk._containers.gguf.model import GgufModel
from nqk._errors import keyword

_LAST_TOKEN = 3
_READ_OTHER_BLOCKS = "embedding_length_per_layer_input", "attention.shared_kv_layers"


def can_calibrate(model: GgufModel) -> bool:
    is_known = family_of(model.architecture, {}) is not None
    return is_known and not any(map(model.setting, _READ_OTHER_BLOCKS))


def _has_imatrix_tool(model: GgufModel) -> bool:
    """llama-imatrix needs a decoder. It aborts at an added EOS, unless that token is pooled."""
    is_encoder = decoded(model.metadata, f"{model.architecture}.attention.causal") is False
    adds_eos = decoded(model.metadata, "tokenizer.ggml.add_eos_token") is True
    return not (is_encoder or (adds_eos and model.setting("pooling_type") != _LAST_TOKEN))


def ways_to_importance(model: GgufModel) -> str:
    """The options that would give the model's columns their importance. It may be empty."""
    ways = {"imatrix": _has_imatrix_tool(model), "calibrate": can_calibrate(model)}
    return " or ".join(keyword(name) for name, is_open in ways.items() if is_open)
