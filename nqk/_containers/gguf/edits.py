"""A GGUF model with layers pruned or metadata overridden. Its files are not touched."""

import copy
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from nqk._containers.gguf import architectures as gguf
from nqk._containers.gguf.metadata import Metadata, decoded, only_elements, value_of
from nqk._containers.gguf.model import GgufModel, layer_of
from nqk._errors import OptionError, keyword

Override = bool | int | float | str

_LAYOUT_KEYS = re.compile(r"general\.alignment|split\..*")
_LARGEST_FLOAT = 3.4028235e38
_TYPE_NAMES = {bool: "bool", int: "int", float: "float", str: "str", list: "a list"}
_ROPE_SCALINGS = "none", "linear", "yarn", "longrope"
_MTP = "nextn_predict_layers"
# Under these, a layer reads another layer or an input by number, or is scaled by its number.
_BY_NUMBER = (
    *("attention.shared_kv_layers", "embedding_length_per_layer_input", "n_deepstack_layers"),
    *("deepstack_mapping", "rescale_every_n_layers"),
)


def renamed(name: str, pruned: Collection[int]) -> str | None:
    """A tensor's name once the layers are numbered again, or None if its layer is gone."""
    if (layer := layer_of(name)) < 0:
        return name
    number = layer - sum(gone < layer for gone in pruned)
    return None if layer in pruned else name.replace(str(layer), str(number), 1)


def without_layers(model: GgufModel, pruned: Collection[int]) -> GgufModel:
    if not pruned:
        return model
    count = model.setting("block_count") or 0
    for layer in (layer for layer in sorted(pruned) if not 0 <= layer < count):
        raise OptionError(
            f"{keyword('prune_layers')}: there is no layer {layer}; {model.path} has {count}"
        )
    # The last layers may serve only multi-token prediction, and stay last.
    kept = [layer for layer in range(count) if layer not in pruned]
    first_mtp = count - (model.setting(_MTP) or 0)
    if not (main := [layer for layer in kept if layer < first_mtp]):
        raise OptionError(f"{keyword('prune_layers')} would leave no layer")
    prefix = f"{model.architecture}."
    lists = {
        key: elements
        for key in model.metadata
        if key.startswith(prefix)
        and not key.endswith(("sections", "labels"))
        and isinstance(elements := decoded(model.metadata, key), list)
        and len(elements) == count
    }
    _check_depth_may_change(model, first_mtp, len(main))
    _check_layers_keep_kinds(model, main, lists)
    changed = {key: only_elements(model.metadata[key], kept) for key in lists}
    changed[f"{prefix}block_count"] = value_of(len(kept))
    if first_mtp < count:
        changed[prefix + _MTP] = value_of(len(kept) - len(main))
    smaller = _with_metadata(model, changed)
    names = (renamed(tensor.name, pruned) for tensor in model.tensors)
    smaller.tensors = [replace(t, name=n) for t, n in zip(model.tensors, names, strict=True) if n]
    return smaller


def _check_depth_may_change(model: GgufModel, old: int, new: int) -> None:
    name, refusal = model.architecture, f"{keyword('prune_layers')}: {model.path}"
    for key in filter(model.setting, _BY_NUMBER):
        raise OptionError(f"{refusal} has layers that depend on their numbers ({key})")
    if name in gguf.NUMBERED:
        raise OptionError(f"{refusal} is a {name}, whose layers depend on their numbers")
    if name not in gguf.RUN_BY_LLAMA_CPP:
        raise OptionError(f"{refusal} is a {name}, and nqk does not know if its layers may move")
    for depth in gguf.KNOWN_BY_DEPTH.get(name, ()):
        if (old == depth) != (new == depth):
            raise OptionError(
                f"{refusal} would go from {old} layers to {new}, and llama.cpp computes otherwise"
                f" for a {name} of {depth}"
            )


def _periods(model: GgufModel, lists: Collection[str]) -> list[int]:
    """The periods by which llama.cpp tells a layer's kind from its number."""
    name, key = model.architecture, "attention.sliding_window_pattern"
    window = gguf.WINDOW_PERIODS.get(name)
    is_optional = name in ("gemma3", "olmo2", "plamo3")
    if f"{name}.{key}" in lists or (is_optional and not model.setting("attention.sliding_window")):
        window = None
    periods = window and (model.setting(key) or window), gguf.ROPE_PERIODS.get(name)
    return [*filter(None, periods)]


def _check_layers_keep_kinds(
    model: GgufModel, kept: list[int], lists: Mapping[str, list[Any]]
) -> None:
    """llama.cpp knows a layer by its number, but for what the `lists` say of each layer."""
    parts: dict[int, set[tuple[str, tuple[int, ...]]]] = {}
    for tensor in model.tensors:
        part = tensor.name.split(".", 2)[-1], tensor.shape
        parts.setdefault(layer_of(tensor.name), set()).add(part)
    layers = range(max(kept) + 1)
    entries = [(*(own[n] for own in lists.values()),) for n in layers]
    kinds = {(entries[n], frozenset(parts.get(n, ()))) for n in layers}
    lists_tell_tensors = len(kinds) == len(set(entries))
    periods, dense = _periods(model, lists), model.setting("leading_dense_block_count") or 0
    shift = model.architecture not in gguf.ODD_BLOCK_FIRST

    def kind(n: int) -> object:
        tensors = None if lists_tell_tensors else parts.get(n)
        return tensors, n < dense, [(n + shift) % period == 0 for period in periods]

    for place, layer in enumerate(kept):
        if kind(place) != kind(layer):
            advice = f"; prune the last layers, or runs of {math.lcm(*periods)}" if periods else ""
            raise OptionError(
                f"{keyword('prune_layers')} would make layer {layer} number {place}, where"
                " llama.cpp expects"
                f" a layer of another kind{advice}"
            )


def with_overrides(model: GgufModel, overrides: Mapping[str, Override]) -> GgufModel:
    """Refuses a value with which llama.cpp would not load the model."""
    if not overrides:
        return model
    name = str(overrides.get("general.architecture", model.architecture))
    for key, value in overrides.items():
        _check_override(key, value, decoded(model.metadata, key), name)
    edited = _with_metadata(model, {key: value_of(value) for key, value in overrides.items()})
    edited.architecture = name
    if name != model.architecture and model.setting("block_count") != edited.setting("block_count"):
        raise OptionError(f"{keyword('override_kv')}: {model.path} has no settings for a {name}")
    for tensor in sorted(_tensors_that_fit(model) - _tensors_that_fit(edited)):
        raise OptionError(
            f"{keyword('override_kv')}: with these settings, {tensor} would not fit the model"
        )
    limits = {f"{name}.expert_used_count": (1, edited.setting("expert_count"))}
    if tokens := decoded(model.metadata, "tokenizer.ggml.tokens"):
        limits |= {key: (0, len(tokens) - 1) for key in overrides if key.endswith("_token_id")}
    for key, (least, most) in limits.items():
        if most and isinstance(given := overrides.get(key), int) and not least <= given <= most:
            raise OptionError(
                f"{keyword('override_kv')}: {key} must be from {least} to {most}, not {given}"
            )
    return edited


def _check_override(key: str, value: Override, old: Any, architecture: str) -> None:
    if not key or _LAYOUT_KEYS.fullmatch(key):
        raise OptionError(f"{keyword('override_kv')} cannot set {key!r}")
    if type(value) not in (bool, int, float, str):
        raise TypeError(f"override_kv: {key} must be a bool, int, float or str, not {value!r}")
    needed = gguf.key_type(architecture, key) if old is None else type(old)
    if needed and needed is not type(value):
        raise OptionError(
            f"{keyword('override_kv')}: {key} is {_TYPE_NAMES[needed]}"
            f" {'for llama.cpp' if old is None else 'in the model'}, not {_TYPE_NAMES[type(value)]}"
        )
    if isinstance(value, int) and not 0 <= value < 1 << 32:
        raise OptionError(
            f"{keyword('override_kv')}: {key} must be from 0 to 2^32 - 1, not {value}"
        )
    if isinstance(value, float) and (math.isnan(value) or abs(value) > _LARGEST_FLOAT):
        raise OptionError(f"{keyword('override_kv')}: {key} must be a finite float32, not {value}")
    if key == f"{architecture}.rope.scaling.type" and value not in _ROPE_SCALINGS:
        raise OptionError(
            f"{keyword('override_kv')}: {key} must be one of {', '.join(_ROPE_SCALINGS)}"
        )


def _tensors_that_fit(model: GgufModel) -> set[str]:
    """Those whose layer and shape agree with the settings, by the rules of a usual decoder."""
    keys = "block_count", "embedding_length", "attention.head_count", "feed_forward_length"
    count, width, heads, inner = (model.setting(key) or 0 for key in keys)
    key, value = (
        model.setting(f"attention.{what}_length") or width // (heads or 1)
        for what in ("key", "value")
    )
    shapes = {
        "token_embd.weight": (model.setting("vocab_size"), width),
        "blk.0.attn_k.weight": ((model.setting("attention.head_count_kv") or heads) * key, width),
        "blk.0.attn_output.weight": (width, heads * value),
        "blk.0.ffn_down.weight": (width, inner),
        "blk.0.ffn_gate_inp.weight": (model.setting("expert_count") or 0, width),
    }
    return {
        tensor.name
        for tensor in model.tensors
        if layer_of(tensor.name) < count
        and all(
            n in (None, m) for n, m in zip(shapes.get(tensor.name, ()), tensor.shape, strict=False)
        )
    }


def _with_metadata(model: GgufModel, changed: Metadata) -> GgufModel:
    (edited := copy.copy(model)).metadata = model.metadata | changed
    return edited
