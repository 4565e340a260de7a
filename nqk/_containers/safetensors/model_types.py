"""How transformers loads a checkpoint of each `model_type`. Tests load each with transformers."""

import re

from nqk._model.completeness import EMBEDDING

_DECODERS = """
    apertus arcee biogpt bloom codegen cohere cohere2 ernie4_5 exaone4 gemma gemma2 gemma3_text glm
    glm4 gpt_neo gpt_neox gptj granite helium lfm2 llama ministral mistral mpt nemotron olmo olmo2
    olmo3 opt persimmon phi phi3 qwen2 qwen3 seed_oss smollm3 stablelm starcoder2 xglm
"""
_ENCODERS = "albert bert camembert deberta deberta-v2 distilbert electra mpnet roberta xlm-roberta"
_TRANSLATORS = "bart m2m_100 marian mbart pegasus"

_GEMMA_4 = "gemma4 gemma4_text gemma4_unified gemma4_unified_text"
_QWEN_3_5_MIXTURES = "qwen3_5_moe qwen3_5_moe_text"

MULTIMODAL = frozenset(f"gemma3 {_GEMMA_4} qwen3_5 qwen3_5_text {_QWEN_3_5_MIXTURES}".split())
"""Model types with blocks of several kinds, whose names have a prefix for each loader."""

MIXTURES = frozenset(f"mixtral olmoe qwen2_moe qwen3_moe {_QWEN_3_5_MIXTURES}".split())
"""transformers merges their experts as it loads them, which only some formats survive."""

FLOAT_EXPERTS = frozenset(f"granitemoe {_GEMMA_4}".split())
"""transformers reads their experts only stacked, and so has no step that would restore them."""

NOT_LINEAR = frozenset(
    {"falcon", "gpt2", "gpt_bigcode", "modernbert", "mt5", "openai-gpt", "t5", "umt5"}
)
"""Model types that hold their matrices transposed, or read them from outside their layers."""

RUN_IN_PARTS = frozenset(f"{_ENCODERS} {_TRANSLATORS}".split())
"""`generate` and sentence-transformers run these without calling the whole model, and only such a
call makes transformers unpack weights that it loaded compressed."""

MODEL_TYPES = MULTIMODAL.union(MIXTURES, FLOAT_EXPERTS, NOT_LINEAR, RUN_IN_PARTS, _DECODERS.split())
"""All that nqk writes as compressed-tensors checkpoints."""

ENDS_IN_A_NORM = (MIXTURES | FLOAT_EXPERTS | frozenset(_DECODERS.split())) - {"olmo", "opt"}
UNTIED_BY_DEFAULT = frozenset({"llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"})
OWN_HEAD_SIZE = MULTIMODAL.union(
    {"ernie4_5", "gemma", "gemma2", "gemma3_text", "glm", "glm4", "helium", "qwen3", "seed_oss"}
)
"""Their default `head_dim` is a constant. The others divide the hidden size among the heads."""
OTHER_HEADS = frozenset(f"biogpt cohere2 stablelm xglm {_GEMMA_4}".split())
"""They may ignore `head_dim` or `num_key_value_heads`, or change them from block to block."""
COUNTS_BLOCKS_TWICE = frozenset({"dory", "longcat_flash"})

BASE_PREFIXES = ("model", "transformer", "bert", "roberta")
"""A head puts one of these, or the model's type, before the names of the base model's tensors."""

IN_A_BLOCK = re.compile(r"(?:^|\.)(?:layers?|blocks?|h|albert_layers)\.(\d+)\.")
HEAD = re.compile(
    r"(^|\.)(lm_head|embed_out|cls|classifier|score|qa_outputs|vocab_projector|proj_out)\."
)
ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)\.")
EXPERTS = re.compile(r"\.(experts|input_linear|output_linear)\.")
BESIDE_THE_LANGUAGE_MODEL = re.compile(r"(^|\.)(vision_tower|audio_tower|visual|mtp)\.")
"""Encoders of images and sound, and the layers that predict further tokens."""
DELTA_GATE = re.compile(r"\.in_proj_[ab]\.")
"""Qwen3.5's have a row for each head, which is too few for the servers' kernels."""

FUSED_BY_SERVERS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
"""vLLM and SGLang join these layers, and SGLang may look only for the joint name in a config."""

EXPERTS_IN_SERVERS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
"""Servers ask for Mixtral's experts by the names that other mixtures use."""

# What transformers 5.27 loads in float32, by the model types that ask for it.
_ROUTERS = """
    axk1 axk2 bailing_hybrid beam deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_v32 dots1
    dots3_note ernie4_5_moe ernie4_5_vl_moe exaone_moe flint glm4_moe glm4_moe_lite glm4v_moe
    glm5_next glm_moe_dsa hy_v3 hy_v4 hy_v4_vl inkling2 inkling2_loop kimi_linear mimo_v2_flash
    minicpm5_moe mistral_large4 muse_spark nemotron_h solar_open unlimited_ocr
"""
_WIDE_IN_16_BITS = {
    _ROUTERS: "gate.weight",
    "bailing_hybrid glm5_next": "conv1d",
    "deepseek_v4": "*_hc hc_head *norm position_bias",
    "hy_v4 hy_v4_vl": "base fn hc_* k_norm lm_head scale weights_proj",
    "kyutai_speech_to_text": "codec_model",
    "voxtral": "embed_positions",
}
_WIDE_IN_FLOAT16 = {
    "mt5 pop2piano t5 udop umt5": "wo",
    "afmoe gpt_oss": "*norm",
    "axk2 deepseek_v32 glm_moe_dsa mistral_large4": "indexer.weights_proj",
    "blip-2": "qformer",
    "blip-2 instructblip instructblipvideo": "query_tokens",
    "longcat_flash": "router.classifier",
    "rwkv": "time_decay time_first",
}
_ALWAYS_WIDE = (
    *("e_score_correction_bias", "expert_bias", "gate.bias", "router.bias"),
    *("A_log", "dt_bias", "sinks"),
)


def is_block_layer(name: str) -> bool:
    """Whether a matrix is one of those that are quantized by default."""
    is_other = EMBEDDING.search(name) or BESIDE_THE_LANGUAGE_MODEL.search(name)
    return bool(IN_A_BLOCK.search(name)) and not is_other


def wide_patterns(model_type: object, dtype: str) -> list[str]:
    """The tensors that a loader holds in float32, in a model that it loads as `dtype`."""
    tables = [_WIDE_IN_16_BITS, _WIDE_IN_FLOAT16] if dtype == "float16" else [_WIDE_IN_16_BITS]
    own = (names for t in tables for types, names in t.items() if model_type in types.split())
    return [*_ALWAYS_WIDE, *" ".join(own).split()]
