"""Reads an encoder's record backwards: from a GGUF file's keys to a config for transformers."""

from typing import Any

from nqk._containers.gguf.families.encoders import POOLINGS
from nqk._containers.gguf.families.parts import Part
from nqk._containers.gguf.families.records import FAMILIES
from nqk._containers.gguf.families.settings import SettingError, Values

_MODEL_TYPES = {"bert": "bert", "modern-bert": "modernbert", "t5encoder": "t5"}


def encoder_of(architecture: str, keys: Values, shapes: Values) -> tuple[Values, dict[str, Part]]:
    """The config, and each tensor's part. RoBERTa's file computes what BERT's does."""
    is_umt5 = "enc.blk.1.attn_rel_b.weight" in shapes  # Only its blocks each have their own.
    family = FAMILIES["umt5" if is_umt5 else _MODEL_TYPES[architecture]]
    for absent in {"embedding_length", "block_count", "attention.head_count"} - keys.keys():
        raise SettingError(f"has no {architecture}.{absent}")
    found = {name: keys[key] for key, name in family.keys.items() if key in keys}
    found["vocab_size"] = _rows(shapes, "token_embd.weight")
    found["max_position_embeddings"] = keys.get("context_length")
    if architecture == "bert":
        found["type_vocab_size"] = _rows(shapes, "token_types.weight")
        found["max_position_embeddings"] = _rows(shapes, "position_embd.weight")
    elif architecture == "t5encoder":
        found["feed_forward_proj"] = (
            "gated-gelu" if "enc.blk.0.ffn_gate.weight" in shapes else "relu"
        )
    else:
        found |= _modernbert(keys)
    own = {usual: name for name, usual in family.synonyms.items()}
    config = {
        own.get(name, name): value for name, value in found.items() if name in family.defaults
    }
    config = {name: value for name, value in config.items() if value is not None}
    s = family.settings(config)
    if "cls.output.weight" in shapes:
        s.labels = range(_rows(shapes, "cls.output.weight"))
        config |= {"architectures": ["ForSequenceClassification"], "num_labels": len(s.labels)}
    return {"model_type": family.model_type, "pad_token_id": None, **config}, family.parts(s)


def _rows(shapes: Values, name: str) -> int:
    """A file may drop an axis of length 1."""
    if name not in shapes:
        raise SettingError(f"has no tensor {name}")
    return int((1, *shapes[name])[-2])


def _modernbert(keys: Values) -> dict[str, Any]:
    """The defaults are llama.cpp's."""
    window, pattern = (keys.get(f"attention.sliding_window{end}") for end in ("", "_pattern"))
    found = {"sliding_window": None, "local_attention": window}
    if isinstance(pattern, list) and window:
        found["layer_types"] = ["sliding_attention" if on else "full_attention" for on in pattern]
    else:
        found["global_attn_every_n_layers"] = (pattern or 3) if window else 1
    is_cls = keys.get("classifier.pooling_type") == POOLINGS["cls"]
    return found | {
        "rope_theta": keys.get("rope.freq_base", 10000.0),
        "classifier_pooling": "cls" if is_cls else "mean",
        "classifier_activation": keys.get("classifier.activation", "gelu"),
    }
