"""Gemma 3, Gemma 4 and Qwen3.5 become compressed-tensors checkpoints that transformers runs."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import nqk
from nqk._containers.safetensors.model_types import MIXTURES, MULTIMODAL
from tests.containers.gguf.family_cases import config_of
from tests.support.tiny_models import as_users_run_it, check_loads, restores_on_loading

pytestmark = [
    pytest.mark.torch,
    pytest.mark.filterwarnings("ignore:::(torch|transformers|compressed_tensors)"),
]

CAUSAL, WHOLE = transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
TOWER |= {"num_hidden_layers": 1}
QWEN = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 2}
QWEN |= {"out_hidden_size": 64, "num_position_embeddings": 4}
GEMMA_4 = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 4}
# The language model's case, and the settings of the vision model beside it.
MODELS = {
    "gemma3": ("gemma 3", TOWER | {"image_size": 32}),
    "gemma4": ("gemma 4 with shared keys", GEMMA_4),
    "gemma4_text": ("gemma 4 with experts", None),
    "gemma4_unified": ("gemma 4", {"mm_embed_dim": 32, "output_proj_dims": 32, "patch_size": 4}),
    "gemma4_unified_text": ("gemma 4", None),
    "qwen3_5": ("qwen3.5", QWEN),
    "qwen3_5_text": ("qwen3.5", None),
    "qwen3_5_moe": ("qwen3.5 with experts", QWEN),
    "qwen3_5_moe_text": ("qwen3.5 with experts", None),
}


def save(folder, model_type, **options):
    case, vision = MODELS[model_type]
    settings = config_of(case, vocab_size=96, pad_token_id=0).to_dict()
    del settings["model_type"]
    if vision:
        settings = {"text_config": settings, "vision_config": vision}
    auto = WHOLE if vision else CAUSAL
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    model.save_pretrained(folder, **options)
    return auto


def rewrite(folder, change):
    file = folder / "model.safetensors"
    save_file(change(load_file(file)), file, {"format": "pt"})


def is_listed(folder, name, key):
    section = json.loads((folder / "config.json").read_text())["quantization_config"]
    patterns = section["ignore"] if key == "ignore" else section["config_groups"]["group_0"][key]
    return any(re.match(pattern.removeprefix("re:"), name) for pattern in patterns)


@pytest.mark.parametrize("model_type", sorted(MULTIMODAL))
def test_it_loads_and_generates(tmp_path, model_type):
    auto = save(source := tmp_path / "source", model_type)
    result = check_loads(auto, source, tmp_path, symmetric=model_type in MIXTURES)
    assert not restores_on_loading(tmp_path)
    for loader in {auto, CAUSAL}:
        runs = (as_users_run_it(loader, tmp_path / name) for name in ("quantized", "restored"))
        assert torch.equal(*runs)
    quantized = " ".join(tensor.name for tensor in result.tensors if tensor.quantized)
    assert not re.search(r"vision|visual|in_proj_[ab]\.", quantized)


@pytest.mark.parametrize("model_type", ["gemma3", "gemma4", "qwen3_5_moe"])
def test_every_matrix_can_be_included(tmp_path, model_type):
    auto = save(source := tmp_path / "source", model_type)
    check_loads(auto, source, tmp_path, symmetric=True, include="*")


def test_the_servers_find_their_layers(tmp_path):
    save(source := tmp_path / "source", "qwen3_5")
    rewrite(source, lambda old: old | {"mtp.layers.0.mlp.up_proj.weight": torch.ones(96, 64)})
    nqk.quantize_file(source, out := tmp_path / "out", "int4")
    for prefix in ("language_model.model", "model.language_model", "model"):
        assert is_listed(out, f"{prefix}.layers.0.linear_attn.in_proj_qkvz", "targets")
        assert is_listed(out, f"{prefix}.layers.0.linear_attn.in_proj_ba", "ignore")
    for name in ("visual.blocks.0.attn.qkv_proj", "mtp.layers.0.mlp.gate_up_proj"):
        assert (is_listed(out, name, "ignore"), is_listed(out, name, "targets")) == (True, False)


def test_stacked_experts_and_nested_names_give_the_usual_output(tmp_path):
    def nested(name):
        return name.replace(".language_model.", ".language_model" * 3 + ".").replace(
            ".visual.", ".language_model.visual."
        )

    save(tmp_path / "usual", "qwen3_5_moe")
    save(odd := tmp_path / "odd", "qwen3_5_moe", save_original_format=False)
    rewrite(odd, lambda old: {nested(name): tensor for name, tensor in old.items()})
    found = []
    for name in ("usual", "odd"):
        nqk.quantize_file(tmp_path / name, tmp_path / "out" / name, "int4")
        found.append(load_file(tmp_path / "out" / name / "model.safetensors"))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert "model.language_model.layers.1.mlp.experts.3.up_proj.weight_packed" in found[1]


def test_stacked_experts_can_be_excluded(tmp_path):
    auto = save(source := tmp_path / "source", "qwen3_5_moe", save_original_format=False)
    check_loads(auto, source, tmp_path, symmetric=True, exclude="experts")
    assert is_listed(tmp_path / "quantized", "model.layers.0.mlp.experts.0.up_proj", "ignore")


def test_mlxs_names_are_refused(tmp_path):
    save(source := tmp_path / "source", "qwen3_5_text")
    rewrite(source, lambda old: {f"language_model.{name}": t for name, t in old.items()})
    with pytest.raises(nqk.CheckpointError, match="MLX's tensor names"):
        nqk.quantize_file(source, tmp_path / "out", "int4")
