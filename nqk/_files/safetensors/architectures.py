"""How transformers loads a compressed checkpoint of each `model_type`. Host tests prove each."""

_LINEAR = """
    albert apertus arcee bart bert biogpt bloom camembert codegen cohere cohere2 deberta deberta-v2
    distilbert electra ernie4_5 exaone4 gemma gemma2 gemma3_text glm glm4 gpt_neo gpt_neox gptj
    granite helium lfm2 llama m2m_100 marian mbart ministral mistral mpnet mpt nemotron olmo olmo2
    olmo3 opt pegasus persimmon phi phi3 qwen2 qwen3 roberta seed_oss smollm3 stablelm starcoder2
    xglm xlm-roberta
"""

MIXTURES = frozenset({"mixtral", "olmoe", "qwen2_moe", "qwen3_moe"})
"""transformers merges their experts as it loads them, which only some schemes survive."""

RESTORED_ON_LOADING = frozenset(
    {"falcon", "gpt2", "gpt_bigcode", "modernbert", "mt5", "openai-gpt", "t5", "umt5"}
)
"""These hold their matrices transposed, or read them from outside their layers. They load only
if the config has transformers restore every weight as it reads it."""

MODEL_TYPES = MIXTURES | RESTORED_ON_LOADING | frozenset(_LINEAR.split())
"""In the others, each matrix of a block is a Linear layer under the name that the file gives."""
