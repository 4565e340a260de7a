"""What is written from safetensors, and what is said of it."""

import json

import ml_dtypes
import numpy as np
import pytest

import nqk
from nqk._model import tensors
from tests.cli.support import INDEX, matrix, save
from tests.support.checkpoints import (
    CONFIG,
    DOWN,
    EMBEDDING,
    HEAD,
    NORM,
    UP,
    config_of,
    contents,
    save_llama,
    stored,
    values,
)


def unpacked(words, bits, count):
    fields = words.view("<u4")[..., None] >> np.arange(0, 32, bits) & (1 << bits) - 1
    return fields.reshape(len(words), -1)[:, :count] - (1 << bits - 1)


@pytest.mark.parametrize(("bits", "block"), [(4, 32), (4, -1), (8, -1)])
@pytest.mark.parametrize("symmetric", [False, True])
def test_slabs_add_up_to_the_whole_matrix(tmp_path, out, monkeypatch, bits, block, symmetric):
    monkeypatch.setattr(tensors, "SLAB_WEIGHTS", 700)
    weight = matrix(21, 70 if block == -1 else 64)
    source = save_llama(tmp_path / "llama", **{DOWN: weight})
    result = nqk.quantize_file(source, out, f"int{bits}", block=block, symmetric=symmetric)
    whole = nqk.quantize(weight, f"int{bits}", block=block, symmetric=symmetric)
    file = stored(out)
    codes = unpacked(values(file[f"{DOWN}_packed"], "<i4"), bits, weight.shape[1])
    assert np.array_equal(codes, whole.codes)
    assert np.array_equal(values(file[f"{DOWN}_scale"], "<f4"), whole.scale)
    assert tuple(values(file[f"{DOWN}_shape"], "<i8")) == weight.shape
    assert (f"{DOWN}_zero_point" in file) != symmetric
    if not symmetric:
        words = values(file[f"{DOWN}_zero_point"], "<i4").T.copy()
        assert np.array_equal(unpacked(words, bits, 21).T, whole.zero_point)
    error = nqk.dequantize(whole).astype(float) - weight
    (record,) = (tensor for tensor in result.tensors if tensor.name == DOWN)
    assert record.relative_error == pytest.approx(np.linalg.norm(error) / np.linalg.norm(weight))
    assert record.largest_error == pytest.approx(abs(error).max())
    assert result.bytes == sum(len(tensor["data"]) for tensor in file.values())


def test_the_rest_of_the_model_comes_along(llama, out):
    (llama / "optimizer.pt").write_bytes(b"not wanted")
    seen = []
    result = nqk.quantize_file(llama, out, "Float8", progress=lambda *step: seen.append(step))
    assert contents(out).keys() == contents(llama).keys() - {"optimizer.pt"}
    assert contents(out)["tokenizer.json"] == contents(llama)["tokenizer.json"]
    assert config_of(out).items() > CONFIG.items()
    assert all(stored(out)[name] == stored(llama)[name] for name in (EMBEDDING, NORM, HEAD))
    assert stored(out)[UP]["dtype"] == "F8_E4M3"
    index = json.loads((out / INDEX).read_text())
    assert all(name in stored(out / shard) for name, shard in index["weight_map"].items())
    assert index["weight_map"].keys() == stored(out).keys()
    assert index["metadata"]["total_size"] == result.bytes
    assert seen == sorted(seen)
    assert seen[-1] == (result.source_bytes // 4,) * 2


@pytest.mark.parametrize(
    ("options", "quantized"),
    [
        ({}, {UP, DOWN}),
        ({"include": "lm_head"}, {UP, DOWN, HEAD}),
        ({"include": ["embed_*", "norm"]}, {UP, DOWN, EMBEDDING}),
        ({"include": "*", "exclude": ["layers.1", HEAD]}, {UP, EMBEDDING}),
        ({"block": 64}, {UP}),
    ],
)
def test_choice_of_tensors(llama, out, options, quantized):
    result = nqk.quantize_file(llama, out, "int4", **options)
    assert {name.removesuffix("_packed") for name in stored(out) if "packed" in name} == quantized
    assert {tensor.name for tensor in result.tensors if not tensor.reason} == quantized
    assert bool(result.notes) == (EMBEDDING in quantized)


def test_scales_have_the_type_that_the_model_loads_in(tmp_path, out):
    nqk.quantize_file(save_llama(tmp_path / "llama", CONFIG | {"dtype": "bfloat16"}), out, "int8")
    assert stored(out)[f"{UP}_scale"]["dtype"] == "BF16"


def test_cast_of_a_file(tmp_path, out):
    kept = {"ids": np.arange(3, dtype=np.uint8), "none": np.ones((0, 2), "f4"), "own": matrix()}
    cast = {"weight": matrix(), "mask": np.float32([-np.inf, 0.1]), "one": np.array(0.3, "f4")}
    source, out = save(tmp_path / "in.safetensors", **kept, **cast), out.with_suffix(".safetensors")
    result = nqk.quantize_file(source, out, "bf16", exclude="own")
    for name, array in cast.items():
        assert stored(out)[name]["data"] == array.astype(ml_dtypes.bfloat16).tobytes()
    assert all(stored(out)[name] == stored(source)[name] for name in kept)
    assert 0 < result.relative_error < 2**-8


def test_cast_of_shards_to_a_folder_or_one_file(llama, out):
    nqk.quantize_file(llama, out, "float16")
    nqk.quantize_file(llama, out.with_suffix(".safetensors"), "float16")
    assert stored(out) == stored(out.with_suffix(".safetensors"))
    assert config_of(out) == CONFIG | {"torch_dtype": "float16"}


@pytest.mark.parametrize(
    ("kept", "format", "is_changed"),
    [
        ("float32", "float16", False),
        ("bfloat16", "float16", False),
        ("float64", "float32", False),
        ("float16", "float16", True),
        ("bfloat16", "float32", True),
        ("int64", "float16", True),
    ],
)
def test_config_names_no_type_that_rounds_what_a_cast_kept(tmp_path, out, kept, format, is_changed):
    config = CONFIG | {"torch_dtype": "bfloat16"}
    source = save_llama(tmp_path / "llama", config, **{NORM: matrix()[0].astype(kept)})
    notes = nqk.quantize_file(source, out, format, exclude="norm").notes
    assert config_of(out)["torch_dtype"] == (format if is_changed else "bfloat16")
    assert [NORM in note for note in notes] == ([] if is_changed else [True])


@pytest.mark.parametrize("name", ["out.bin/", "out.safetensors/", "Qwen2.5-0.5B", "model.int4"])
def test_folder_with_a_dot_in_its_name(llama, out, name):
    nqk.quantize_file(llama, f"{out.parent}/{name}", "bfloat16")
    assert contents(out.parent / name).keys() == contents(llama).keys()


def test_folder_that_exists_needs_no_slash(llama, out):
    (out := out.with_suffix(".bin")).mkdir()
    nqk.quantize_file(llama, out, "bfloat16", force=True)
    assert contents(out).keys() == contents(llama).keys()


def test_dry_run_predicts_the_sizes_and_writes_nothing(quantize, llama, out):
    planned = quantize(llama, out, "--format=int4", "--dry-run", "--json").json()
    assert not any(out.parent.iterdir())
    done = quantize(llama, out, "--format=int4", "--json", "--threads=1").json()
    assert [t["bytes"] for t in planned["tensors"]] == [t["bytes"] for t in done["tensors"]]
    assert planned["file_bytes"] == done["file_bytes"] == sum(map(len, contents(out).values()))
    assert planned["relative_error"] is None
    assert 0.05 < done["relative_error"] < 0.1


def test_summary_names_all_that_is_left_as_text(quantize, tmp_path, out):
    source = save_llama(tmp_path / "llama", **{"[red]\x1b[2J\n": matrix()})
    text = quantize(source, out, "--format=int4", "--block=64").out
    worst, _, left = text.partition("Left unquantized")
    assert UP in worst
    for words in (EMBEDDING, NORM, HEAD, DOWN, "multiple of 64", "output head", r"[red]\x1b[2J\n"):
        assert words in left
    assert "\x1b" not in text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(llama, out, encoding):
    nqk.quantize_file(llama, out.with_name("clean"), "int4")
    for path in (llama / "config.json", llama / INDEX):
        path.write_text(path.read_text() + "\r\n", encoding=encoding)
    nqk.quantize_file(llama, out, "int4")
    assert contents(out) == contents(out.with_name("clean"))


@pytest.mark.parametrize(
    ("stem", "settings"),
    [("diffusion_pytorch_model", "config.json"), ("adapter_model", "adapter_config.json")],
)
def test_cast_keeps_the_names_that_other_loaders_need(tmp_path, out, stem, settings):
    (source := tmp_path / "source").mkdir()
    save(source / f"{stem}.safetensors", weight=matrix())
    (source / settings).write_text("{}")
    for force in (False, True):
        nqk.quantize_file(source / f"{stem}.safetensors", out, "bfloat16", force=force)
        assert {path.name for path in out.iterdir()} == {f"{stem}.safetensors", settings}


def test_tensor_that_the_index_omits_is_kept_and_named(llama, out):
    assert not nqk.quantize_file(llama, out, "int4", dry_run=True).notes
    index = json.loads((llama / INDEX).read_text())
    del index["weight_map"]["lm_head.weight"]
    (llama / INDEX).write_text(json.dumps(index))
    (note,) = nqk.quantize_file(llama, out, "int4").notes
    assert "does not list them: lm_head.weight" in note
    assert stored(out)[HEAD] == stored(llama)[HEAD]


def test_companion_that_is_a_dead_link_is_named(llama, out):
    (llama / "merges.txt").symlink_to(llama / "absent")
    assert nqk.quantize_file(llama, out, "int4").notes == ("Left out, as dead links: merges.txt.",)
