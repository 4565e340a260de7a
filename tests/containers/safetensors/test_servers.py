"""vLLM and SGLang find their own layers in the config, and the summary says what they reject.

Neither is run. Both match a `re:` pattern from the start of a layer's name.
"""

import re

import pytest

import nqk
from tests.support.checkpoints import CONFIG, config_of, save_blocks


def matched(out, name):
    section = config_of(out)["quantization_config"]
    lists = {"targets": section["config_groups"]["group_0"]["targets"], "ignore": section["ignore"]}
    return [key for key in lists if any(re.match(p.removeprefix("re:"), name) for p in lists[key])]


def groups_of(out):
    return list(config_of(out)["quantization_config"]["config_groups"].values())


def as_experts(name):
    for new, old in (("w1", "gate_proj"), ("w2", "down_proj"), ("w3", "up_proj")):
        name = name.replace(f"mlp.{old}", f"block_sparse_moe.experts.0.{new}")
    return name


def test_joined_layers(tmp_path, out):
    assert not nqk.quantize_file(
        save_blocks(tmp_path / "in"), out, "int4", exclude="layers.1"
    ).notes
    for layer in ("self_attn.qkv_proj", "mlp.gate_up_proj", "mlp.down_proj"):
        found = [matched(out, f"model.layers.{n}.{layer}") for n in range(3)]
        assert found == [["targets"], ["ignore"], ["targets"]]


def test_mixtrals_experts(tmp_path, out):
    source = save_blocks(tmp_path / "in", CONFIG | {"model_type": "mixtral"}, as_experts)
    assert not nqk.quantize_file(source, out, "int4").notes
    assert groups_of(out)[0]["weights"]["symmetric"]
    for layer in ("gate_proj", "up_proj", "down_proj"):
        assert matched(out, f"model.layers.2.block_sparse_moe.experts.0.{layer}") == ["targets"]
    assert not nqk.quantize_file(source, out, "float8", force=True).notes
    dense, experts = groups_of(out)
    assert "input_activations" not in dense
    assert experts["input_activations"].items() >= {"strategy": "token", "dynamic": True}.items()


@pytest.mark.parametrize(
    ("format", "asked", "symmetric"),
    [("int8", None, True), ("uint8:32", None, True), ("int8", False, False), ("int4", None, False)],
)
def test_zero_points(tmp_path, out, format, asked, symmetric):
    nqk.quantize_file(save_blocks(tmp_path / "in"), out, format, symmetric=asked)
    assert groups_of(out)[0]["weights"]["symmetric"] is symmetric


def test_mxfp8_names_its_activations_for_sglang(tmp_path, out):
    nqk.quantize_file(save_blocks(tmp_path / "in"), out, "mxfp8")
    [group] = groups_of(out)
    assert group["input_activations"] == group["weights"] | {"dynamic": True}
    assert config_of(out)["quantization_config"]["dequantize"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"hidden_size": "64"}, "hidden_size must be a whole number"),
        ({"model_type": "qwen3_moe", "moe_intermediate_size": None}, "size must be a whole number"),
        ({"text_config": [1]}, "text_config must be an object"),
        ({"text_config": {"dtype": {}}}, "text_config: dtype must be a name"),
        ({"tie_word_embeddings": "no"}, "must be true or false"),
    ],
)
def test_a_config_that_no_loader_reads(tmp_path, out, settings, cause):
    with pytest.raises(nqk.CheckpointError, match=f"config.json.*{cause}"):
        nqk.quantize_file(save_blocks(tmp_path / "in", CONFIG | settings), out, "int4")


@pytest.mark.parametrize(
    ("format", "options", "cause"),
    [
        ("int8", {"symmetric": False}, "int8 with zero points"),
        ("int8", {}, None),
        ("int4", {"block": 16}, "only a `block` of 32, 64, 128 or row"),
        ("float8", {"block": 32}, "float8 in groups"),
        ("float8", {}, None),
        ("int4", {"exclude": "layers.2.*.k_proj"}, "quantized: model.layers.2.self_attn.qkv_proj."),
    ],
)
def test_choices_that_they_reject(tmp_path, out, format, options, cause):
    notes = nqk.quantize_file(
        save_blocks(tmp_path / "in"), out, format, dry_run=True, **options
    ).notes
    assert ["vLLM and SGLang" in note and cause in note for note in notes] == [True] * bool(cause)
