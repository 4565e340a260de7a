"""Describes a GGUF file of the Llama family to transformers."""

from functools import partial
from typing import Any

import gguf
import numpy as np
import transformers
from numpy.typing import NDArray

from nqk._files.errors import CheckpointError
from nqk._files.gguf.metadata import decoded, first_string
from nqk._files.gguf.model import GgufModel
from nqk._files.gguf.tensor_types import DECODABLE
from nqk._files.tensors import StoredTensor
from nqk._inference.gguf_tokenizer import gguf_tokenizer
from nqk._inference.source import Source, Weight

_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_ROPE_DIVISORS = "rope_freqs.weight"
_HONOURED = """
    block_count context_length embedding_length feed_forward_length vocab_size expert_count
    attention.head_count attention.head_count_kv attention.key_length attention.value_length
    attention.layer_norm_rms_epsilon rope.dimension_count rope.freq_base rope.scale_linear
    rope.scaling.type rope.scaling.factor
"""
# In these architectures, without experts or YaRN, they change nothing that llama.cpp predicts.
_WITHOUT_EFFECT = """
    attention.layer_norm_epsilon attention.sliding_window expert_used_count pooling_type
    rope.scaling.finetuned rope.scaling.original_context_length tensor_data_layout
"""
_NEUTRAL = {"attention.causal": True, "rope.scaling.attn_factor": 1}


def gguf_source(model: GgufModel) -> Source:
    path, architecture = model.path, model.architecture
    if architecture not in _ARCHITECTURES:
        raise CheckpointError(
            f"{path} has the architecture {architecture!r}; from GGUF, nqk can run only"
            f" {', '.join(_ARCHITECTURES)}"
        )
    for tensor in (tensor for tensor in model.tensors if tensor.type not in DECODABLE):
        raise CheckpointError(f"{path}: nqk cannot decode {tensor.name}, a {tensor.type.name}")
    tensors = {tensor.name: tensor for tensor in model.tensors}
    config, divisors = _config(model, tensors), {}
    _check_settings(model)
    if rope := tensors.pop(_ROPE_DIVISORS, None):
        divisors["model.rotary_emb.inv_freq"] = values = np.empty(rope.shape, np.float32)
        rope.read_floats(values)
    # The map knows every name that some checkpoint has for a tensor, and transformers' is one.
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers
    )
    weights = {
        f"{alias}.{leaf}": _weight(stored, config)
        for alias, (_, module) in names.mapping.items()
        for leaf in ("weight", "bias")
        if alias.startswith(("model.", "lm_head")) and (stored := tensors.get(f"{module}.{leaf}"))
    }
    tokenizer = partial(gguf_tokenizer, model.metadata, path)
    return Source(path, config, weights, set(tensors), tokenizer, divisors)


def _check_settings(model: GgufModel) -> None:
    """A setting that nqk does not know may change what llama.cpp computes."""
    known, prefix = f"{_HONOURED} {_WITHOUT_EFFECT}".split(), f"{model.architecture}."
    for key in (key for key in model.metadata if key.startswith(prefix)):
        setting, value = key.removeprefix(prefix), decoded(model.metadata, key)
        if setting not in known and value != _NEUTRAL.get(setting):
            raise CheckpointError(f"{model.path} sets {key} to {value!r:.40}, which nqk cannot run")


def _config(model: GgufModel, tensors: dict[str, StoredTensor]) -> Any:
    path, architecture = model.path, model.architecture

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
        vocab_size=(*embedding.shape, 1)[0],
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


def _weight(tensor: StoredTensor, config: Any) -> Weight:
    is_rotated = config.model_type == "llama" and tensor.name.split(".")[-2] in ("attn_q", "attn_k")
    rows = _paired_rows(tensor.shape[0], config.head_dim) if is_rotated and tensor.shape else None
    return Weight(tensor.name, tensor.shape, tensor.read_floats, rows)


def _paired_rows(rows: int, head_size: int) -> NDArray[np.intp] | None:
    """llama.cpp rotates neighbouring rows of a head together, and transformers its two halves."""
    if rows % head_size or head_size % 2:
        return None  # Loading refuses the shape.
    return np.arange(rows).reshape(-1, head_size // 2, 2).swapaxes(1, 2).reshape(-1)
