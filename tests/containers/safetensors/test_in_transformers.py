"""transformers loads what `quantize_file` writes, and computes what our own weights give."""

import json
import re

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import nqk
from nqk._containers.safetensors.model_types import (
    MIXTURES,
    MODEL_TYPES,
    MULTIMODAL,
    NOT_LINEAR,
    RUN_IN_PARTS,
)
from tests.support.tiny_models import (
    add_tokenizer,
    as_users_run_it,
    check_loads,
    outputs,
    restores_on_loading,
    save_tiny,
)

# The hosts warn of their own deprecations as they are imported and run.
pytestmark = [
    pytest.mark.torch,
    pytest.mark.filterwarnings(
        "ignore:::(torch|transformers|compressed_tensors|sentence_transformers)"
    ),
]

MAIN_TYPES = ("llama", "gpt2", "bert")
SCHEMES = [
    *((f, block, s) for f in ("int4", "int8") for block in (32, -1) for s in (False, True)),
    *(("float8_e4m3fn", block, True) for block in (32, -1)),
]
SETTINGS = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    **{name: {"num_experts": 4, "num_experts_per_tok": 2} for name in MIXTURES},
    "granitemoe": {"num_local_experts": 4},
}


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.mark.parametrize("model_type", MAIN_TYPES)
@pytest.mark.parametrize(("format", "block", "symmetric"), SCHEMES)
def test_every_scheme(source, tmp_path, model_type, format, block, symmetric):
    auto = save_tiny(source, model_type, shard_size="100kB")
    check_loads(auto, source, tmp_path, format, block, symmetric)


@pytest.mark.parametrize("model_type", MAIN_TYPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("format", ["int4", "int8", "float8_e4m3fn"])
def test_16_bit_models(source, tmp_path, model_type, dtype, format):
    check_loads(save_tiny(source, model_type, dtype), source, tmp_path, format)


@pytest.mark.parametrize("model_type", sorted(MODEL_TYPES - MULTIMODAL))
def test_every_model_type(source, tmp_path_factory, model_type):
    auto = save_tiny(source, model_type, **SETTINGS.get(model_type, {}))
    usual, everything = tmp_path_factory.mktemp("usual"), tmp_path_factory.mktemp("everything")
    check_loads(auto, source, usual, symmetric=model_type in MIXTURES)
    assert restores_on_loading(usual) == (model_type in NOT_LINEAR | RUN_IN_PARTS)
    assert torch.equal(*(as_users_run_it(auto, usual / name) for name in ("quantized", "restored")))
    check_loads(auto, source, everything, symmetric=model_type in MIXTURES, include="*")


@pytest.mark.parametrize("format", ["int8", "float8_e4m3fn"])
def test_experts_by_rows(source, tmp_path, format):
    auto = save_tiny(source, "mixtral", **SETTINGS["mixtral"])
    check_loads(auto, source, tmp_path, format, block=-1, symmetric=True)
    assert torch.equal(*(as_users_run_it(auto, tmp_path / n) for n in ("quantized", "restored")))


@pytest.mark.parametrize(("format", "error"), [("mxfp4", 0.25), ("mxfp6", 0.06)])
def test_microscaled_experts(source, tmp_path, format, error):
    auto = save_tiny(source, "qwen3_moe", torch.bfloat16, **SETTINGS["qwen3_moe"])
    nqk.quantize_file(source, out := tmp_path / "out", format)
    before, after = (outputs(auto, folder).float() for folder in (source, out))
    assert 0 < (after - before).norm() < error * before.norm()
    model = auto.from_pretrained(out)
    assert model.generate(torch.tensor([[2, 3]]), min_new_tokens=3, max_new_tokens=3).numel() == 5


@pytest.mark.parametrize(
    "choices",
    [{"block": -1}, {"exclude": ["layers.1", "k_proj"]}, {"include": "lm_head"}],
    ids=str,
)
def test_odd_sizes_and_choices(source, tmp_path, choices):
    auto = save_tiny(source, "llama", intermediate_size=75)
    check_loads(auto, source, tmp_path, **choices)
    assert not restores_on_loading(tmp_path)


@pytest.mark.parametrize("model_type", MAIN_TYPES)
def test_loaded_under_another_head(source, tmp_path_factory, model_type):
    """A head adds a prefix to the modules' names, and Linear layers that are not in the file."""
    with_head = save_tiny(source / "headed", model_type)
    save_tiny(source / "bare", model_type, auto=transformers.AutoModel)
    check_loads(transformers.AutoModel, source / "headed", tmp_path_factory.mktemp("bare"))
    work = tmp_path_factory.mktemp("headed")
    nqk.quantize_file(source / "bare", work / "quantized", "int4")
    models = [
        auto.from_pretrained(work / "quantized") for auto in (with_head, transformers.AutoModel)
    ]
    tokens = torch.arange(8).reshape(1, -1)
    states = [model(tokens, output_hidden_states=True).hidden_states[-1] for model in models]
    assert torch.equal(*states)


def test_every_target_matches_some_layer(source, tmp_path):
    """transformers would warn of one that does not."""
    auto = save_tiny(source, "llama")
    nqk.quantize_file(source, tmp_path / "out", "int4")
    section = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    names = [name for name, _ in auto.from_pretrained(source).named_modules()]
    for target in section["config_groups"]["group_0"]["targets"]:
        assert any(re.match(target.removeprefix("re:"), name) for name in names), target


def test_cast_loads_in_its_new_type(source, tmp_path):
    auto = save_tiny(source, "llama", shard_size="100kB")
    nqk.quantize_file(source, tmp_path / "cast", "bfloat16")
    expected = outputs(auto, source, dtype=torch.bfloat16)
    assert torch.equal(outputs(auto, tmp_path / "cast"), expected)


def test_what_a_cast_excludes_loads_as_it_was(source, tmp_path):
    auto = save_tiny(source, "llama")
    nqk.quantize_file(source, tmp_path / "cast", "float16", exclude="lm_head")
    heads = (auto.from_pretrained(folder).lm_head.weight for folder in (source, tmp_path / "cast"))
    torch.testing.assert_close(*heads, rtol=0, atol=0)


@pytest.mark.parametrize("model_type", ["bert", "qwen3"])
def test_a_sentence_model_keeps_its_modules(source, tmp_path, model_type):
    save_tiny(base := tmp_path / "base", model_type, auto=transformers.AutoModel)
    add_tokenizer(base)
    parts = modules.Transformer(str(base)), modules.Pooling(64, "max"), modules.Dense(64, 8)
    SentenceTransformer(modules=parts, device="cpu").save(str(source), create_model_card=False)
    nqk.quantize_file(source, tmp_path / "out", "int8")
    before, after = (
        SentenceTransformer(str(folder), device="cpu").encode(["a b a"], convert_to_tensor=True)
        for folder in (source, tmp_path / "out")
    )
    assert before.shape == after.shape == (1, 8)
    assert 0 < (before - after).norm() < 0.02 * before.norm()


@pytest.mark.parametrize(("model_type", "format"), [("glm4_moe", "bfloat16"), ("t5", "float16")])
def test_a_cast_keeps_what_transformers_loads_wide(source, tmp_path, model_type, format):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2} if model_type != "t5" else {}
    auto = save_tiny(source, model_type, **experts)
    nqk.quantize_file(source, tmp_path / "cast", format)
    cast = auto.from_pretrained(tmp_path / "cast").state_dict()
    expected = auto.from_pretrained(source, dtype=getattr(torch, format)).state_dict()
    assert any(tensor.dtype == torch.float32 for tensor in expected.values())
    torch.testing.assert_close(cast, expected, rtol=0, atol=0)
