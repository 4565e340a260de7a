"""Describes a GGUF file to transformers, by its family's record."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from nqk._containers.gguf.families.encoders_from_gguf import encoder_of
from nqk._containers.gguf.families.from_gguf import DECODERS, config_of, family_of
from nqk._containers.gguf.families.parts import Part
from nqk._containers.gguf.families.rope import DIVISORS, TABLES
from nqk._containers.gguf.families.settings import SettingError
from nqk._containers.gguf.metadata import decoded
from nqk._containers.gguf.model import GgufModel, layer_of
from nqk._containers.gguf.tensor_types import DECODABLE, activations_of
from nqk._errors import CheckpointError, cannot_run_error, damage_error
from nqk._inference.folder_source import transformers_config
from nqk._inference.gguf_tokenizer import gguf_tokenizer
from nqk._inference.source import Floats, Source, Weight
from nqk._model.tensors import StoredTensor


def gguf_source(model: GgufModel) -> Source:
    path, keys = model.path, _own_keys(model)
    if (family := family_of(model.architecture, keys)) is None:
        known = ", ".join(sorted({family.architecture for family in DECODERS}))
        raise CheckpointError(
            f"{path} has the architecture {model.architecture!r}; from GGUF, nqk runs only {known}."
            " Any other can be quantized without calibration"
        )
    tensors = _decodable(model)
    tables = {name: _floats(tensors.pop(name)) for name in TABLES if name in tensors}
    try:
        settings = config_of(family, keys, {n: t.shape for n, t in tensors.items()}, tables)
        parts = family.parts(family.settings(settings))
    except SettingError as error:
        raise cannot_run_error(f"{path} {error}") from None
    config = transformers_config(
        {"model_type": family.model_type, "pad_token_id": None, **settings}, str(path)
    )
    weights = {
        part.name: _weight(tensors[name], part, model)
        for name, part in (*parts.items(), *_other_expert_layouts(parts))
        if name in tensors
    }
    required = tensors.keys() - {name for name, part in parts.items() if not part.is_used}
    # Neither a reranker's head nor a block for multi-token prediction changes the next token.
    blocks = model.setting("block_count") or 0
    mtp = range(blocks - (model.setting("nextn_predict_layers") or 0), blocks)
    required = {name for name in required if layer_of(name) not in mtp} - {"cls.output.weight"}
    is_scaled = DIVISORS in tables and "llama3" in family.ropes
    divisors = {"model.rotary_emb.inv_freq": tables[DIVISORS]} if is_scaled else {}
    tokenizer = partial(gguf_tokenizer, model.metadata, path)
    shares = bool(mtp) or "pooling_type" in keys or "cls.output.weight" in tensors
    return Source(path, config, weights, required, tokenizer, divisors, shares_last_norm=shares)


def gguf_encoder_source(model: GgufModel) -> Source:
    path, tensors = model.path, _decodable(model)
    try:
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        settings, parts = encoder_of(model.architecture, _own_keys(model), shapes)
    except SettingError as error:
        raise cannot_run_error(f"{path} {error}") from None
    config = transformers_config(dict(settings), str(path), is_encoder=True)
    weights = {p.name: _weight(tensors[n], p, model) for n, p in parts.items() if n in tensors}
    return Source(path, config, weights, {*tensors}, partial(gguf_tokenizer, model.metadata, path))


def _own_keys(model: GgufModel) -> dict[str, Any]:
    """The architecture's keys, without its prefix."""
    prefix = f"{model.architecture}."
    own = (key for key in model.metadata if key.startswith(prefix))
    return {key.removeprefix(prefix): decoded(model.metadata, key) for key in own}


def _decodable(model: GgufModel) -> dict[str, StoredTensor]:
    for tensor in (tensor for tensor in model.tensors if tensor.type not in DECODABLE):
        raise cannot_run_error(
            f"{model.path}: nqk cannot decode {tensor.name}, a {tensor.type.name}"
        )
    return {tensor.name: tensor for tensor in model.tensors}


def _floats(tensor: StoredTensor) -> Floats:
    tensor.read_floats(values := np.empty(tensor.shape, np.float32))
    return values


def _other_expert_layouts(parts: dict[str, Part]) -> Iterator[tuple[str, Part]]:
    """llama.cpp's converter fuses the experts' gates and ups on request."""
    for name, part in parts.items():
        if ".ffn_gate_exps." in name:
            count, rows, columns = part.shape
            fused = Part(part.name.replace("gate_", "gate_up_"), (count, 2 * rows, columns))
            yield name.replace("gate_", "gate_up_"), fused


def _weight(tensor: StoredTensor, part: Part, model: GgufModel) -> Weight:
    needed = part.change.shape_in_file(part.shape)
    if [n for n in tensor.shape if n != 1] != [n for n in needed if n != 1]:
        raise damage_error(
            f"{model.path}: {tensor.name} has shape {tensor.shape}, and the model's settings need"
            f" {needed}"
        )

    def read(values: Floats) -> None:
        tensor.read_floats(values)
        part.change.undo(values)

    return Weight(tensor.name, part.shape, read, part.change, (), activations_of(tensor.type))
