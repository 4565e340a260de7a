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
"""For each of these, 0 means the same as None."""


class SettingError(ValueError):
    """Its message follows the name of the config or file: "sets x to 3, which ..."."""


def unheld(name: str, value: object, reason: str = "which GGUF cannot hold") -> SettingError:
    return SettingError(f"sets {name} to {value!r:.60}, {reason}")


def positive(name: str, value: Any, kind: type = int) -> Any:
    """The value as a `kind` of number that GGUF's 32 bits hold."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (is_number and 0 < value < (2**31 if kind is int else 3e38) and value == kind(value)):
        raise unheld(name, value, f"which is not a positive {'whole ' * (kind is int)}number")
    return kind(value)


def checked(name: str, value: Any, default: Any) -> Any:
    """The value, which must be of the default's kind."""
    if name in MAY_BE_NONE:
        return None if value in (None, 0) else positive(name, value, MAY_BE_NONE[name])
    if type(default) in (int, float):
        return positive(name, value, type(default))
    if not (default is None or value is None or isinstance(value, type(default))):
        raise unheld(name, value, "which is of the wrong type")
    return value
