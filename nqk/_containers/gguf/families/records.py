"""The families that nqk writes as GGUF and runs from GGUF, as of llama.cpp f5e6915c2.

To add one, change the nearest record, and add a case to tests/containers/gguf/family_cases.py.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from nqk._containers.gguf.families import hybrids, parts
from nqk._containers.gguf.families.encoders import ENCODERS
from nqk._containers.gguf.families.family import SIZES, TANH_GELU, Allowed, Family, every, sizes
from nqk._containers.gguf.families.parts import HEAD, Part, Settings, linear
from nqk._containers.gguf.families.settings import Values
from nqk._model.rearrangement import Rearrangement

_DECODER = {
    **SIZES,
    "attention.head_count_kv": "num_key_value_heads",
    "attention.value_length": "head_dim",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_EXPERTS = {"expert_count": "num_experts", "expert_used_count": "num_experts_per_tok"}
_SMALL_EXPERTS = {**_EXPERTS, "expert_feed_forward_length": "moe_intermediate_size"}
_EXPERT_SIZES = "num_experts", "moe_intermediate_size"
_LOCAL_EXPERTS = {"num_local_experts": "num_experts"}
_SILU: dict[str, Allowed] = {"hidden_act": ["silu", "swish"]}
_NO_BIAS: dict[str, Allowed] = {"attention_bias": [False]}
_NO_WINDOW: dict[str, Allowed] = {
    "use_sliding_window": [False],
    "layer_types": lambda s: [every(1, s), None],
}
_SQUARE: dict[str, Allowed] = {"head_dim": lambda s: [s.hidden_size // s.num_attention_heads]}
_NORMS = parts.norms("input_layernorm", "post_attention_layernorm")


def _decoder(*given: int, keys: int | None = None, **more: Any) -> dict[str, Any]:
    usual = {"head_dim": None, "rms_norm_eps": 1e-6, "rope_theta": 10000.0}
    return sizes(*given, num_key_value_heads=keys, tie_word_embeddings=False, **usual) | more


_LLAMA = Family(
    "llama",
    "llama",
    _decoder(32000, 2048, 4096, 11008, 32, 32, attention_bias=False, mlp_bias=False),
    _DECODER,
    block=(parts.attention, parts.feed_forward, _NORMS),
    fixed=_SILU,
    ropes=("default", "linear", "yarn", "llama3"),
    rotates_neighbours=True,
)
_MISTRAL = replace(
    _LLAMA,
    model_type="mistral",
    defaults=_decoder(32000, 131072, 4096, 14336, 32, 32, keys=8, sliding_window=4096),
    fixed=_SILU | {"layer_types": _NO_WINDOW["layer_types"]},
)
_MIXTRAL = replace(
    _MISTRAL,
    model_type="mixtral",
    defaults={**_MISTRAL.defaults, "sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
    | {"num_experts": 8, "num_experts_per_tok": 2},
    keys=_DECODER | _EXPERTS,
    block=(parts.attention, parts.experts, _NORMS),
    synonyms=_LOCAL_EXPERTS,
    needed=_EXPERT_SIZES,
)
_SMOLLM3 = Family(
    "smollm3",
    "smollm3",
    _decoder(128256, 32768, 2048, 11008, 36, 16, keys=4, rope_theta=2e6, tie_word_embeddings=True),
    _DECODER,
    _LLAMA.block,
    fixed={**_SILU, **_NO_BIAS, **_NO_WINDOW, "mlp_bias": [False], "no_rope_layer_interval": [4]}
    | {"no_rope_layers": lambda s: [[int(kind[0] == "s") for kind in every(4, s)], None]},
    rotates_neighbours=True,
)

_MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "attention.scale": "attention_multiplier",
    "logit_scale": "logits_scaling",
}
_GRANITE = Family(
    "granite",
    "granite",
    {**_LLAMA.defaults, **dict.fromkeys(_MULTIPLIERS.values(), 1.0)},
    _DECODER | _MULTIPLIERS,
    _LLAMA.block,
    fixed=_SILU,
    constants={"rope.scaling.finetuned": True},  # Here it means that there is a rope at all.
    rotates_neighbours=True,
)
_GRANITE_MOE = replace(
    _GRANITE,
    model_type="granitemoe",
    architecture="granitemoe",
    defaults={**_GRANITE.defaults, "num_experts": 8, "num_experts_per_tok": 2},
    keys={**_GRANITE.keys, **_EXPERTS},
    block=_MIXTRAL.block,
    needed=_EXPERT_SIZES,
    synonyms=_LOCAL_EXPERTS,
)

_QWEN2 = Family(
    "qwen2",
    "qwen2",
    _decoder(151936, 32768, 4096, 22016, 32, 32, keys=32),
    _DECODER,
    block=(partial(parts.attention, qkv_bias=True), parts.feed_forward, _NORMS),
    fixed=_SILU | _NO_WINDOW | _SQUARE,
)
_QWEN3 = Family(
    "qwen3",
    "qwen3",
    {**_QWEN2.defaults, "head_dim": 128},
    _DECODER,
    block=(parts.attention, parts.head_norms, parts.feed_forward, _NORMS),
    fixed=_SILU | _NO_WINDOW | _NO_BIAS,
)
_QWEN3_MOE = Family(
    "qwen3_moe",
    "qwen3moe",
    _decoder(151936, 32768, 2048, 6144, 24, 32, keys=4, norm_topk_prob=False)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    _DECODER | _SMALL_EXPERTS,
    block=(parts.attention, parts.head_norms, parts.experts, _NORMS),
    fixed={**_QWEN3.fixed, "norm_topk_prob": [True]}
    | {"decoder_sparse_step": [1], "mlp_only_layers": [[], None]},
    needed=_EXPERT_SIZES,
    synonyms=_LOCAL_EXPERTS,
)

_DELTA_NET = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "full_attention_interval": "full_attention_interval",
}
_QWEN35 = Family(
    "qwen3_5_text",
    "qwen35",
    _decoder(248320, 32768, 4096, 12288, 32, 16, keys=4, head_dim=256, partial_rotary_factor=0.25)
    | dict(zip(_DELTA_NET.values(), (4, 128, 16, 32, 4), strict=True))
    | {"linear_value_head_dim": 128, "layer_types": []},
    _DECODER | _DELTA_NET | {"ssm.inner_size": "inner_size", "rope.dimension_sections": "sections"},
    block=(hybrids.qwen35_mixer, parts.feed_forward, _NORMS),
    fixed={**_SILU, **_NO_BIAS, "linear_value_head_dim": lambda s: [s.linear_key_head_dim]}
    | {
        "layer_types": lambda s: [every(s.full_attention_interval, s, "linear_attention"), [], None]
    },
    norm_offset=1,
    extras=r"(mtp|visual|vision_tower)\.",
    mtp=hybrids.qwen35_mtp,
    derive=hybrids.qwen35_derive,
)
_QWEN35_MOE = replace(
    _QWEN35,
    model_type="qwen3_5_moe_text",
    architecture="qwen35moe",
    defaults={name: value for name, value in _QWEN35.defaults.items() if "intermediate" not in name}
    | {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256}
    | {"num_experts_per_tok": 8, "moe_intermediate_size": 512}
    | {"shared_expert_intermediate_size": 512},
    keys={key: name for key, name in _QWEN35.keys.items() if key != "feed_forward_length"}
    | {**_SMALL_EXPERTS, "expert_shared_feed_forward_length": "shared_expert_intermediate_size"},
    block=(hybrids.qwen35_mixer, parts.experts, hybrids.qwen35_shared_expert, _NORMS),
    needed=_EXPERT_SIZES,
)


def _gemma_fixed(period: int, blocks_at_27b: int) -> Mapping[str, Allowed]:
    """llama.cpp knows the largest model by its blocks, and scales only its queries otherwise."""
    return _GEMMA_FIXED | {
        "sliding_window_pattern": [period],
        "layer_types": lambda s: [every(period, s), None],
        "query_pre_attn_scalar": lambda s: [
            s.hidden_size // s.num_attention_heads
            if s.num_hidden_layers == blocks_at_27b
            else s.head_dim
        ],
    }


_GEMMA_FIXED = _NO_BIAS | {"hidden_activation": TANH_GELU}
_GEMMA_FIXED |= {"use_bidirectional_attention": [None, False]}
_GEMMA_NORMS = _NORMS, parts.norms("pre_feedforward_layernorm", "post_feedforward_layernorm")
_GEMMA_KEYS = _DECODER | {
    "attention.sliding_window": "sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
}
_gemma = partial(_decoder, keys=4, head_dim=256, tie_word_embeddings=True, sliding_window=4096)
_GEMMA2 = Family(
    "gemma2",
    "gemma2",
    _gemma(256000, 8192, 2304, 9216, 26, 8, query_pre_attn_scalar=256)
    | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    _GEMMA_KEYS | {"attn_logit_softcapping": "attn_logit_softcapping"},
    block=(parts.attention, parts.feed_forward, *_GEMMA_NORMS),
    outer=(lambda s: (part for part in parts.ends(s) if part.name != HEAD),),
    fixed={**_gemma_fixed(2, 46), "tie_word_embeddings": [True]}
    | {"final_logit_softcapping": lambda s: [s.final_logit_softcapping or 30.0]},
    ropes=("default",),
    needed=("sliding_window",),
    norm_offset=1,
)
_GEMMA3 = Family(
    "gemma3_text",
    "gemma3",
    _gemma(262208, 131072, 2304, 9216, 26, 8, query_pre_attn_scalar=256, rope_theta=1e6)
    | {"rope_local_base_freq": 10000.0, "final_logit_softcapping": None},
    _GEMMA_KEYS | {"rope.freq_base_swa": "rope_local_base_freq"},
    block=(parts.attention, parts.head_norms, parts.feed_forward, *_GEMMA_NORMS),
    fixed={**_gemma_fixed(6, 62), "attn_logit_softcapping": [None]},
    ropes=("default", "linear"),
    needed=("sliding_window",),
    norm_offset=1,
)
_GEMMA4_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
_GEMMA4 = Family(
    "gemma4_text",
    "gemma4",
    _gemma(262144, 131072, 2304, 9216, 30, 8, sliding_window=512, rope_local_base_freq=10000.0)
    | {"rope_parameters": {"full_attention": _GEMMA4_ROPE}, "layer_types": []}
    | {"global_head_dim": 512, "hidden_size_per_layer_input": 256, "num_kv_shared_layers": 0}
    | dict.fromkeys(("attention_k_eq_v", "enable_moe_block", "use_double_wide_mlp"), False)
    | dict.fromkeys(("per_layer_config", "num_global_key_value_heads", "final_logit_softcapping"))
    | dict.fromkeys(("num_experts", "top_k_experts", "moe_intermediate_size")),
    {**_GEMMA3.keys, **_SMALL_EXPERTS, "expert_used_count": "top_k_experts"}
    | {"feed_forward_length": "widths", "attention.head_count_kv": "key_heads"}
    | {f"attention.{what}_length": "global_head_dim" for what in ("key", "value")}
    | {f"attention.{what}_length_swa": "head_dim" for what in ("key", "value")}
    | {"rope.dimension_count_swa": "head_dim", "attention.sliding_window_pattern": "is_sliding"}
    | {"attention.shared_kv_layers": "num_kv_shared_layers"}
    | {"embedding_length_per_layer_input": "hidden_size_per_layer_input"},
    block=(hybrids.gemma4_attention, parts.feed_forward, hybrids.gemma4_additions, *_GEMMA_NORMS),
    outer=(parts.ends, hybrids.gemma4_block_inputs),
    fixed=_GEMMA_FIXED | {"use_bidirectional_attention": [None, "vision"]},
    ropes=("proportional",),
    needed=("sliding_window",),
    sentence_pieces="gemma4",
    derive=hybrids.gemma4_derive,
    restore=hybrids.gemma4_restore,
)
_GEMMA4_UNIFIED = replace(
    _GEMMA4,
    model_type="gemma4_unified_text",
    defaults={**_GEMMA4.defaults, "max_position_embeddings": 262144, "sliding_window": 1024}
    | {"hidden_size_per_layer_input": None},
)


def _phi3_layers(s: Settings) -> Iterator[Part]:
    width, heads = s.hidden_size, s.num_attention_heads + 2 * s.num_key_value_heads
    yield from linear("self_attn.qkv_proj", heads * s.head_dim, width)
    yield from linear("self_attn.o_proj", width, width)
    yield from linear("mlp.gate_up_proj", 2 * s.intermediate_size, width)
    yield from linear("mlp.down_proj", width, s.intermediate_size)


def _phi3_derive(s: Settings) -> Values:
    is_old_name = s.rope["rope_type"] in ("su", "yarn")
    return {"rope": s.rope | {"rope_type": "longrope"}} if is_old_name else {}


def _phi3_restore(found: Values, _: Values) -> Values:
    name = "original_max_position_embeddings"
    return {name: found["rope_parameters"].get(name, found["max_position_embeddings"])}


_PHI3 = Family(
    "phi3",
    "phi3",
    _decoder(32064, 4096, 3072, 8192, 32, 32, rms_norm_eps=1e-5, sliding_window=None)
    | {"partial_rotary_factor": 1.0, "original_max_position_embeddings": 4096},
    _DECODER,
    block=(_phi3_layers, _NORMS),
    fixed=_SILU | _SQUARE,
    ropes=("default", "longrope"),
    derive=_phi3_derive,
    restore=_phi3_restore,
)


def _gpt2_block(s: Settings) -> Iterator[Part]:
    width, inner = s.hidden_size, s.intermediate_size
    shapes = {"attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width)}
    shapes |= {"mlp.c_fc": (width, inner), "mlp.c_proj": (inner, width)}
    for name, shape in shapes.items():
        yield Part(f"{name}.weight", shape, Rearrangement(transposed=True))
        yield Part(f"{name}.bias", shape[1:])
    yield from parts.layer_norms(s, "ln_1", "ln_2")


def _gpt2_ends(s: Settings) -> Iterator[Part]:
    yield Part("transformer.wte.weight", (s.vocab_size, s.hidden_size))
    yield Part("transformer.wpe.weight", (s.max_position_embeddings, s.hidden_size))
    yield from parts.layer_norms(s, "transformer.ln_f")
    yield Part(HEAD, (s.vocab_size, s.hidden_size))


_GPT2 = Family(
    "gpt2",
    "gpt2",
    {"vocab_size": 50257, "max_position_embeddings": 1024, "hidden_size": 768, "n_inner": None}
    | {"num_hidden_layers": 12, "num_attention_heads": 12, "layer_norm_epsilon": 1e-5}
    | {"tie_word_embeddings": True},
    SIZES | {"attention.layer_norm_epsilon": "layer_norm_epsilon"},
    block=(_gpt2_block,),
    outer=(_gpt2_ends,),
    fixed={"activation_function": TANH_GELU, "scale_attn_weights": [True]}
    | {"scale_attn_by_inverse_layer_idx": [False], "add_cross_attention": [False]},
    synonyms={"n_positions": "max_position_embeddings", "n_embd": "hidden_size"}
    | {"n_layer": "num_hidden_layers", "n_head": "num_attention_heads"},
    ropes=(),
    base="transformer",
    stack="transformer.h",
    derive=lambda s: {"intermediate_size": s.n_inner or 4 * s.hidden_size},
    restore=lambda found, _: {"n_inner": found["intermediate_size"]},
)

FAMILIES = {
    family.model_type: family
    for family in (
        *(_LLAMA, _MISTRAL, _MIXTRAL, _SMOLLM3, _GRANITE, _GRANITE_MOE, _PHI3, _GPT2),
        *(_QWEN2, _QWEN3, _QWEN3_MOE, _QWEN35, _QWEN35_MOE, _GEMMA2, _GEMMA3, _GEMMA4),
        *(_GEMMA4_UNIFIED, *ENCODERS),
    )
}
"""By `model_type`."""
