"""Rotary position embeddings: transformers' parameters, and GGUF's keys and tables for them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nqk._containers.gguf.families.settings import Values, positive, unsupported

Tables = dict[str, NDArray[np.float32]]

DIVISORS = "rope_freqs.weight"
"""llama.cpp divides each frequency by its entry in this tensor."""
_LONGROPE = {f"{n}_factor": f"rope_factors_{n}.weight" for n in ("long", "short")}
TABLES = (DIVISORS, *_LONGROPE.values())

_ORIGINAL, _SHARE = "original_max_position_embeddings", "partial_rotary_factor"
_YARN_CONSTANTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_NEVER_TURNS = 1e30


def _section(config: Values, name: str, layers: str) -> dict[str, Any]:
    section = config.get(name) or {}
    if isinstance(section, dict) and {"full_attention", "sliding_attention"} & section.keys():
        section = section.get(layers) or {}
    elif layers != "full_attention":
        section = {}
    if not isinstance(section, dict):
        raise unsupported(name, section, "which is of the wrong type")
    given = {key: value for key, value in section.items() if value is not None}
    return {"rope_type": given["type"], **given} if "type" in given else given


def read_rope(config: Values) -> dict[str, Any]:
    """The parameters of the layers that see the whole context, from old settings and new."""
    rope = {"rope_type": "default", "rope_theta": config["rope_theta"]}
    rope |= {_SHARE: config.get(_SHARE) or 1.0, _ORIGINAL: config["max_position_embeddings"]}
    new, old = (_section(config, f"rope_{n}", "full_attention") for n in ("parameters", "scaling"))
    theta = new.get("rope_theta")
    is_flat = theta and "rope_theta" in config["rope_parameters"]
    if old and is_flat and theta != (rope | old)["rope_theta"]:
        reason = "which makes transformers drop that one's rope_theta; join them in rope_parameters"
        raise unsupported("rope_scaling beside rope_parameters", config["rope_scaling"], reason)
    rope |= new | old
    rope[_ORIGINAL] = positive(_ORIGINAL, config.get(_ORIGINAL) or rope[_ORIGINAL])
    return rope | {name: positive(name, rope[name], float) for name in ("rope_theta", _SHARE)}


def local_theta(config: Values) -> float:
    """The base of the layers that see a sliding window, which llama.cpp never scales."""
    rope = _section(config, "rope_parameters", "sliding_attention")
    if rope.get("rope_type", "default") != "default" or rope.get(_SHARE, 1) != 1:
        raise unsupported("rope_parameters.sliding_attention", rope)
    theta = rope.get("rope_theta", config["rope_local_base_freq"])
    return float(positive("rope_local_base_freq", theta, float))


def stretched_context(rope: Values, context: int) -> int:
    """A config often keeps the context that the model had before its rope was scaled."""
    if rope["rope_type"] not in ("linear", "yarn", "longrope") or "factor" not in rope:
        return context
    stretched = int(rope[_ORIGINAL] * positive("the rope's factor", rope["factor"], float))
    return int(positive("the context, with the rope's factor,", max(context, stretched)))


def _yarn_gain(factor: float, slope: float = 1) -> float:
    return 1 + 0.1 * slope * math.log(max(factor, 1))


def rope_in_gguf(rope: Values, head_size: int, context: int) -> tuple[dict[str, Any], Tables]:
    """The keys, without the architecture's prefix, and the tables."""

    def number(name: str, default: float | None = None) -> float:
        return float(positive(f"the rope's {name}", rope.get(name, default), float))

    kind, theta, original = rope["rope_type"], rope["rope_theta"], rope[_ORIGINAL]
    rotated = head_size if kind == "proportional" else int(head_size * rope[_SHARE])
    if rotated % 2 or not 0 < rotated <= head_size:
        raise unsupported("the rotated part of each head", rotated)
    keys: dict[str, Any] = {"dimension_count": rotated, "freq_base": theta}
    tables: dict[str, Any] = {}
    if kind == "linear":
        keys |= {"scaling.type": kind, "scaling.factor": number("factor")}
    elif kind == "yarn":
        for name in (n for n, usual in _YARN_CONSTANTS.items() if rope.get(n, usual) != usual):
            raise unsupported(f"the rope's {name}", rope[name])
        gain = usual_gain = _yarn_gain(factor := number("factor", context / original))
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            gain = _yarn_gain(factor, number("mscale"))
            gain /= _yarn_gain(factor, number("mscale_all_dim"))
        keys |= {"scaling.type": kind, "scaling.factor": factor}
        keys["scaling.original_context_length"] = original
        if (gain := number("attention_factor", gain)) != usual_gain:
            keys["scaling.attn_factor"] = gain / usual_gain  # llama.cpp applies the usual one too.
    elif kind == "llama3":
        low, high, factor = map(number, ("low_freq_factor", "high_freq_factor", "factor"))
        turns = [original * theta ** (-n / rotated) / math.tau for n in range(0, rotated, 2)]
        kept = np.clip((np.array(turns) - low) / max(high - low, 1e-30), 0, 1)
        tables[DIVISORS] = 1 / (kept + (1 - kept) / factor)
    elif kind == "longrope":
        stretch = max(number("factor", context / original), 1)
        gain = math.sqrt(1 + math.log(stretch) / math.log(max(original, 2)))
        keys["scaling.original_context_length"] = original
        keys["scaling.attn_factor"] = number("attention_factor", gain)
        for name, table in _LONGROPE.items():
            if not isinstance(factors := rope.get(name), list) or 2 * len(factors) != rotated:
                raise unsupported(name, factors, f"which is not a list of {rotated // 2} numbers")
            tables[table] = [positive(name, factor, float) for factor in factors]
    elif kind == "proportional":
        turning = np.arange(head_size // 2) < int(rope[_SHARE] * head_size // 2)
        tables[DIVISORS] = np.where(turning, number("factor", 1), _NEVER_TURNS)
    return (
        {f"rope.{key}": value for key, value in keys.items()},
        {name: np.array(table, np.float32) for name, table in tables.items()},
    )


def rope_from_gguf(keys: Values, tables: Tables, head_size: int) -> dict[str, Any]:
    """transformers' parameters, but for the `DIVISORS`, which it has no setting for."""

    def number(key: str, default: float) -> float:
        return float(positive(key, keys.get(key, default), float))

    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": number("rope.freq_base", 10000)}
    if (rotated := number("rope.dimension_count", head_size)) != head_size:
        rope[_SHARE] = (rotated + 0.5) / head_size  # Readers round the product down.
    kind, gain = keys.get("rope.scaling.type", "linear"), number("rope.scaling.attn_factor", 1)
    factor = number("rope.scaling.factor", number("rope.scale_linear", 1))
    original = int(number("rope.scaling.original_context_length", number("context_length", 1)))
    if tables.keys() >= set(_LONGROPE.values()):
        rope |= {"rope_type": "longrope", _ORIGINAL: original, "attention_factor": gain}
        rope |= {name: tables[table].tolist() for name, table in _LONGROPE.items()}
    elif kind != "none" and factor != 1:
        rope |= {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            rope |= {_ORIGINAL: original, "attention_factor": gain * _yarn_gain(factor)}
    return rope
