"""A GGUF model with layers pruned or metadata overridden. Its files are not touched."""

import copy
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from nqk._containers.gguf import architectures as gguf
from nqk._containers.gguf.families.vocabularies import NEEDED_TO_STRIP, PHI3, RULE_NAMES
from nqk._containers.gguf.metadata import Metadata, decoded, only_elements, value_of
from nqk._containers.gguf.model import GgufModel, layer_of
from nqk._errors import OptionError, keyword

Override = bool | int | float | str

_LAYOUT_KEYS = re.compile(r"general\.alignment|split\..*")
_LARGEST_FLOAT = 3.4028235e38
_TYPE_NAMES = {bool: "bool", int: "int", float: "float", str: "str", list: "a list"}
_ROPE_SCALINGS = "none", "linear", "yarn", "longrope"
_ADD_EOS = "tokenizer.ggml.add_eos_token"
# How each kind of tokenizer spells a line feed.
_LINE_FEEDS = {"gpt2": "\u010a", "llama": "<0x0A>", "gemma4": "<0x0A>"}
_SIZE = re.compile(
    r"ssm\.\w+(size|kernel|rank|count)|.*_length\w*(?<!context_length)|vocab_size"
    r"|.*(head_count|lora_rank|shared_kv_layers|attention_interval)\w*|expert(_shared)?_count"
)
_POSITIVE = re.compile(
    r"^(rope\.(freq_base|scaling\.factor)|attention\.\w+_epsilon|context_length|attn_logit_softc)"
)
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
        raise OptionError(f"{keyword('prune_layers')} would leave no layer; name fewer")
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
    # llama.cpp keeps a cache for each kind of attention, and fails if one has no layer.
    sliding = lists.get(f"{prefix}attention.sliding_window_pattern", [False] * count)
    recurrent = {layer_of(t.name) for t in model.tensors if re.search("ssm_|shortconv", t.name)}
    kinds = [(sliding[layer], layer in recurrent) for layer in range(first_mtp)]
    for kind in set(kinds) - {kinds[layer] for layer in main}:
        raise OptionError(
            f"{keyword('prune_layers')} must keep layer {kinds.index(kind)} or one like it:"
            " llama.cpp fails if all are of another kind"
        )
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
        raise OptionError(
            f"{refusal} has layers that depend on their numbers ({key}); leave that option out"
        )
    if name in gguf.NUMBERED:
        raise OptionError(
            f"{refusal} is a {name}, whose layers depend on their numbers; leave that option out"
        )
    if name not in gguf.RUN_BY_LLAMA_CPP:
        raise OptionError(
            f"{refusal} is a {name}, and nqk does not know if its layers may move; leave that"
            " option out"
        )
    for depth in gguf.KNOWN_BY_DEPTH.get(name, ()):
        if (old == depth) != (new == depth):
            raise OptionError(
                f"{refusal} would go from {old} layers to {new}, and llama.cpp computes otherwise"
                f" for a {name} of {depth}; prune another number of layers"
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
                f" llama.cpp expects a layer of another kind{advice}"
            )


def with_overrides(model: GgufModel, overrides: Mapping[str, Override]) -> GgufModel:
    """Refuses a value with which llama.cpp would not run the model. Mends a decoder's EOS."""
    name = str(overrides.get("general.architecture", model.architecture))
    for key, value in overrides.items():
        _check_override(key, value, decoded(model.metadata, key), name)
    edited = _with_metadata(model, {key: value_of(value) for key, value in overrides.items()})
    edited.architecture = name
    if name != model.architecture and model.setting("block_count") != edited.setting("block_count"):
        raise _bad_override(
            f"{model.path} has no settings for a {name}; leave general.architecture as it is"
        )
    changed = {k: value for k, value in overrides.items() if value != decoded(model.metadata, k)}
    if changed:
        _check_sizes(model, edited, changed)
    for key, value in changed.items():
        if fault := _tokenizer_fault(edited, key, value) or _number_fault(edited, key, value):
            raise _bad_override(f"{key} {fault}")
    if decoded(edited.metadata, _ADD_EOS) is True and _generates(edited):
        remedy = (
            f"if the model is for embeddings, set {name}.pooling_type with {keyword('override_kv')}"
        )
        if _ADD_EOS in overrides:
            raise _bad_override(f"{_ADD_EOS} makes llama.cpp's tools abort; {remedy}")
        edited.metadata[_ADD_EOS] = value_of(False)
        note = f"Turned off {_ADD_EOS}, with which llama.cpp's tools abort; {remedy}."
        edited.notes = [*model.notes, note]
    return edited


def _bad_override(cause: str) -> OptionError:
    return OptionError(f"{keyword('override_kv')}: {cause}")


def _generates(model: GgufModel) -> bool:
    """Whether it continues a prompt, and is no encoder or embedding model."""
    name = model.architecture
    is_causal = decoded(model.metadata, f"{name}.attention.causal") is not False
    is_decoder = is_causal and name in gguf.RUN_BY_LLAMA_CPP and not gguf.READS_AN_EOS.search(name)
    return is_decoder and not model.setting("pooling_type")


def _check_sizes(model: GgufModel, edited: GgufModel, changed: Collection[str]) -> None:
    """A size may change only to mend a file whose tensors it contradicts."""
    before, after = _tensors_that_fit(model), _tensors_that_fit(edited)
    for tensor in sorted(before - after):
        raise _bad_override(
            f"with these settings, {tensor} would not fit the model; leave its sizes as they are"
        )
    for key in changed if before == after else ():
        prefix, _, setting = key.partition(".")
        if prefix == model.architecture and key in model.metadata and _SIZE.fullmatch(setting):
            raise OptionError(
                f"{keyword('override_kv')} cannot change {key}, which gives tensors' shapes; leave"
                " it out"
            )


def _tokenizer_fault(model: GgufModel, key: str, value: Override) -> str | None:
    if key == "tokenizer.ggml.pre" and value not in RULE_NAMES:
        return f"must be a rule that llama.cpp knows, such as llama-bpe, not {value!r}"
    if f"{key}.".startswith("tokenizer.chat_template.") and value:
        # That module imports the gguf package, which is slow.
        from nqk._containers.gguf.from_checkpoint.chat_templates import template_fault

        fault = template_fault(str(value), is_default=key == "tokenizer.chat_template")
        return fault and f"is cut off or damaged: {fault}"
    if key == "tokenizer.ggml.model":
        tokens = decoded(model.metadata, "tokenizer.ggml.tokens") or ()
        has_merges = value == "llama" or "tokenizer.ggml.merges" in model.metadata
        if not (has_merges and _LINE_FEEDS.get(str(value)) in tokens):
            return f"cannot be {value!r}, since the model's tokens are not of that kind"
    if key == "general.name" and PHI3.search(str(value)):
        tokens = decoded(model.metadata, "tokenizer.ggml.tokens") or NEEDED_TO_STRIP
        if absent := NEEDED_TO_STRIP.difference(tokens):
            return f"says Phi-3, for which llama.cpp needs the token {min(absent)}; write Phi 3"
    return None


def _number_fault(model: GgufModel, key: str, value: Override) -> str | None:
    name = model.architecture
    if isinstance(value, str) or name not in gguf.RUN_BY_LLAMA_CPP:
        return None
    setting, experts = key.removeprefix(f"{name}."), model.setting("expert_count") or 0
    has_window = name in (*gguf.WINDOW_PERIODS, "gemma3n", "gemma4")
    if value <= 0 and (_POSITIVE.search(setting) or (has_window and key.endswith("_window"))):
        return f"must be positive, not {value}"
    has_router = any("ffn_gate_inp" in tensor.name for tensor in model.tensors)
    mtp_layers = {layer_of(tensor.name) for tensor in model.tensors if ".nextn." in tensor.name}
    limits = {
        "expert_used_count": (min(1, experts), experts),
        "expert_group_count": (0, max(experts - 1, 0)),
        "expert_count": (0, value if has_router else 0),
        _MTP: (len(mtp_layers), len(mtp_layers)),
        "pooling_type": (0, 4),
    }
    if key.endswith("_token_id") and (tokens := decoded(model.metadata, "tokenizer.ggml.tokens")):
        limits[setting] = 0, len(tokens) - 1
    if setting in ("rope.dimension_count", "rope.dimension_count_swa"):
        width, heads = model.setting("embedding_length"), model.setting("attention.head_count")
        own = model.setting("attention.key_length" + "_swa" * setting.endswith("_swa"))
        head = own or model.setting("attention.key_length") or (width or 0) // (heads or 1)
        limits[setting] = head if name in gguf.ROTATE_WHOLE_HEADS else 2, head
        if value % 2:
            return f"must be even, not {value}"
    least, most = limits.get(setting, (value, value))
    return None if least <= value <= most else f"must be from {least} to {most}, not {value}"


def _check_override(key: str, value: Override, old: Any, architecture: str) -> None:
    if not key or _LAYOUT_KEYS.fullmatch(key):
        raise OptionError(f"{keyword('override_kv')} cannot set {key!r}; leave it out")
    if type(value) not in (bool, int, float, str):
        raise TypeError(f"override_kv: {key} must be a bool, int, float or str, not {value!r}")
    needed = gguf.key_type(architecture, key) if old is None else type(old)
    if needed and needed is not type(value):
        raise _bad_override(
            f"{key} is {_TYPE_NAMES[needed]}"
            f" {'for llama.cpp' if old is None else 'in the model'}, not {_TYPE_NAMES[type(value)]}"
        )
    if isinstance(value, int) and not 0 <= value < 1 << 32:
        raise _bad_override(f"{key} must be from 0 to 2^32 - 1, not {value}")
    if isinstance(value, float) and (math.isnan(value) or abs(value) > _LARGEST_FLOAT):
        raise _bad_override(f"{key} must be a finite float32, not {value}")
    if key == f"{architecture}.rope.scaling.type" and value not in _ROPE_SCALINGS:
        raise _bad_override(f"{key} must be one of {', '.join(_ROPE_SCALINGS)}")


def _tensors_that_fit(model: GgufModel) -> set[str]:
    """Names the tensors whose layer and shape agree with the settings, for a usual decoder."""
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
