"""Checks the values in a config, or in a GGUF file's keys."""

from collections.abc import Mapping
from typing import Any

Values = Mapping[str, Any]

MAY_BE_NONE = {
    **dict.fromkeys(("num_key_value_heads", "head_dim", "sliding_window", "n_inner"), int),
    **dict.fromkeys(("num_experts", "top_k_experts", "moe_intermediate_size"), int),
    **dict.fromkeys(("num_global_key_value_heads", "hidden_size_per_layer_input"), int),
    **dict.fromkeys(("num_kv_shared_layers",), int),
    "final_logit_softcapping": float,
}
"""For each of these, 0 means the same as None. A family's record may need one all the same."""

_LIMITS = {
    1024: """num_hidden_layers n_layer n_layers num_layers num_attention_heads n_head num_heads
        num_key_value_heads num_global_key_value_heads linear_num_key_heads linear_num_value_heads
        linear_key_head_dim linear_value_head_dim linear_conv_kernel_dim""",
    4096: "head_dim d_kv global_head_dim num_experts num_local_experts n_routed_experts",
    1 << 17: "hidden_size n_embd d_model hidden_size_per_layer_input num_labels",
    1 << 20: "intermediate_size n_inner d_ff moe_intermediate_size shared_expert_intermediate_size",
    1 << 22: "vocab_size type_vocab_size",
    1 << 30: "max_position_embeddings n_positions",
}
_LARGEST = {name: limit for limit, names in _LIMITS.items() for name in names.split()}


class SettingError(ValueError):
    """An unsupported setting. The message follows a file's name: "sets x to 3, which ..."."""


def unsupported(name: str, value: object, reason: str = "which GGUF cannot hold") -> SettingError:
    return SettingError(f"sets {name} to {value!r:.60}, {reason}")


def positive(name: str, value: Any, kind: type = int) -> Any:
    """The value as a `kind` of number that GGUF's 32 bits hold."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (is_number and 0 < value < (2**31 if kind is int else 3e38) and value == kind(value)):
        raise unsupported(name, value, f"which is not a positive {'whole ' * (kind is int)}number")
    return kind(value)


def check_sizes(config: Values) -> None:
    """Refuses sizes far above any real model's, at any depth, before memory is spent on them."""
    sections = [config]
    while sections:
        for name, value in sections.pop().items():
            if isinstance(value, dict):
                sections.append(value)
            elif name in _LARGEST and isinstance(value, int | float) and value > _LARGEST[name]:
                raise unsupported(name, value, f"and the limit is {_LARGEST[name]:,}")


def checked(name: str, value: Any, default: Any, *, is_needed: bool) -> Any:
    """The value, which must be of the default's kind."""
    if name in MAY_BE_NONE:
        is_absent = value in (None, 0) and not is_needed
        return None if is_absent else positive(name, value, MAY_BE_NONE[name])
    if value is None and isinstance(default, dict | list):
        return default
    if name.endswith("_token_id") and type(value) is int and not value:
        return 0
    if type(default) in (int, float):
        return positive(name, value, type(default))
    if not (default is None or value is None or isinstance(value, type(default))):
        raise unsupported(name, value, "which is of the wrong type")
    return value
