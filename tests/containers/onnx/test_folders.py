"""Folders and hub models as the source of ONNX, and a folder as its destination."""

import json

import numpy as np
import pytest

import nqk
from nqk._containers.onnx_folders.names import choose_graphs
from nqk._model.folders import Folder
from tests.cli.test_hub import NAME, hub, no_hub, report_from  # noqa: F401
from tests.support.checkpoints import add_files, contents, save_llama
from tests.support.onnx_exports import IDS, output_of, save_export
from tests.support.overlays import run_under

PARTS = "onnx/decoder_model_merged.onnx", "onnx/encoder_model.onnx"
VARIANTS = "quantized", "fp16", "q4f16", "bnb4", "O3", "qint8_avx512_vnni", "quint8_avx2"
USUAL = "onnx/model.onnx", *(f"onnx/model_{variant}.onnx" for variant in VARIANTS)


def assert_is_copy_of(quantized, original):
    assert 0 < np.abs(output_of(quantized) - output_of(original)).max() < 0.1


@pytest.mark.parametrize(
    ("names", "pattern", "chosen"),
    [
        ((*USUAL, "model.onnx", "onnx/text_model.onnx"), "*", USUAL[:1]),
        ((*USUAL, "model.onnx"), "model.onnx", ["model.onnx"]),
        (USUAL[1:], "*", ["onnx/model_fp16.onnx"]),
        (USUAL, "model_O3", ["onnx/model_O3.onnx"]),
        ((*PARTS, "onnx/decoder_model.onnx", "onnx/encoder_model_q4.onnx"), "*", PARTS),
        (("net.onnx", "net.int8.onnx", "._net.onnx"), "*", ["net.onnx"]),
        (("en/a/low/a.onnx", "en/b/low/b.onnx"), "*/b/*", ["en/b/low/b.onnx"]),
    ],
)
def test_which_files_are_read(tmp_path, names, pattern, chosen):
    assert choose_graphs(Folder(add_files(tmp_path, *names)), pattern) == list(chosen)


@pytest.mark.parametrize(
    ("names", "name", "options", "cause"),
    [
        (["a.onnx", "b.onnx"], "out.onnx", {}, r"models \(a.onnx, b.onnx\).*onnx_file='a.onnx'"),
        (["a/model.onnx", "b/model.onnx"], "out", {}, "several ONNX models"),
        (PARTS, "out.onnx", {}, "only into a folder.*onnx_file='onnx/decoder"),
        (PARTS, "out", {"shard_by_shard": True}, "applies only to a hub name"),
        (PARTS, "out", {"exclude": "typo"}, "'typo' matches no tensor"),
        (PARTS, "out", {"exclude": "*"}, "no tensor can be quantized"),
        (["a.onnx"], "out", {"onnx_file": "b"}, "'b' matches none of .*: a.onnx"),
        (["a.onnx"], "out.gguf", {}, "does not write a .gguf file from ONNX"),
        (["deep/a.onnx"], "out", {}, "no config.json with it.*in .onnx"),
    ],
)
def test_refusals(tmp_path, out, names, name, options, cause):
    source = save_export(tmp_path / "source", *names)
    with pytest.raises(ValueError, match=cause):
        nqk.quantize_file(source, out.with_name(name), "int8", **options)
    assert not any(out.parent.iterdir())


def test_beside_a_checkpoint_onnx_is_read_when_it_is_asked_for(tmp_path, out):
    source = save_llama(save_export(tmp_path / "source"))
    nqk.quantize_file(source, out, "int8")
    assert any(out.glob("*.safetensors"))
    nqk.quantize_file(source, file := out.with_suffix(".onnx"), "int8")
    assert_is_copy_of(file, source / "onnx/model.onnx")
    nqk.quantize_file(source, folder := out.with_name("folder"), "int4", onnx_file="model")
    assert contents(folder).keys() == {"config.json", "tokenizer.json", "onnx/model_q4.onnx"}
    nqk.quantize_file(source, folder, "float16", standard_ops=True, force=True)
    assert (folder / "onnx/model_fp16.onnx").exists()


@pytest.mark.parametrize("named", ["", "onnx/model.onnx"])
def test_a_folder_gets_the_loaders_files_and_settings(tmp_path, out, named):
    theirs = {"dtype": "fp32", "device_config": {"wasm": {"dtype": "q4", "other": 1}}}
    config = {"transformers.js_config": theirs, "_name_or_path": "/home/me"}
    source = save_export(tmp_path / "source", *USUAL[:2], external=True, config=config)
    add_files(source, "tokenizer.json", "README.md", ".env")
    nqk.quantize_file(source / named, out, "int8")
    graph = "onnx/model_quantized.onnx"
    kept = {"config.json", "tokenizer.json", "README.md"}
    assert contents(out).keys() == {*kept, graph, f"{graph}_data"}
    config = json.loads((out / "config.json").read_text())
    assert "_name_or_path" not in config
    assert config["transformers.js_config"] == {
        "dtype": "q8",
        "device_config": {"wasm": {"other": 1}},
        "use_external_data_format": {"model_quantized.onnx": 1},
    }
    assert_is_copy_of(out / graph, source / "onnx/model.onnx")


def test_several_graphs_are_quantized_together(tmp_path, out):
    source = save_export(tmp_path / "source", *PARTS, "onnx/decoder_model.onnx")
    result = nqk.quantize_file(source, out, "int8", exclude="table")
    quantized = {tensor.name for tensor in result.tensors if tensor.quantized}
    assert quantized >= {"encoder_model/w", "decoder_model_merged/w"}
    assert "Left out, of the source's graphs: decoder_model." in result.notes
    for name in PARTS:
        assert_is_copy_of(out / name.replace(".onnx", "_quantized.onnx"), source / name)


def test_force_replaces_an_earlier_output_and_no_float_model(tmp_path, out):
    source, other = save_export(tmp_path / "source"), save_export(tmp_path / "other")
    nqk.quantize_file(source, out, "int8")
    nqk.quantize_file(source, out, "int4", force=True)
    assert contents(out).keys() == {"config.json", "onnx/model_q4.onnx"}
    with pytest.raises(nqk.CheckpointError, match=r"holds onnx/model\.onnx"):
        nqk.quantize_file(source, other, "int4", force=True)
    with pytest.raises(nqk.CheckpointError, match="the source"):
        nqk.quantize_file(source, source, "int4", force=True)


def test_a_hub_model_gives_only_what_is_needed_and_then_serves_offline(
    report_from,  # noqa: F811
    hub,  # noqa: F811
    no_hub,  # noqa: F811
    tmp_path,
    out,
):
    hub.folder = save_export(tmp_path / "export", *USUAL[:2], external=True)
    add_files(hub.folder, "tokenizer.json", "train.jsonl")
    # From a checkpoint, a size and a folder would ask for a GGUF release.
    report_from(hub.socket, NAME, out, "--size=1MB", command="quantize", format=None).json()
    assert hub.asked == {"config.json", "tokenizer.json", USUAL[0], "onnx/model.weights"}
    assert_is_copy_of(out / "onnx/model_quantized.onnx", hub.folder / USUAL[0])
    assert report_from(no_hub).json()["presets"] == []
    np.savez(
        inputs := tmp_path / "in.npz", input_ids=IDS, attention_mask=IDS, token_type_ids=IDS * 0
    )
    compared = report_from(no_hub, NAME, out, "--inputs", inputs, command="compare", format=None)
    assert 0 < compared.json()["relative_error"] < 0.05


@pytest.mark.torch
@pytest.mark.overlays
def test_optimum_loads_the_folder(tmp_path, out):
    nqk.quantize_file(save_export(tmp_path / "source", external=True), out, "int8")
    code = f"""
import sys, torch
from optimum.onnxruntime import ORTModelForFeatureExtraction
ids, model = torch.tensor({IDS.tolist()}), ORTModelForFeatureExtraction.from_pretrained(sys.argv[1])
print(model(ids, torch.ones_like(ids), torch.zeros_like(ids)).last_hidden_state.tolist())
"""
    theirs = json.loads(run_under("optimum", "-c", code, out))
    assert np.allclose(theirs, output_of(out / "onnx/model_quantized.onnx"), atol=1e-6)
