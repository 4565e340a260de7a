"""A merged adapter has the weights of PEFT's `merge_and_unload`, and runs as it was trained."""

import copy

import gguf
import peft
import pytest
import torch
import transformers

import nqk
from tests.calibration.support import SMALL, TEXT, compared, save_checkpoint
from tests.containers.gguf.family_cases import distance, save_case
from tests.support.checkpoints import config_of, stored

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]

AUTO = transformers.AutoModelForCausalLM
TOKENS = torch.arange(2, 66).reshape(2, -1)
TABLES = ["embed_tokens", "lm_head"]
TIED = {"tie_word_embeddings": True}


def trained(model, folder, saving=None, **options):
    """Returns the PEFT model that is saved in the folder."""
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options)
    torch.manual_seed(1)
    model = peft.get_peft_model(model, config)
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, **saving or {})
    return model.eval()


def merged_both_ways(tmp_path, model_type, settings, options):
    """The trained model's logits, PEFT's merged model, and nqk's."""
    save_checkpoint(tmp_path / "base", model_type, **settings)
    model, options = AUTO.from_pretrained(tmp_path / "base"), copy.deepcopy(options)
    if tokens := options.pop("tokens", None):
        model.resize_token_embeddings(tokens, mean_resizing=False)
    model = trained(model, tmp_path / "lora", **options)
    nqk.quantize_file(tmp_path / "lora", tmp_path / "out", "float32")
    ours, report = AUTO.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        torch.testing.assert_close(ours(TOKENS).logits, model(TOKENS).logits, atol=1e-4, rtol=0)
    return model.merge_and_unload(), ours


@pytest.mark.parametrize(
    ("model_type", "settings", "options"),
    [
        ("llama", {}, {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "lora_alpha": 3}),
        ("llama", {}, {"alpha_pattern": {r"^model.layers.1.mlp.up_proj": 30, "v_proj": 1}}),
        ("llama", {}, {"use_dora": True, "target_modules": [*TABLES, "down_proj"]}),
        (
            "llama",
            {},
            {
                "saving": {"safe_serialization": False},
                "layers_to_transform": 1,
                "target_modules": ["q_proj"],
            },
        ),
        ("llama", {}, {"init_lora_weights": "mica"}),
        ("llama", {}, {"velora_config": {"num_groups": 4}}),
        ("llama", {}, {"monteclora_config": {"num_samples": 2}}),
        ("llama", {}, {"tokens": 270, "modules_to_save": [*TABLES, "norm"]}),
        ("llama", {}, {"tokens": 270, "target_modules": TABLES}),
        ("llama", {}, {"tokens": 250}),
        ("llama", {}, {"trainable_token_indices": {"embed_tokens": [5, 3], "lm_head": [4]}}),
        ("llama", TIED, {"tokens": 270}),
        ("llama", TIED, {"tokens": 270, "trainable_token_indices": [3, 260]}),
        ("llama", TIED, {"tokens": 270, "trainable_token_indices": {"embed_tokens": [3, 260]}}),
        ("llama", TIED, {"tokens": 270, "modules_to_save": ["lm_head"]}),
        ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
        ("llama", TIED, {"modules_to_save": TABLES, "ensure_weight_tying": True}),
        ("qwen2", {}, {"lora_bias": True, "target_modules": ["q_proj"], "bias": "lora_only"}),
        ("gpt2", {}, {"use_dora": True, "bias": "all"}),
        ("gpt_neox", {}, {"tokens": 270}),
        ("mixtral", {"num_local_experts": 3}, {}),
        ("granitemoe", {"num_local_experts": 3}, {"target_parameters": ["experts.down_proj"]}),
        (
            "qwen3_moe",
            {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
            {"target_parameters": ["experts.down_proj", "experts.gate_up_proj", "gate.weight"]},
        ),
        (
            "gpt_oss",
            {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 64},
            {"target_modules": [], "target_parameters": ["down_proj", "gate_up_proj"]},
        ),
    ],
    ids=str,
)
def test_the_weights_are_pefts(tmp_path, model_type, settings, options):
    theirs, ours = merged_both_ways(tmp_path, model_type, settings, options)
    # torch's last float32 bit depends on its BLAS, the matrix's shape and how it sums a norm.
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-7, rtol=1e-6)
    assert ours.config.tie_word_embeddings == theirs.config.tie_word_embeddings


@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({"target_modules": ["embed_tokens"], "tokens": 270}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": TABLES, "ensure_weight_tying": True}, True),
    ],
    ids=str,
)
def test_a_lora_on_tied_weights_gives_the_model_that_was_trained(tmp_path, options, stays_tied):
    merged_both_ways(tmp_path, "llama", TIED, options)
    assert config_of(tmp_path / "out")["tie_word_embeddings"] == stays_tied


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_base_gets_pefts_bytes(tmp_path, dtype):
    save_checkpoint(base := tmp_path / "base", "llama")
    AUTO.from_pretrained(base, dtype=dtype).save_pretrained(base)
    model = trained(AUTO.from_pretrained(base), tmp_path / "lora", r=16, lora_alpha=21)
    nqk.quantize_file(tmp_path / "lora", tmp_path / "out", dtype)
    ours, theirs = AUTO.from_pretrained(tmp_path / "out"), model.merge_and_unload()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)


def test_stacked_experts_are_merged_before_they_are_split(tmp_path):
    save_case(base := tmp_path / "base", "qwen3.5 with experts")
    model = AUTO.from_pretrained(base)
    model.save_pretrained(base, save_original_format=False)
    trained(model, lora := tmp_path / "lora", target_parameters=["gate_up_proj", "down_proj"])
    nqk.quantize_file(lora, tmp_path / "merged", "float32")
    assert any(name.endswith("experts.gate_up_proj") for name in stored(tmp_path / "merged"))
    for source in ("lora", "merged"):
        nqk.quantize_file(tmp_path / source, tmp_path / f"{source}8", "int8")
    assert stored(tmp_path / "lora8") == stored(tmp_path / "merged8")


def test_a_bare_encoder_with_convolutions(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.Wav2Vec2Config(
        **sizes, num_hidden_layers=1, conv_dim=(8, 8), conv_stride=(2, 2), conv_kernel=(3, 3)
    )
    transformers.Wav2Vec2ForCTC(config).save_pretrained(tmp_path / "base")
    model = transformers.Wav2Vec2Model.from_pretrained(tmp_path / "base")
    model = trained(model, tmp_path / "lora", target_modules=["1.conv", "q_proj"], use_dora=True)
    nqk.quantize_file(tmp_path / "lora", tmp_path / "out", "float32")
    ours = transformers.Wav2Vec2Model.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(ours.state_dict(), model.merge_and_unload().state_dict())


@pytest.mark.patched_libraries
@pytest.mark.parametrize(("kind", "is_nested"), [("nf4", True), ("fp4", False)])
def test_a_4_bit_base_is_restored_as_bitsandbytes_does(tmp_path, kind, is_nested):
    save_checkpoint(tmp_path / "wide", "llama")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=is_nested
    )
    AUTO.from_pretrained(tmp_path / "wide", quantization_config=config).save_pretrained(
        base := tmp_path / "base"
    )
    trained(AUTO.from_pretrained(base), tmp_path / "lora")
    result = nqk.quantize_file(tmp_path / "lora", tmp_path / "out", "float32")
    assert f"merged into {base}, whose 4-bit weights were restored" in result.notes[0]
    theirs = peft.PeftModel.from_pretrained(
        AUTO.from_pretrained(base).dequantize(), tmp_path / "lora"
    )
    ours = AUTO.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(ours.state_dict(), theirs.merge_and_unload().state_dict())


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", ["llama 3", "qwen3.5 with experts", "gpt-2"])
def test_llama_cpp_runs_the_trained_model(tmp_path, name):
    save_case(base := tmp_path / "base", name)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(base), AUTO.from_pretrained(base)
    tokenizer.add_tokens(
        [f"<new {n}>" for n in range(model.config.vocab_size + 1 - len(tokenizer))]
    )
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tokenizer.save_pretrained(lora := tmp_path / "lora")
    model = trained(model, lora, modules_to_save=["lm_head"])
    nqk.quantize_file(lora, file := tmp_path / "out.gguf", "F32")
    assert distance(model, file) < 0.01
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.tokens"].contents(-1).startswith("<new")


@pytest.mark.parametrize(("name", "options"), [("a", {"format": "int4"}), ("a.gguf", {"bits": 6})])
def test_calibration_and_compare_run_the_merged_model(tmp_path, name, options):
    save_checkpoint(base := tmp_path / "base", "llama", **TIED)
    trained(AUTO.from_pretrained(base), lora := tmp_path / "lora", modules_to_save=["lm_head"])
    nqk.quantize_file(lora, plain := tmp_path / f"plain-{name}", **options)
    nqk.quantize_file(lora, fitted := tmp_path / name, calibrate=TEXT, **SMALL, **options)
    divergences = [compared(lora, other).kl_divergence for other in (fitted, plain, base)]
    assert divergences[0] < divergences[1] < divergences[2] / 3
