"""Describes a GGUF file of the Llama family to transformers."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from numpy.typing import NDArray

from nqk._calibration.gguf_tokenizer import gguf_tokenizer
from nqk._calibration.source import Source, Weight
from nqk._files.errors import CheckpointError
from nqk._files.gguf.decode import read_floats
from nqk._files.gguf.metadata import decoded, first_string
from nqk._files.gguf.model import Model, layer_of
from nqk._files.gguf.tensor_types import DECODABLE, TYPES
from nqk._files.tensors import StoredTensor

_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_ROPE_DIVISORS = "rope_freqs.weight"
_OUTER_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_BLOCK_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def gguf_source(model: Model) -> Source:
    path, tensors = model.files[0], {tensor.name: tensor for tensor in model.tensors}
    architecture = first_string(model.metadata, "general.architecture")
    if architecture not in _ARCHITECTURES:
        raise CheckpointError(
            f"{path} has the architecture {architecture!r}; from GGUF, nqk can run only"
            f" {', '.join(_ARCHITECTURES)}"
        )
    for tensor in (t for t in model.tensors if TYPES[t.stored_as] not in DECODABLE):
        raise CheckpointError(f"{path}: nqk cannot decode {tensor.name}, a {tensor.stored_as}")
    config, divisors = _config(model, architecture, tensors), {}
    if rope := tensors.pop(_ROPE_DIVISORS, None):
        divisors["model.rotary_emb.inv_freq"] = values = np.empty(rope.shape, np.float32)
        read_floats(rope, values)
    weights = {_model_name(t, path): _weight(t, config) for t in tensors.values()}
    tokenizer = partial(gguf_tokenizer, model.metadata, path)
    return Source(path, model.files, config, weights, set(tensors), tokenizer, divisors)


def _config(model: Model, architecture: str, tensors: dict[str, StoredTensor]) -> Any:
    path = model.files[0]

    def number(key: str, default: float | None = None, *, kind: type = int) -> Any:
        value = decoded(model.metadata, f"{architecture}.{key}")
        if value is None and default is not None:
            return default
        if not (isinstance(value, int | float) and 0 < value < 2**31 and value == kind(value)):
            found = "is missing" if value is None else "is not one positive number"
            raise CheckpointError(f"{path}: {architecture}.{key} {found}, so nqk cannot run it")
        return kind(value)

    if decoded(model.metadata, f"{architecture}.expert_count"):
        raise CheckpointError(f"{path} is a mixture of experts, which nqk cannot run")
    if (embedding := tensors.get("token_embd.weight")) is None:
        raise CheckpointError(f"{path} has no tensor token_embd.weight")
    if (blocks := number("block_count")) > len(tensors):
        raise CheckpointError(f"{path} promises {blocks:,} blocks, and has {len(tensors)} tensors")
    width, heads = number("embedding_length"), number("attention.head_count")
    head_size = number("attention.key_length", width // heads)
    if number("rope.dimension_count", head_size) != head_size:
        raise CheckpointError(f"{path} rotates only a part of each head, which nqk cannot run")
    rope = {"rope_type": "default", "rope_theta": number("rope.freq_base", 10000.0, kind=float)}
    scaling = first_string(model.metadata, f"{architecture}.rope.scaling.type") or "linear"
    factor = number("rope.scaling.factor", number("rope.scale_linear", 1, kind=float), kind=float)
    if scaling != "none" and factor != 1:
        if scaling != "linear":
            raise CheckpointError(f"{path} has {scaling} rope scaling, which nqk cannot run")
        rope |= {"rope_type": "linear", "factor": factor}
    return transformers.AutoConfig.for_model(
        architecture,
        vocab_size=embedding.shape[0],
        hidden_size=width,
        intermediate_size=number("feed_forward_length"),
        num_hidden_layers=blocks,
        num_attention_heads=heads,
        num_key_value_heads=number("attention.head_count_kv", heads),
        head_dim=head_size,
        max_position_embeddings=number("context_length"),
        rms_norm_eps=number("attention.layer_norm_rms_epsilon", kind=float),
        rope_parameters=rope,
        tie_word_embeddings="output.weight" not in tensors,
        attention_bias="blk.0.attn_output.bias" in tensors,
        mlp_bias="blk.0.ffn_down.bias" in tensors,
    )


def _model_name(tensor: StoredTensor, path: Path) -> str:
    module, _, leaf = tensor.name.rpartition(".")
    block = layer_of(tensor.name)
    if module in _OUTER_MODULES:
        return f"{_OUTER_MODULES[module]}.{leaf}"
    if part := _BLOCK_MODULES.get(module.removeprefix(f"blk.{block}.")):
        return f"model.layers.{block}.{part}.{leaf}"
    raise CheckpointError(f"{path} has a tensor {tensor.name}, which nqk cannot run")


def _weight(tensor: StoredTensor, config: Any) -> Weight:
    is_rotated = config.model_type == "llama" and tensor.name.split(".")[-2] in ("attn_q", "attn_k")
    rows = _paired_rows(tensor.shape[0], config.head_dim) if is_rotated else None
    return Weight(tensor.name, tensor.shape, partial(read_floats, tensor), rows)


def _paired_rows(rows: int, head_size: int) -> NDArray[np.intp] | None:
    """llama.cpp rotates neighbouring rows of a head together, and transformers its two halves."""
    if rows % head_size or head_size % 2:
        return None  # Loading refuses the shape.
    return np.arange(rows).reshape(-1, head_size // 2, 2).swapaxes(1, 2).reshape(-1)
