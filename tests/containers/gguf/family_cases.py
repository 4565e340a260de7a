"""A tiny model of every family that nqk writes as GGUF, with weights that all matter."""

from dataclasses import dataclass, field

import numpy as np
import torch
import transformers

from devtools.llama_cpp import last_output, tokens_of
from nqk._containers.gguf.families.records import FAMILIES
from tests.support.tiny_tokenizers import (
    AWKWARD,
    FOR_ENCODERS,
    SIZE,
    TOKENIZERS,
    tokens_by_its_file,
)

PROMPT = AWKWARD[:130]
_SIZES = {
    **{"vocab_size": SIZE, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "max_position_embeddings": 256},
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
}


@dataclass(frozen=True)
class Case:
    model_type: str
    tokenizer: str
    settings: dict = field(default_factory=dict)


def _decoder(model_type, tokenizer, **settings):
    return Case(model_type, tokenizer, {"num_key_value_heads": 2, "rms_norm_eps": 0.01} | settings)


def _rope(rope_type, **more):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 300.0, **more}}


_STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 32}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5}
_GRANITE |= {"attention_multiplier": 0.4, "logits_scaling": 2.0}
_GEMMA = {"head_dim": 32, "sliding_window": 8}
_DELTA_NET = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
_DELTA_NET |= {"linear_num_value_heads": 6, "head_dim": 64, "full_attention_interval": 2}
_GEMMA4 = _GEMMA | {"global_head_dim": 64, "vocab_size_per_layer_input": SIZE}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
_LONGROPE = {"short_factor": [1.0, 1.2, 1.4, 2.0, 2.2, 3.0], "partial_rotary_factor": 0.75}
_LONGROPE |= {"long_factor": [1.5, 2.0, 3.0, 4.0, 6.0, 8.0]}
_ROBERTA = {"layer_norm_eps": 0.01, "pad_token_id": 1}
_MODERNBERT = {"norm_eps": 0.01, "local_attention": 8, "num_hidden_layers": 4}
_MODERNBERT |= {"global_rope_theta": 300.0, "cls_token_id": None, "sep_token_id": None}
_T5 = {"d_ff": 256, "d_kv": 8, "layer_norm_epsilon": 0.01, "num_decoder_layers": 1}

CASES = {
    "llama 2": _decoder("llama", "llama", num_key_value_heads=4),
    "llama 3": _decoder(
        "llama",
        "llama-bpe",
        tie_word_embeddings=True,
        **_rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_STRETCHED),
    ),
    "llama with biases": _decoder(
        "llama", "smollm", attention_bias=True, mlp_bias=True, **_rope("linear", factor=4.0)
    ),
    "llama with yarn": _decoder(
        "llama", "dbrx", **_rope("yarn", attention_factor=1.5, **_STRETCHED)
    ),
    "mistral": _decoder("mistral", "tekken", head_dim=32, sliding_window=None),
    "mixtral": _decoder("mixtral", "llama", num_local_experts=4),
    "smollm3": _decoder("smollm3", "llama-bpe", num_hidden_layers=4),
    "granite": _decoder("granite", "smollm", **_GRANITE),
    "granite with experts": _decoder("granitemoe", "smollm", num_local_experts=4, **_GRANITE),
    "qwen2": _decoder("qwen2", "qwen2", **_rope("yarn", **_STRETCHED)),
    "qwen3": _decoder("qwen3", "qwen2", head_dim=32),
    "qwen3 with experts": _decoder(
        "qwen3_moe", "qwen2", num_experts=4, norm_topk_prob=True, **_EXPERTS
    ),
    "qwen3.5": _decoder("qwen3_5_text", "qwen35", **_DELTA_NET),
    "qwen3.5 with experts": _decoder(
        "qwen3_5_moe_text",
        "qwen35",
        **_DELTA_NET | _EXPERTS,
        num_experts=4,
        shared_expert_intermediate_size=64,
    ),
    "gemma 2": _decoder(
        "gemma2",
        "gemma",
        **_GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
        query_pre_attn_scalar=32,
    ),
    "gemma 3": _decoder(
        "gemma3_text",
        "gemma",
        **_GEMMA | {"num_hidden_layers": 6, "query_pre_attn_scalar": 32},
        rope_scaling={"rope_type": "linear", "factor": 8.0},
        rope_local_base_freq=50.0,
    ),
    "gemma 4": _decoder(
        "gemma4_text",
        "gemma",
        **_GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        hidden_size_per_layer_input=0,
        final_logit_softcapping=5.0,
    ),
    "gemma 4 with shared keys": _decoder(
        "gemma4_text",
        "gemma",
        **_GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
        hidden_size_per_layer_input=32,
    ),
    "gemma 4 with experts": _decoder(
        "gemma4_text",
        "gemma",
        **_GEMMA4 | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2},
        moe_intermediate_size=32,
        hidden_size_per_layer_input=0,
    ),
    "gemma 4 unified": _decoder(
        "gemma4_unified_text",
        "gemma",
        **_GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "phi-3": _decoder("phi3", "llama", original_max_position_embeddings=256),
    "phi-3 with longrope": _decoder(
        "phi3", "gpt-4o", original_max_position_embeddings=32, **_rope("longrope", **_LONGROPE)
    ),
    "gpt-2": Case("gpt2", "gpt-2", {"n_inner": 96, "layer_norm_epsilon": 0.01}),
    "bert": Case("bert", "bert", {"layer_norm_eps": 0.01}),
    "roberta": Case("roberta", "roberta", _ROBERTA),
    "xlm-roberta": Case("xlm-roberta", "xlm-roberta", _ROBERTA | {"type_vocab_size": 1}),
    "camembert": Case("camembert", "xlm-roberta", _ROBERTA | {"pad_token_id": 4}),
    "modernbert": Case("modernbert", "modernbert", _MODERNBERT | {"local_rope_theta": 50.0}),
    "modernbert with silu": Case(
        "modernbert",
        "modernbert",
        _MODERNBERT | {"hidden_activation": "silu", "global_attn_every_n_layers": 2},
    ),
    "t5": Case("t5", "t5", _T5),
    "mt5": Case("mt5", "t5", _T5 | {"num_attention_heads": 6}),
    "umt5": Case("umt5", "t5", _T5 | {"relative_attention_num_buckets": 16}),
}
DECODERS = [name for name, case in CASES.items() if FAMILIES[case.model_type].is_decoder]


def config_of(name, **changes):
    case = CASES[name]
    return transformers.AutoConfig.for_model(case.model_type, **_SIZES | case.settings | changes)


def randomized(model):
    """No norm is left at 1 and no bias at 0, and attention is far from uniform."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim > 1:
            is_table = "embed" in name or "wte" in name
            tensor.normal_(0, 0.3 if is_table else tensor.shape[-1] ** -0.5)
        elif tensor.is_floating_point():
            tensor.add_(0.3 * torch.randn_like(tensor))
    return model.eval()


def save_case(folder, name, dtype=torch.float32, saving=None, auto=None, **changes):
    """Returns the model, in float32."""
    is_decoder = name in DECODERS
    usual = "ForCausalLM" if is_decoder else "ForTextEncoding" if "t5" in name else ""
    auto = auto or getattr(transformers, f"AutoModel{usual}")
    model = randomized(auto.from_config(config_of(name, **changes), attn_implementation="eager"))
    model.to(dtype).save_pretrained(folder, **saving or {})
    (TOKENIZERS | FOR_ENCODERS)[CASES[name].tokenizer]().save_pretrained(folder)
    return model.float()


def check_tokens(folder, file, text):
    """llama-tokenize adds the end token only where it adds a first one, which T5 lacks."""
    ids = tokens_by_its_file(folder, text)
    is_t5 = "t5" in transformers.AutoConfig.from_pretrained(folder).model_type
    assert tokens_of(file, text) == (ids[:-1] if is_t5 else ids)


def distance(model, file, *options):
    """Between llama.cpp's last logits and transformers', in units of their deviation."""
    tokens, theirs = last_output(file, PROMPT, *options)
    assert len(tokens) > 32  # past every window and every rope's original context
    with torch.no_grad():
        ours = model(input_ids=torch.tensor([tokens]))[0][0, -1].numpy()
    return np.abs(theirs[-len(ours) :] - ours).max() / ours.std()
