"""Compares a checkpoint with the model that transformers builds from its config, with no weights.

It runs in the converter's process.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
import transformers

from nqk._containers.gguf.families import naming
from nqk._containers.gguf.families.settings import check_sizes
from nqk._errors import some_of
from nqk._model.tensors import StoredTensor

_BLOCK = re.compile(r".*?\.\d+\.")


def misfits(
    config: dict[str, Any], tensors: Sequence[StoredTensor], used: Collection[str]
) -> list[str] | None:
    """Each as the end of a sentence about the checkpoint. None if transformers cannot tell.

    Only the tensors in `used`, and their layers and blocks, count.
    """
    try:
        model, namings = _built(config)
    except Exception:  # It lacks the model, or a package that the model needs.
        return None

    def key(name: str) -> str:
        return naming.usual_name(name).removeprefix(f"{model.base_model_prefix}.")

    stored = {key(t.name): t for t in tensors if not naming.COMPUTED.search(t.name)}
    choices = [{key(name): tuple(t.shape) for name, t in own.items()} for own in namings]
    expected = max(choices, key=lambda own: len(own.keys() & stored.keys()))
    counted = {*map(key, used)} & expected.keys() & stored.keys()
    found = [
        f"has {tensor.name} of the shape {tensor.shape}, and its config calls for {expected[name]}"
        for name, tensor in stored.items()
        if name in counted and not _fits(tensor, expected[name])
    ]
    if absent := sorted(_absent(expected, stored, counted) - {*map(key, _optional(model))}):
        found.append(f"lacks {some_of(absent)}, which its config calls for")
    # The model's own code may differ from transformers' class of the same name.
    return None if not counted or (found and naming.own_code(config)) else found


def _built(settings: dict[str, Any]) -> tuple[Any, list[dict[str, Any]]]:
    """The model, and its tensors as it would save them and as it holds them."""
    from transformers.core_model_loading import revert_weight_conversion

    check_sizes(settings)
    kind = transformers.CONFIG_MAPPING[settings["model_type"]]
    config = kind.from_dict({k: v for k, v in settings.items() if k != "quantization_config"})
    build = getattr(transformers, settings["architectures"][0])
    if build.config_class is not kind:
        raise TypeError
    with torch.device("meta"):
        model = build._from_config(config, attn_implementation="eager")
        return model, [revert_weight_conversion(model, model.state_dict()), model.state_dict()]


def _fits(tensor: StoredTensor, shape: tuple[int, ...]) -> bool:
    """Some loaders transpose or squeeze a weight, and integers may be packed."""
    if not (tensor.type.is_float or tensor.type.name.startswith("F8")):
        return True
    return sorted(n for n in tensor.shape if n != 1) == sorted(n for n in shape if n != 1)


def _optional(model: Any) -> Iterator[str]:
    """Tied weights, buffers that are no biases, and what transformers does without."""
    state, parameters = model.state_dict(keep_vars=True), dict(model.named_parameters())
    tied = {id(tensor) for name, tensor in state.items() if name not in parameters}
    for name, tensor in state.items():
        is_tied = isinstance(tensor, torch.nn.Parameter) and id(tensor) in tied
        is_buffer = name not in parameters and not name.endswith("bias")
        is_excused = any(re.search(p, name) for p in model._keys_to_ignore_on_load_missing or ())
        if is_tied or is_buffer or is_excused or naming.COMPUTED.search(name):
            yield name


def _block_of(name: str) -> str | None:
    return found[0] if (found := _BLOCK.match(name)) else None


def _kind_of(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name)


def _absent(
    expected: Collection[str], stored: Collection[str], counted: Collection[str]
) -> set[str]:
    """A block with names that transformers lacks may hold a tensor under one of those."""
    known, usual = {*map(_kind_of, expected)}, {*map(_kind_of, counted)}
    blocks = {*map(_block_of, counted)} - {None}
    plain = blocks - {_block_of(name) for name in stored if _kind_of(name) not in known}
    return {
        name
        for name in {*expected} - {*stored}
        if _block_of(name) in (blocks if _kind_of(name) in usual else plain)
        or (name.endswith(".bias") and f"{name.removesuffix('bias')}weight" in counted)
    }
