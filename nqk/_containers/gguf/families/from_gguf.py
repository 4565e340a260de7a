"""Reads a family's record backwards: from a GGUF file's keys to a config for transformers."""

from typing import Any

import numpy as np

from nqk._containers.gguf.families.family import Family
from nqk._containers.gguf.families.records import FAMILIES
from nqk._containers.gguf.families.rope import DIVISORS, Tables, rope_from_gguf
from nqk._containers.gguf.families.settings import (
    MAY_BE_NONE,
    SettingError,
    Values,
    positive,
    unsupported,
)

DECODERS = [f for f in FAMILIES.values() if f.is_decoder]

# Where a family does not write these, they change nothing that llama.cpp predicts, or the rope
# has taken them in.
_WITHOUT_EFFECT = """
    attention.layer_norm_epsilon attention.sliding_window expert_used_count pooling_type
    feed_forward_length rope.scaling.finetuned rope.scaling.original_context_length
    rope.scaling.type rope.scaling.factor rope.scale_linear tensor_data_layout
    classifier.output_labels
"""
_NEUTRAL = {
    "attention.causal": True,
    "rope.scaling.attn_factor": 1,
    **dict.fromkeys(("expert_count", "expert_feed_forward_length", "nextn_predict_layers"), 0),
    **dict.fromkeys(("expert_group_count", "expert_group_used_count"), 0),
}
_BIASES = {"attention_bias": "blk.0.attn_output.bias", "mlp_bias": "blk.0.ffn_down.bias"}


def family_of(architecture: str, keys: Values) -> Family | None:
    """The first that fits. Llama and Mixtral differ only in having experts."""
    named = [family for family in DECODERS if family.architecture == architecture]
    has_experts = bool(keys.get("expert_count"))
    return min(named, key=lambda f: ("expert_count" in f.keys) != has_experts, default=None)


def config_of(family: Family, keys: Values, shapes: Values, tables: Tables) -> dict[str, Any]:
    """Raises SettingError unless llama.cpp and transformers would compute the same."""
    if keys.get("nextn_predict_layers"):  # These blocks come last, and only draft tokens.
        count, mtp = (positive(k, keys.get(k)) for k in ("block_count", "nextn_predict_layers"))
        keys = {**keys, "block_count": count - mtp, "nextn_predict_layers": 0}
    given = _as_llama_cpp_reads(family, keys, shapes)
    found = {name: given.get(key) for key, name in family.keys.items()}
    for key, name in family.keys.items():
        if key not in given and name not in MAY_BE_NONE:
            raise SettingError(f"has no {family.architecture}.{key}")
    found |= {name: tensor in shapes for name, tensor in _BIASES.items()}
    found["tie_word_embeddings"] = "output.weight" not in shapes
    if family.ropes:
        found["rope_parameters"] = _rope(family, given, tables)
    found |= family.restore(found, shapes)
    if "partial_rotary_factor" in family.defaults:
        found["partial_rotary_factor"] = 1.0
    wanted = {*family.defaults, "rope_parameters", "vocab_size_per_layer_input"}
    config = {name: value for name, value in found.items() if name in wanted}
    allowed = family.allowed(family.settings(config))
    config |= {name: values[0] for name, values in allowed.items() if name in family.defaults}
    _check_round_trip(family, config, keys, tables)
    return config | {own: config[usual] for own, usual in family.synonyms.items()}


def _as_llama_cpp_reads(family: Family, keys: Values, shapes: Values) -> dict[str, Any]:
    if "token_embd.weight" not in shapes:
        raise SettingError("has no tensor token_embd.weight")
    width, heads = (positive(k, keys.get(k)) for k in ("embedding_length", "attention.head_count"))
    usual = dict.fromkeys(("attention.key_length", "attention.value_length"), width // heads)
    usual |= {"rope.freq_base_swa": 10000.0, "full_attention_interval": 4}
    if family.architecture in ("gemma2", "gemma4"):
        usual["final_logit_softcapping"] = 30.0
    return usual | {**keys, "vocab_size": (*shapes["token_embd.weight"], 1)[0]}


def _rope(family: Family, keys: Values, tables: Tables) -> dict[str, Any]:
    size = positive("attention.key_length", keys["attention.key_length"])
    rope = rope_from_gguf(keys, tables, size)
    if "proportional" in family.ropes and DIVISORS in tables:
        turning = np.count_nonzero(tables[DIVISORS] == 1)
        rope |= {"rope_type": "proportional", "partial_rotary_factor": (2 * turning + 0.5) / size}
    if "rope.freq_base_swa" not in family.keys:
        return rope
    local = {"rope_type": "default", "rope_theta": keys["rope.freq_base_swa"]}
    return {"full_attention": rope, "sliding_attention": local}


def _is_same(one: Any, other: Any) -> bool:
    try:
        return bool(one == other or np.allclose(one, other, rtol=1e-6, atol=0))
    except (TypeError, ValueError):
        return False


def _check_round_trip(family: Family, config: Values, keys: Values, tables: Tables) -> None:
    """A key that the config does not give back may change what llama.cpp computes."""
    written, own_tables = family.in_gguf(family.settings(config))
    for key, value in keys.items():
        is_idle = key == "vocab_size" or (key not in written and key in _WITHOUT_EFFECT.split())
        if not (is_idle or _is_same(value, written.get(key, _NEUTRAL.get(key)))):
            raise unsupported(f"{family.architecture}.{key}", value, "which nqk cannot run")
    for name, table in tables.items():
        is_free = name == DIVISORS and "llama3" in family.ropes
        if not (is_free or np.array_equal(table, own_tables.get(name, ()))):
            raise SettingError(f"has a rope table, {name}, which nqk cannot run")
