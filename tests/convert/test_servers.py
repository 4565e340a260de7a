"""vLLM and SGLang find their own layers in the config, and the summary says what they reject.

Neither is run. Both match a `re:` pattern from the start of a layer's name.
"""

import re

import pytest

import nqk
from tests.convert.support import CONFIG, config_of, save_blocks


def matched(out, name):
    section = config_of(out)["quantization_config"]
    lists = {"targets": section["config_groups"]["group_0"]["targets"], "ignore": section["ignore"]}
    return [key for key in lists if any(re.match(p.removeprefix("re:"), name) for p in lists[key])]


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
    assert not nqk.quantize_file(source, out, "int4", symmetric=True).notes
    for layer in ("gate_proj", "up_proj", "down_proj"):
        assert matched(out, f"model.layers.2.block_sparse_moe.experts.0.{layer}") == ["targets"]
    assert "float8 experts" in nqk.quantize_file(source, out, "float8", force=True).notes[0]


@pytest.mark.parametrize(
    ("format", "options", "cause"),
    [
        ("int8", {}, "int8 with zero points"),
        ("int8", {"symmetric": True}, None),
        ("int4", {"block": 16}, "only --block 32, 64, 128 or row"),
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
