"""What llama-quantize reads from a tensor's name, and from the model's metadata."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

from nqk._containers.gguf.model import GgufModel
from nqk._model.tensors import StoredTensor


class Role(Enum):
    HEAD = auto()
    EMBEDDING = auto()
    VALUE = auto()
    KEY = auto()
    QUERY = auto()
    ATTENTION_OUTPUT = auto()
    UP = auto()
    GATE = auto()
    DOWN = auto()
    OTHER = auto()


_ROLE_OF_NAME = {
    "output.weight": Role.HEAD,
    "token_embd.weight": Role.EMBEDDING,
    "per_layer_token_embd.weight": Role.EMBEDDING,
}
_ROLE_OF_PART = {
    "attn_qkv.weight": Role.VALUE,
    "attn_qkv_gate.weight": Role.VALUE,
    "attn_kv_b.weight": Role.VALUE,
    "attn_v.weight": Role.VALUE,
    "attn_k.weight": Role.KEY,
    "attn_q.weight": Role.QUERY,
    "attn_output.weight": Role.ATTENTION_OUTPUT,
    "ffn_up": Role.UP,
    "ffn_gate": Role.GATE,
    "ffn_down": Role.DOWN,
}

_POSITIONS = "a table of positions or token types"
_SMALL = "a small matrix that llama.cpp keeps"
_CONVOLUTION, _AUDIO = "a convolution", "a codebook of audio"
_KEPT_NAMES = dict.fromkeys(("position_embd.weight", "token_types.weight"), _POSITIONS)
_KEPT_PREFIXES = {"a.conv1d.": _CONVOLUTION, "a.gen.wav.quant.": _AUDIO}
_RWKV_PARTS = "first w0 w1 w2 v0 v1 v2 a0 a1 a2 g1 g2 decay_w1 decay_w2 lerp_fused"
KEPT_PARTS = {
    "a norm": ("_norm.weight",),
    "a router of experts": ("ffn_gate_inp.weight", "ffn_gate_tid2eid.weight"),
    _POSITIONS: ("attn_rel_b.weight", ".position_embd", "sam.pos_embd", ".rel_pos"),
    _CONVOLUTION: (
        *("ssm_conv1d", "shortconv.conv.weight", "conv2d_spatial.weight", "conv_dw"),
        *("sam.neck.", "sam.net_"),
    ),
    _AUDIO: ("a.rvq.codebook", "mm.a.code_embd"),
    "a projection of image patches": (".patch_embd", ".patch_merger"),
    _SMALL: (
        *("altup", "laurel", "per_layer_model_proj", "engram_gate.weight"),
        *("indexer.k_proj.weight", "indexer.q_proj.weight"),
        *(f"time_mix_{part}.weight" for part in _RWKV_PARTS.split()),
    ),
}
_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_INKLING = r"(_conv|_clip|_res_query|attn_rel_bias)\.weight|\.loop_"
KEPT_IN_ARCHITECTURE = {
    "glm5-next": rf"hc_|{_INDEXER}|indexer_compressor_(gate|ape)"
    r"|(ssm_([fg]_[ab]|beta)|attn_(kv_a_mqa|[kv]_b))\.weight",
    "inkling2": _INKLING,
    "inkling2_loop": _INKLING,
    "kimi-k31": _INDEXER,
    "limite": r"attn_(ve_)?gate\.weight|mudd_",
    "metis16": r"^depth_mem_|^cont_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_",
    "vllm-decision2": r"^decision\.",
    "xing4_0": "hc_",
    "zaya1": "ffn_router_|cca_conv_grp",
}
AT_8_BITS_IN_ARCHITECTURE = {
    "glm5-next": r"attn_q_[ab]|nextn\.eh_proj",
    "muse-spark": r"ffn_latent|attn_gate\.weight",
}
"""Every preset of blocks gives these Q8_0."""
# Of those that are kept, the ones that llama.cpp runs in any type, so that they can be included.
_RUN_QUANTIZED = ("ffn_gate_inp.weight", "position_embd.weight")

# The architectures in which llama.cpp knows a model of 70 billion weights, by its layers.
_LAYERS_AT_70B = {
    **dict.fromkeys(("llama", "llama-embed", "deci", "qwen2", "olmo"), 80),
    "jais2": 68,
}


def role_of(name: str) -> Role:
    parts = (role for part, role in _ROLE_OF_PART.items() if part in name)
    return _ROLE_OF_NAME.get(name) or next(parts, Role.OTHER)


def is_listed(patterns: Mapping[str, str], architecture: str, name: str) -> bool:
    """Whether the architecture has a pattern, which the tensor's name matches."""
    return architecture in patterns and re.search(patterns[architecture], name) is not None


def reason_to_keep(
    tensor: StoredTensor, *, is_included: bool, architecture: str = ""
) -> str | None:
    """Why the tensor keeps its type, or None if that may change."""
    if not tensor.size:
        return "empty"
    if all(length == 1 for length in tensor.shape[:-1]):
        return "a vector or a scalar, not a matrix"
    if tensor.type.dtype is None and not tensor.type.is_quantized:
        return "stored as integers"
    if not tensor.name.endswith("weight"):
        return "not a weight"
    if is_included and tensor.name.endswith(_RUN_QUANTIZED):
        return None
    if is_listed(KEPT_IN_ARCHITECTURE, architecture, tensor.name):
        return _SMALL
    reasons = [why for start, why in _KEPT_PREFIXES.items() if tensor.name.startswith(start)]
    reasons += (why for why, parts in KEPT_PARTS.items() if any(p in tensor.name for p in parts))
    return _KEPT_NAMES.get(tensor.name) or next(iter(reasons), None)


@dataclass(frozen=True)
class Architecture:
    name: str
    layers: int
    experts: int
    heads: int
    kv_heads: int
    """Like `heads`, that of the first layer."""

    @classmethod
    def of(cls, model: GgufModel) -> Self:
        keys = "block_count", "expert_count", "attention.head_count"
        layers, experts, heads = (model.setting(key) or 0 for key in keys)
        kv_heads = model.setting("attention.head_count_kv")
        kv_heads = heads if kv_heads is None else kv_heads
        return cls(model.architecture, layers, experts, heads, kv_heads)

    @property
    def is_70b(self) -> bool:
        # The first Llama of 80 layers had 65 billion, and a value head for each query head.
        is_65b = self.name.startswith("llama") and self.heads == self.kv_heads
        return _LAYERS_AT_70B.get(self.name) == self.layers and not is_65b
