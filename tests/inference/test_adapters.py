"""A model with an adapter beside it is run, and fitted, as transformers loads it."""

import json
import warnings

import peft
import pytest
import torch
import transformers

import nqk
from nqk._containers.registry import open_model
from nqk._inference.model import StreamedModel
from tests.calibration.support import HELD_OUT, SMALL, TEXT, compared, save_checkpoint

pytestmark = pytest.mark.torch

TOKENS = torch.arange(2, 130).reshape(2, -1)


@pytest.fixture(autouse=True)
def quiet_peft():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft|transformers")
        yield


def save_adapted(folder, model_type="llama", tied=False, **options):
    auto = save_checkpoint(folder, model_type, tie_word_embeddings=tied)
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(auto.from_pretrained(folder), config)
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data = parameter.data + 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def loaded_logits(folder, tokens=TOKENS):
    """transformers skips DoRA's magnitudes, so PEFT loads those."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if model.peft_config["default"].use_dora:
        weights = peft.load_peft_weights(str(folder))
        weights = {name.removeprefix("base_model.model."): w for name, w in weights.items()}
        peft.set_peft_model_state_dict(model, weights)
    return model.eval()(tokens).logits


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 3}},
        {"use_dora": True},
        {"modules_to_save": ["lm_head", "norm"], "tied": True},
        {"target_modules": ["embed_tokens", "v_proj"], "tied": True},
        {"model_type": "gpt2", "fan_in_fan_out": True, "bias": "all"},
    ],
    ids=str,
)
@torch.no_grad()
def test_the_model_is_the_one_that_transformers_loads(tmp_path, options):
    model = StreamedModel(open_model(str(save_adapted(tmp_path, **options))))
    with model.streaming():
        logits = model.network(TOKENS).logits
    torch.testing.assert_close(logits, loaded_logits(tmp_path), atol=2e-4, rtol=0)


def test_compare_sees_the_adapter(tmp_path):
    save_checkpoint(base := tmp_path / "base", "llama", tie_word_embeddings=False)
    assert compared(save_adapted(tmp_path / "tuned"), base).kl_divergence > 0.05


@pytest.mark.parametrize(
    "options",
    [{"use_dora": True}, {"target_modules": ["embed_tokens", "v_proj", "down_proj"], "tied": True}],
    ids=str,
)
def test_a_calibrated_base_takes_its_adapter_once(tmp_path, options):
    source = save_adapted(tmp_path / "tuned", **options)
    nqk.quantize_file(source, tmp_path / "plain", "int4")
    nqk.quantize_file(source, tmp_path / "fitted", "int4", calibrate=TEXT, **SMALL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokens = torch.tensor(tokenizer.encode(HELD_OUT.read_text())[:512]).reshape(8, -1)
    original = loaded_logits(source, tokens).log_softmax(-1)
    plain, fitted = (compared(source, tmp_path / n).kl_divergence for n in ("plain", "fitted"))
    assert fitted < 0.8 * plain
    loaded = loaded_logits(tmp_path / "fitted", tokens).log_softmax(-1)
    divergence = (original.exp() * (original - loaded)).sum(-1)[:, 32:-1].mean()
    assert float(divergence) == pytest.approx(fitted, rel=0.05)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"peft_type": "IA3"}, "is not of a LoRA adapter"),
        ({"init_lora_weights": "pissa"}, "with init_lora_weights"),
        ({"layer_replication": [[0, 2]]}, "with layer_replication"),
        ({"r": 5}, "does not fit"),
        ({"use_dora": True}, "fits no weight"),
        ({"alpha_pattern": {"(.*)*x": 1}}, "bad alpha_pattern"),
    ],
)
def test_an_adapter_that_nqk_cannot_run_is_refused(tmp_path, change, cause):
    path = save_adapted(tmp_path) / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(nqk.CheckpointError, match=cause):
        StreamedModel(open_model(str(tmp_path)))


def test_a_gguf_file_would_lack_the_adapter(tmp_path):
    with pytest.raises(nqk.CheckpointError, match="holds an adapter"):
        nqk.quantize_file(save_adapted(tmp_path / "tuned"), tmp_path / "out.gguf", "q8_0")
