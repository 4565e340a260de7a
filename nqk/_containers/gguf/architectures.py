"""What the loaders of GGUF files expect of each `general.architecture`."""

import re

_LLAMA_CPP = """
    afmoe apertus arcee arctic arwkv7 baichuan bailingmoe bailingmoe2 bailingmoe3 beam bert bitnet
    bloom chameleon chatglm clef clip clover_moe codeshell cogvlm cohere2 cohere2moe command-r dbrx
    deci deepseek deepseek2 deepseek2-ocr deepseek32 deepseek4 deepseek41 dflash domynedge dots1
    dots3note dream eagle3 ernie4_5 ernie4_5-moe eurobert exaone exaone-moe exaone4 falcon falcon-h1
    flint gemma gemma-embedding gemma-embedding2 gemma2 gemma3 gemma3n gemma4 gemma4-assistant
    glm-dsa glm4 glm4moe glm5-next gpt-oss gpt2 gptj gptneox granite granite_swa granitehybrid
    granitemoe graniteswitch grok grovemoe hrm_text hunyuan-dense hunyuan-moe hunyuan_vl hy_v3 hy_v4
    inkling2 inkling2_loop internlm2 jais jais2 jamba jina-bert-v2 jina-bert-v3 k2-horizon kimi-k3
    kimi-k31 kimi-linear kokoro kolibri1 laguna lfm2 lfm2moe lfm3 limite llada llada-moe llama
    llama-embed llama4 maincoder maion-coder mamba mamba2 maple mellum metis16 mimo2 minicpm
    minicpm3 minimax-01 minimax-m2 minimax-m3 mistral-large4 mistral3 mistral4 modern-bert moshi mpt
    muse-glimmer muse-spark nanbeige nemotron nemotron_h nemotron_h_moe neo-bert nomic-bert
    nomic-bert-moe olmo olmo2 olmoe openelm orion paddleocr pangu-embedded phi2 phi3 phimoe plamo
    plamo2 plamo3 plm pockettts qwen qwen2 qwen2moe qwen2vl qwen3 qwen35 qwen35moe qwen3moe
    qwen3next qwen3tts qwen3vl qwen3vlmoe qwen4exp refact ricursive rnd1 rwkv6 rwkv6qwen2 rwkv7
    seed_oss sensenova_u1 smallthinker smollm3 spark2_5 stablelm starcoder starcoder2 step35 t5
    t5encoder talkie tiny-voca vllm-decision2 wavtokenizer-dec xing4_0 xverse zaya1 zonos3
"""
RUN_BY_LLAMA_CPP = frozenset(_LLAMA_CPP.split())
"""As of f5e6915c2. The others are mostly image and video models, whose loaders go by shapes."""

_PLAIN = """
    falcon gemma gemma2 gemma3 gpt2 gptneox granite granitemoe llama mistral3 olmo2 olmoe phi2 phi3
    qwen2 qwen2moe qwen3 qwen3moe smollm3 stablelm starcoder2
"""
PLAIN_DECODERS = frozenset(_PLAIN.split())
"""Architectures that end in a norm, and have a feed-forward network in each block."""

ROTATE_WHOLE_HEADS = PLAIN_DECODERS - {"gptneox", "phi2", "phi3", "stablelm"}

READS_AN_EOS = re.compile(r"bert|embed|^t5|^(kokoro|zonos3)$")
"""Encoders and speech models, whose text may end in an EOS token."""

UNEVEN = frozenset({"deci", "gemma3n", "gemma4"})
"""Architectures in which some blocks lack layers that the others have, or have none at all."""

CORE_LAYER = re.compile(
    r"\.(attn_([qkv]|qkv|output)|ffn_(up|down|gate|gate_inp)(_exps)?|ssm_(in|out)|\w+_norm)\.weight"
)
"""A block has these whenever the others of its kind do. Sinks, for example, may come and go."""

_BIASED_LAYERS = {
    "bert jina-bert-v2 jina-bert-v3 nomic-bert nomic-bert-moe": """
        attn_output_norm layer_output_norm""",
    "bert bloom jina-bert-v2 jina-bert-v3 nomic-bert nomic-bert-moe rwkv6 rwkv7": "token_embd_norm",
    "bloom codeshell gptneox jais jais2 starcoder starcoder2": """
        output_norm attn_norm attn_output ffn_norm ffn_up ffn_down""",
    "bloom gptneox jais qwen starcoder": "attn_qkv",
    "falcon nemotron orion phi2 phimoe rwkv6 rwkv7 stablelm": "output_norm attn_norm",
    "gpt-oss": "attn_output ffn_gate_inp ffn_gate_exps ffn_up_exps ffn_down_exps",
    "jais": "ffn_gate",
    "jamba mamba mamba2": "ssm_conv1d",
    "jina-bert-v2": "attn_output ffn_down",
    "nemotron orion phimoe": "ffn_norm",
    "pangu-embedded": "attn_output",
    "phi2": "output attn_output ffn_up ffn_down",
    "phimoe": "output attn_output",
    "rwkv6 rwkv7": "attn_norm_2 time_mix_ln",
}
NEEDED_BIASES = frozenset(
    (architecture, layer)
    for architectures, layers in _BIASED_LAYERS.items()
    for architecture in architectures.split()
    for layer in layers.split()
)
"""llama.cpp does not load such a layer without a bias, whatever the model's config says."""

WINDOW_PERIODS = {
    **dict.fromkeys(("gemma2", "gpt-oss"), 2),
    **dict.fromkeys(("afmoe", "cohere2", "exaone-moe", "llama4", "mellum", "muse-glimmer"), 4),
    **dict.fromkeys(("cohere2moe", "laguna", "olmo2", "smallthinker"), 4),
    **{"modern-bert": 3, "ricursive": 5, "gemma3": 6, "gemma-embedding": 6, "plamo3": 8},
}
"""One block in so many sees the whole context, unless `sliding_window_pattern` says otherwise."""
ROPE_PERIODS = dict.fromkeys(("afmoe", "llama4", "smallthinker", "smollm3"), 4)
"""One block in so many has no rope."""
ODD_BLOCK_FIRST = frozenset({"cohere2moe", "laguna", "modern-bert", "smallthinker"})
"""Architectures in which that block starts each period. In the others it ends it."""
KNOWN_BY_DEPTH = {"gemma2": [46], "gemma3": [62], "exaone4": [64], "deepseek2": [26, 27, 47, 48]}
"""llama.cpp runs another graph for a model that has one of these numbers of blocks."""

_NUMBERED = """
    arwkv7 baichuan beam clef deepseek4 deepseek41 dflash eagle3 gemma-embedding2 gemma3n
    gemma4-assistant glm-dsa glm5-next graniteswitch hrm_text inkling2 inkling2_loop kimi-k3
    kimi-k31 limite metis16 minicpm3 minimax-01 nanbeige qwen4exp rwkv7 t5 t5encoder zaya1
"""
NUMBERED = frozenset(_NUMBERED.split())
"""Architectures whose graphs depend on a block's index or on the number of blocks."""

# The types in which llama.cpp reads keys, by how they end. Architectures' other keys are integers.
_KEY_TYPES = {
    float: """epsilon scale scale_linear softcapping factor alpha beta beta_fast beta_slow
        multiplier freq_base freq_base_swa freq_base_spatial clamp_kqv alibi_bias clip gain
        magnitude lower_bound logit_limit min_p top_p temp eta tau penalty_repeat probability
        threshold clamp clamp_exp clamp_shexp""",
    bool: """_token add_space_prefix clean_spaces auto_tags lowercase nfc strip_accents whitespaces
        causal select_tail guidance _norm confidence_head prefix_lm single_pass safe_gate varying
        before_fc _residual finetuned truncate from_anchor dt_b_c_rms""",
    str: """.type activation section_order data_layout .model .pre prepend_scheme chat_template
        sequence .name .architecture author description license organization url version basename
        finetune size_label quantized_by uuid doi .link""",
    list: """.tokens token_type merges scores charsmap suppress_tokens chat_templates .tags
        sections labels mapping _map ratios indices target_layers source_layers rope_pattern
        recurrent_layers languages""",
    int: "_id _count pooling_type file_type quantization_version top_k mirostat last_n",
}
_ENDINGS = sorted(
    ((end, kind) for kind, ends in _KEY_TYPES.items() for end in ends.split()),
    key=lambda pair: -len(pair[0]),
)

# The input, output and embedding layers that ComfyUI-GGUF's own quantizer keeps in floats.
_OUTER_LAYER = re.compile(
    r"(model\.diffusion_model\.|net\.)?"
    r"((?!token_embd|per_layer)\w*emb\w*|\w+_in|\w+_projection|\w+_refiner|(conv|proj|norm)_out"
    r"|final_(layer|linear)|head|out|adaln_single|patchify_proj|init_x_linear|cond_seq_linear|modF"
    r"|input_blocks\.0)\."
)


def key_type(architecture: str, key: str) -> type | None:
    """The type that llama.cpp needs the key's value to have, or None if it is not one of its."""
    is_own = architecture in RUN_BY_LLAMA_CPP and key.startswith(f"{architecture}.")
    if not (is_own or key.startswith(("general.", "tokenizer."))):
        return None
    if key.startswith("tokenizer.chat_template."):
        return str
    return next((kind for end, kind in _ENDINGS if key.endswith(end)), int if is_own else None)


def longest_name(architecture: str) -> int:
    """The limit on a tensor's name, in bytes. The programs for image models raise ggml's."""
    return 63 if architecture in RUN_BY_LLAMA_CPP else 127


def reason_for_floats(architecture: str, name: str, axes: int) -> str | None:
    """Why a model that llama.cpp does not run needs the tensor in floats, if it does."""
    if architecture in RUN_BY_LLAMA_CPP or re.search(r"(^|\.)blk\.\d", name):
        return None
    if _OUTER_LAYER.match(name):
        return "an input, output or embedding layer, which image models need in floats"
    if name.endswith((".gate.weight", ".modulation.weight")):
        return "a gate, which image models need in floats"
    return "not a plain matrix, so image models need it in floats" if axes > 2 else None
