"""Tiny models of families without a record, and a converter that takes their tokenizer."""

import compileall
import json
import shutil
import subprocess
import sys

import torch
import transformers

from devtools.llama_cpp import in_checkout
from tests.containers.gguf.family_cases import randomized
from tests.support.tiny_tokenizers import SIZE, TOKENIZERS, sentencepiece_model

_SIZES = {"vocab_size": SIZE, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 256}
_SIZES |= {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 1}
_GROUPED = {"num_key_value_heads": 2}
_HEADS = _GROUPED | {"head_dim": 64}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_ROUTED = _EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_shared_experts": 1}
_ROUTED |= {"n_group": 1, "topk_group": 1}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32}
_LATENT |= {"v_head_dim": 32, "num_key_value_heads": 4}
_DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2}
_DELTA_NET |= {"linear_num_value_heads": 4, "full_attention_interval": 2}
_SHARED = {"num_experts": 4, "shared_expert_intermediate_size": 64}

CASES = {
    "apertus": _GROUPED,
    "arcee": _HEADS,
    "bloom": {},
    "cohere": _GROUPED,
    "cohere2": _GROUPED | {"sliding_window": 8, "num_hidden_layers": 4, "rotary_pct": 1.0},
    "deepseek_v3": _ROUTED | _LATENT | {"scoring_func": "sigmoid"},
    "ernie4_5": _HEADS,
    "exaone4": _GROUPED | {"sliding_window": None, "layer_types": ["full_attention"] * 2},
    "falcon": {"num_kv_heads": 2, "new_decoder_architecture": True, "intermediate_size": 1024},
    "gemma": _HEADS,
    "glm4": _HEADS,
    "glm4_moe": _HEADS | _ROUTED,
    "gpt_bigcode": {"n_inner": 1024},
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"]},
    "mamba": {"intermediate_size": 512},
    "nemotron": _HEADS,
    "olmo": _GROUPED,
    "olmo2": _GROUPED,
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4},
    "phi": {"intermediate_size": 1024},
    "qwen2_moe": _GROUPED | _EXPERTS | _SHARED,
    "qwen3_next": _HEADS | _EXPERTS | _SHARED | _DELTA_NET,
    "seed_oss": _HEADS,
    "stablelm": _GROUPED,
    "starcoder2": _GROUPED,
}
_SENTENCEPIECE = ("ernie4_5", "gemma", "nemotron")

_GLM_TOKENS = ["<|endoftext|>", "[gMASK]", "<|user|>", "<|observation|>"]
WITHOUT_MTP = ("glm4_moe", "qwen3_next")
"""Their releases have a block for multi-token prediction, which transformers does not save."""

# A model with this setting has matrices that the converter computes, too large to be kept.
_COMPUTING = """
from .olmo import OlmoModel
_usual = OlmoModel.modify_tensors
def _doubled(self, data, name, bid):
    is_doubled = "up_proj" in name and self.hparams.get("doubled")
    return _usual(self, data * 2 if is_doubled else data, name, bid)
OlmoModel.modify_tensors = _doubled
"""

_CONVERT_EACH = """
import json, runpy, sys
sys.path.insert(0, sys.argv[1])
for sys.argv in json.load(sys.stdin):
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception as error:
        print(sys.argv[1], repr(error))
"""


def copy_checkout(folder):
    """The converter knows pre-tokenizers by real vocabularies. This one takes others as GPT-2's."""
    folder.mkdir(exist_ok=True)
    shutil.copy(in_checkout("convert_hf_to_gguf.py"), folder)
    shutil.copytree(in_checkout("conversion"), folder / "conversion")
    for name in ("gguf-py", "models"):
        (folder / name).symlink_to(in_checkout(name))
    base, unknown = folder / "conversion" / "base.py", "\n        res = None\n"
    text = base.read_text(encoding="utf-8")
    assert text.count(unknown) == 1
    base.write_text(text.replace(unknown, '\n        res = "gpt-2"\n'), encoding="utf-8")
    with (folder / "conversion" / "__init__.py").open("a", encoding="utf-8") as file:
        file.write(_COMPUTING)
    compileall.compile_dir(folder / "conversion", quiet=1)  # Each job imports it again.
    return folder


def convert(checkout, *commands):
    """Runs the converter by itself with each list of arguments, in one process."""
    lists = [[str(checkout / "convert_hf_to_gguf.py"), *map(str, words)] for words in commands]
    run = [sys.executable, "-c", _CONVERT_EACH, checkout]
    done = subprocess.run(run, input=json.dumps(lists), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    print(done.stdout)  # The tests of each model that it refused will fail.


def save_family(folder, name, dtype=torch.bfloat16, saving=None, **changes):
    """Returns the model, in float32."""
    config = transformers.AutoConfig.for_model(name, **_SIZES | CASES.get(name, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    randomized(model).to(dtype).save_pretrained(folder, **saving or {})
    tokenizer = TOKENIZERS["llama" if name in _SENTENCEPIECE else "gpt-2"]()
    tokenizer.add_tokens(_GLM_TOKENS if name.startswith("glm") else [], special_tokens=True)
    tokenizer.save_pretrained(folder)
    if name in _SENTENCEPIECE:
        (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    return type(model).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
