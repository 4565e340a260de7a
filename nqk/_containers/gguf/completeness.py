"""Refuses a GGUF file that is not a whole model."""

import re

from nqk._containers.gguf import architectures
from nqk._containers.gguf.cursor import to_bytes
from nqk._containers.gguf.metadata import first_string
from nqk._containers.gguf.model import GgufModel, layer_of
from nqk._errors import CheckpointError, keyword
from nqk._model.completeness import absent_blocks, absent_layers, refuse_missing, stacks_of

# By general.type or general.architecture. No preset would convert any of their tensors.
_NOT_MODELS = {
    "imatrix": "an importance matrix, not a model; name the model, and pass this as {}",
    "adapter": "an adapter, not a model; merge it into its model with llama-export-lora first",
    "controlvector": "a control vector, not a model; name the model",
}
_IN_A_GGUF_BLOCK = re.compile(r"(?:^|\.)blk\.(\d{1,9})\.")


def check_gguf(model: GgufModel) -> None:
    for key in ("general.type", "general.architecture"):
        if kind := _NOT_MODELS.get(first_string(model.metadata, key) or ""):
            raise CheckpointError(f"{model.path} is {kind.format(keyword('imatrix'))}")
    if not (names := [tensor.name for tensor in model.tensors]):
        raise CheckpointError(
            f"{model.path} holds no tensors; name a file with the model's weights"
        )
    limit = architectures.longest_name(model.architecture)
    for name in (name for name in names if len(to_bytes(name)) > limit):
        raise CheckpointError(
            f"{model.path}: the tensor name {name} has {len(to_bytes(name))} bytes, and its loaders"
            f" take {limit} at most; convert the model again, with shorter names"
        )
    if not (count := model.setting("block_count")):
        return
    # Blocks that predict further tokens are counted, have other layers, and may be left out.
    needed = count - (model.setting("nextn_predict_layers") or 0)
    names = [name for name in names if not needed <= layer_of(name) < count]
    architecture, stacks = model.architecture, stacks_of(names, _IN_A_GGUF_BLOCK)
    stem = "enc.blk." if architecture.startswith("t5") else "blk."
    is_known, missing = architecture in architectures.RUN_BY_LLAMA_CPP, []
    if architecture not in ("deci", "wavtokenizer-dec") and (is_known or stem in stacks):
        missing += absent_blocks(stem, stacks.get(stem, {}), needed)
    if is_known and architecture not in architectures.UNEVEN:
        missing += filter(architectures.CORE_LAYER.search, absent_layers(stacks, of_any=False))
    outer = ["token_embd.weight"] if is_known else []
    if architecture in architectures.PLAIN_DECODERS:
        outer.append("output_norm.weight")
        for number, block in stacks.get(stem, {}).items():
            absent = (way for way in ("up", "down") if not any(f"_{way}" in n for n in block))
            missing += (f"{stem}{number}.ffn_{way}.weight" for way in absent)
    refuse_missing(model.path, [*missing, *(name for name in outer if name not in names)])
