"""What the loaders of GGUF files expect of each `general.architecture`."""

import re

_LLAMA_CPP = """
    afmoe apertus arcee arctic arwkv7 baichuan bailingmoe bailingmoe2 bert bitnet bloom chameleon
    chatglm clip codeshell cogvlm cohere2 command-r dbrx deci deepseek deepseek2 deepseek2-ocr dots1
    dream ernie4_5 ernie4_5-moe eurobert exaone exaone-moe exaone4 falcon falcon-h1 gemma
    gemma-embedding gemma2 gemma3 gemma3n gemma4 glm-dsa glm4 glm4moe gpt-oss gpt2 gptj gptneox
    granite granitehybrid granitemoe grok grovemoe hunyuan-dense hunyuan-moe hunyuan_vl internlm2
    jais jais2 jamba jina-bert-v2 jina-bert-v3 kimi-linear lfm2 lfm2moe llada llada-moe llama
    llama-embed llama4 maincoder mamba mamba2 mimo2 minicpm minicpm3 minimax-m2 mistral3 mistral4
    modern-bert mpt nemotron nemotron_h nemotron_h_moe neo-bert nomic-bert nomic-bert-moe olmo olmo2
    olmoe openelm orion paddleocr pangu-embedded phi2 phi3 phimoe plamo plamo2 plamo3 plm qwen qwen2
    qwen2moe qwen2vl qwen3 qwen35 qwen35moe qwen3moe qwen3next qwen3vl qwen3vlmoe refact rnd1 rwkv6
    rwkv6qwen2 rwkv7 seed_oss smallthinker smollm3 stablelm starcoder starcoder2 step35 t5 t5encoder
    wavtokenizer-dec xverse
"""
RUN_BY_LLAMA_CPP = frozenset(_LLAMA_CPP.split())
"""As of b9222. The others are mostly image and video models, whose loaders go by shapes."""

_PLAIN = """
    falcon gemma gemma2 gemma3 gpt2 gptneox granite granitemoe llama mistral3 olmo2 olmoe phi2 phi3
    qwen2 qwen2moe qwen3 qwen3moe smollm3 stablelm starcoder2
"""
PLAIN_DECODERS = frozenset(_PLAIN.split())
"""These end in a norm, and each of their blocks has a feed-forward network."""

UNEVEN = frozenset({"deci", "gemma3n", "gemma4"})
"""Some of their blocks lack layers that the others have, or have none at all."""

CORE_LAYER = re.compile(
    r"\.(attn_([qkv]|qkv|output)|ffn_(up|down|gate|gate_inp)(_exps)?|ssm_(in|out)|\w+_norm)\.weight"
)
"""A block has these whenever the others of its kind do. Sinks, for example, may come and go."""

# The input, output and embedding layers that ComfyUI-GGUF's own quantizer keeps in floats.
_OUTER_LAYER = re.compile(
    r"(model\.diffusion_model\.|net\.)?"
    r"((?!token_embd|per_layer)\w*emb\w*|\w+_in|\w+_projection|\w+_refiner|(conv|proj|norm)_out"
    r"|final_(layer|linear)|head|out|adaln_single|patchify_proj|init_x_linear|cond_seq_linear|modF"
    r"|input_blocks\.0)\."
)


def longest_name(architecture: str) -> int:
    """In bytes. The programs for image models raise ggml's limit."""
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
