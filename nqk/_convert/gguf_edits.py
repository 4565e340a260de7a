"""A GGUF model as `--prune-layers` and `--override-kv` leave it. Its files are not touched."""

import copy
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from nqk._files.errors import OptionError
from nqk._files.gguf.metadata import Metadata, decoded, only_elements, value_of
from nqk._files.gguf.model import GgufModel, layer_of

Override = bool | int | float | str

_LAYOUT_KEYS = re.compile(r"general\.alignment|split\..*")
_LARGEST_FLOAT = 3.4028235e38
_TYPE_NAMES = {bool: "bool", int: "int", float: "float", str: "str", list: "a list"}
# A layer's kind follows from its number under these, or it reads another layer by number.
_BY_NUMBER = ("attention.shared_kv_layers", "embedding_length_per_layer_input")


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
        raise OptionError(f"--prune-layers: there is no layer {layer}; {model.path} has {count}")
    if not (kept := [layer for layer in range(count) if layer not in pruned]):
        raise OptionError("--prune-layers would leave no layer")
    smaller = copy.copy(model)
    names = (renamed(tensor.name, pruned) for tensor in model.tensors)
    smaller.tensors = [replace(t, name=n) for t, n in zip(model.tensors, names, strict=True) if n]
    lists = {
        key: only_elements(value, kept)
        for key, value in model.metadata.items()
        if key.startswith(f"{model.architecture}.")
        and not key.endswith(("sections", "labels"))
        and isinstance(elements := decoded(model.metadata, key), list)
        and len(elements) == count
    }
    _check_layers_may_move(model, kept, has_lists=bool(lists))
    smaller.metadata = model.metadata | lists
    smaller.metadata[f"{model.architecture}.block_count"] = value_of(len(kept))
    return smaller


def _check_layers_may_move(model: GgufModel, kept: list[int], *, has_lists: bool) -> None:
    """Without a list that describes each layer, llama.cpp knows one by its number alone."""
    parts: dict[int, set[tuple[str, tuple[int, ...]]]] = {}
    for tensor in model.tensors:
        part = tensor.name.split(".", 2)[-1], tensor.shape
        parts.setdefault(layer_of(tensor.name), set()).add(part)
    for key in filter(model.setting, (*_BY_NUMBER, "nextn_predict_layers")):
        raise OptionError(f"--prune-layers: {model.path} has layers that read others ({key})")
    for place, layer in enumerate(() if has_lists else kept):
        if parts.get(place) != parts.get(layer):
            raise OptionError(
                f"--prune-layers would make layer {layer} number {place}, where llama.cpp expects"
                " a layer of another kind"
            )


def checked_overrides(metadata: Metadata, overrides: Mapping[str, Override]) -> Metadata:
    """llama.cpp refuses a model in which a key has another type than it expects."""
    for key, value in overrides.items():
        if not key or _LAYOUT_KEYS.fullmatch(key):
            raise OptionError(f"--override-kv cannot set {key!r}")
        if type(value) not in (bool, int, float, str):
            raise TypeError(f"override_kv: {key} must be a bool, int, float or str, not {value!r}")
        if key in metadata and type(old := decoded(metadata, key)) is not type(value):
            raise OptionError(
                f"--override-kv: {key} is {_TYPE_NAMES[type(old)]} in the model, not"
                f" {_TYPE_NAMES[type(value)]}"
            )
        if isinstance(value, int) and not 0 <= value < 1 << 32:
            raise OptionError(f"--override-kv: {key} must be from 0 to 2^32 - 1, not {value}")
        if isinstance(value, float) and (math.isnan(value) or abs(value) > _LARGEST_FLOAT):
            raise OptionError(f"--override-kv: {key} must be a finite float32, not {value}")
    return {key: value_of(value) for key, value in overrides.items()}


def with_metadata(model: GgufModel, changed: Metadata) -> GgufModel:
    (edited := copy.copy(model)).metadata = model.metadata | changed
    return edited
