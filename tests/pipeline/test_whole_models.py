"""A model that no loader would take is mended or refused, and what a loader needs stays."""

import os
import re
import shutil

import gguf
import ml_dtypes
import numpy as np
import pytest

import nqk
from devtools import gguf_models as models
from tests.cli.support import SHARDS, matrix, save
from tests.support.checkpoints import (
    CONFIG,
    DOWN,
    config_of,
    contents,
    save_blocks,
    save_llama,
    stored,
)
from tests.support.compare import threads


def save_gguf(path, without="$^", architecture="llama", more=None, **sizes):
    shapes = models.llama_shapes(layers=4, **sizes) | (more or {})
    kept = {name: shape for name, shape in shapes.items() if not re.search(without, name)}
    return models.save_hollow(
        path, kept, lambda writer: models.describe_llama(writer, layers=4, **sizes), architecture
    )


@pytest.mark.parametrize("preset", ["Q4_0", "COPY"])
@pytest.mark.parametrize(
    "missing", ["blk.2", "blk.3", "blk.0.ffn_up.weight", "token_embd.weight", "output_norm.weight"]
)
def test_an_incomplete_gguf(tmp_path, out, missing, preset):
    with pytest.raises(nqk.CheckpointError, match=f"call for {missing}, which it lacks"):
        nqk.quantize_file(save_gguf(tmp_path / "in.gguf", missing), out, preset)


@pytest.mark.parametrize(
    ("architecture", "without", "more"),
    [
        ("deci", "blk.2", None),
        ("gemma4", "blk.3.attn_[kv]", None),
        ("modern-bert", "blk.0.attn_norm", None),
        ("mimo2", "$^", {f"blk.{n}.attn_sinks.weight": (4,) for n in (0, 1, 2)}),
        ("jamba", "blk.1.attn", {"blk.1.ssm_in.weight": (8, 256)}),
    ],
)
def test_blocks_that_differ_on_purpose(tmp_path, out, architecture, without, more):
    source = save_gguf(tmp_path / "in.gguf", without, architecture, more)
    assert nqk.quantize_file(source, out, "Q4_0", dry_run=True).tensors


@pytest.mark.parametrize("format", ["int4", "bfloat16"])
@pytest.mark.parametrize(
    "missing",
    ["model.layers.1", "model.layers.2", "model.layers.0.mlp.up_proj.weight", "lm_head.weight"],
)
def test_an_incomplete_checkpoint(tmp_path, out, missing, format):
    with pytest.raises(nqk.CheckpointError, match=f"call for {missing}, which it lacks"):
        nqk.quantize_file(save_blocks(tmp_path / "in", without=missing), out, format)


@pytest.mark.parametrize(
    ("config", "without", "cause"),
    [
        ({"model_type": "new"}, "layers.2", "model.layers.2"),
        ({"model_type": "new", "num_hidden_layers": 8}, "", "model.layers.3 and 4 more"),
        ({"model_type": "llama"}, "lm_head", "lm_head.weight"),
        (CONFIG, "embed", "the token embedding"),
        (CONFIG, "layers", "layers.0 and 2 more"),
    ],
)
def test_other_gaps_in_a_checkpoint(tmp_path, out, config, without, cause):
    with pytest.raises(nqk.CheckpointError, match=cause):
        nqk.quantize_file(save_blocks(tmp_path / "in", config, without=without), out, "bfloat16")


@pytest.mark.parametrize(
    ("architecture", "without", "cause"),
    [("newer", "blk.2", "blk.2,"), ("llama", "ffn_down", "blk.0.ffn_down.weight and 3 more")],
)
def test_other_gaps_in_a_gguf(tmp_path, out, architecture, without, cause):
    with pytest.raises(nqk.CheckpointError, match=cause):
        nqk.quantize_file(save_gguf(tmp_path / "in.gguf", without, architecture), out, "Q4_0")


@pytest.mark.parametrize(
    ("config", "prefix", "without"),
    [
        (CONFIG, "", "lm_head"),
        (CONFIG | {"auto_map": {"AutoModel": "own.Model"}}, "backbone.", "embed"),
        ({"model_type": "efficientnet", "num_hidden_layers": 64}, "encoder.", ""),
        ({"model_type": "dory", "num_hidden_layers": 6}, "model.", ""),
    ],
)
def test_checkpoints_that_only_look_incomplete(tmp_path, out, config, prefix, without):
    source = save_blocks(tmp_path / "in", config, lambda n: n.replace("model.", prefix), without)
    assert nqk.quantize_file(source, out, "bfloat16", dry_run=True).tensors


@pytest.mark.parametrize(
    "rename",
    [
        "_orig_mod.{}".format,
        "module._orig_mod.{}".format,
        lambda name: name.replace(".mlp", "._checkpoint_wrapped_module.mlp"),
    ],
)
def test_a_wrappers_names_are_mended(tmp_path, out, rename):
    nqk.quantize_file(save_blocks(tmp_path / "plain"), expected := out.with_name("plain"), "int4")
    result = nqk.quantize_file(save_blocks(tmp_path / "wrapped", rename=rename), out, "int4")
    assert (stored(out), config_of(out)) == (stored(expected), config_of(expected))
    assert result.notes[0].startswith("Renamed")


@pytest.mark.parametrize(
    "rename",
    [
        "base_model.model.{}".format,
        "model.{}".format,
        lambda name: name.replace("q_proj", "q_proj.base_layer"),
        lambda name: name.replace("self_attn.q_proj", "attention.wq"),
    ],
)
def test_other_names_are_refused(tmp_path, out, rename):
    with pytest.raises(nqk.CheckpointError, match="does not load into the model"):
        nqk.quantize_file(save_blocks(tmp_path / "in", rename=rename), out, "int4")


@pytest.mark.parametrize(("architecture", "limit"), [("llama", 63), ("flux", 127)])
def test_a_name_over_ggmls_limit(tmp_path, out, architecture, limit):
    def run(name):
        source = models.save(tmp_path / "in.gguf", {name: matrix()}, None, architecture)
        return nqk.quantize_file(source, out, "Q8_0", dry_run=True)

    assert run("x" * limit).tensors
    with pytest.raises(nqk.CheckpointError, match=f"{limit + 1} bytes.* take {limit} at most"):
        run("é" * (limit // 2 + 1))


@pytest.mark.parametrize("preset", ["Q4_K_M", "F16", "COPY"])
@pytest.mark.parametrize("architecture", ["flux", "wan", "newer"])
def test_an_image_model_keeps_its_shapes_and_outer_layers(tmp_path, out, architecture, preset):
    floats = {
        **{f"{n}.weight": (8, 256) for n in ("img_in", "final_layer.linear", "text_embedding.0")},
        **{"head.head.weight": (8, 256), "pos.weight": (1, 16, 256), "c.weight": (4, 4, 1, 256)},
        **{"blocks.0.modulation": (1, 6, 256), "row.weight": (1, 256), "scalar": ()},
    }
    shapes = floats | {"double_blocks.0.img_attn.qkv.weight": (8, 256)}
    tensors = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    source = models.save(tmp_path / "in.gguf", tensors, None, architecture)
    result = nqk.quantize_file(source, out, preset)
    written = gguf.GGUFReader(out).tensors
    assert {t.name: tuple(t.shape[::-1]) for t in written} == shapes
    changed = set() if preset == "COPY" else shapes.keys() - floats.keys()
    assert {t.name for t in written if t.tensor_type.name != "F32"} == changed
    assert all(tensor.quantized or tensor.reason for tensor in result.tensors)


BIAS, ROUTER = "model.layers.0.mlp.gate.e_score_correction_bias", "model.layers.0.mlp.gate.weight"


@pytest.mark.parametrize(
    ("model_type", "dtype", "format", "name", "shape", "is_kept"),
    [
        ("new", "bfloat16", "bfloat16", BIAS, (8,), True),
        ("new", "bfloat16", "float16", "anything", (8,), True),
        ("new", "float16", "float16", ROUTER, (2, 64), True),
        ("new", "float16", "float16", "vae.weight", (512, 64), False),
        ("new", "float32", "bfloat16", BIAS, (8,), True),
        ("new", "float32", "bfloat16", "model.layers.0.mixer.A_log", (8,), True),
        ("new", "float32", "bfloat16", "model.norm.weight", (8,), False),
        ("new", "float32", "bfloat16", ROUTER, (2, 64), False),
        ("deepseek_v3", "float32", "bfloat16", ROUTER, (2, 64), True),
        ("udop", "float32", "float16", "block.0.wo.weight", (8, 64), True),
        ("udop", "float32", "bfloat16", "block.0.wo.weight", (8, 64), False),
    ],
)
def test_what_is_wide_on_purpose(tmp_path, out, model_type, dtype, format, name, shape, is_kept):
    source = save_blocks(tmp_path / "in", {"model_type": model_type, "dtype": dtype}, dtype=dtype)
    others = {n: matrix(16).astype(dtype) for n in stored(source)}
    save(source / "model.safetensors", **others, **{name: np.full(shape, 0.1, np.float32)})
    (result,) = (t for t in nqk.quantize_file(source, out, format).tensors if t.name == name)
    assert (stored(out)[name] == stored(source)[name]) == is_kept == ("wider" in str(result.reason))
    assert config_of(out)["dtype"] == format
    nqk.quantize_file(source, out, format, include=name, force=True)
    assert stored(out)[name]["dtype"] != "F32"


def test_a_cast_keeps_the_scales_of_quantized_matrices(tmp_path, out):
    tensors = {"a.weight": matrix().astype(ml_dtypes.float8_e4m3fn), "a.weight_scale": matrix(8, 1)}
    source = save(
        tmp_path / "in.safetensors", **tensors, **{"a.bias": matrix()[0], "scale": matrix()}
    )
    result = nqk.quantize_file(source, out.with_suffix(".safetensors"), "bfloat16")
    assert {tensor.name for tensor in result.tensors if tensor.quantized} == {"a.bias", "scale"}


def rename_over(path, other):
    shutil.copystat(path, other)
    other.replace(path)


def write_into(path, other):
    status = path.stat()
    with path.open("r+b") as file:
        file.write(other.read_bytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("change", [rename_over, write_into])
@pytest.mark.parametrize("victim", ["shard", "gguf", "imatrix"])
def test_a_source_that_changes_during_the_run(tmp_path, llama, out, victim, change):
    imatrix = models.save_old_imatrix(
        tmp_path / "i.dat", models.importance_sums(models.llama_shapes())
    )
    source, format, options = models.save_llama(tmp_path / "in.gguf"), "Q4_0", {"imatrix": imatrix}
    path, other = {"gguf": source, "imatrix": imatrix}.get(victim), tmp_path / "other"
    if victim == "shard":
        source, format, options, path = llama, "int4", {}, llama / SHARDS[1]
        other = save_llama(other, **{DOWN: matrix(16, 96, seed=9)}) / SHARDS[1]
    else:
        other.write_bytes(path.read_bytes()[:-64] + bytes(64))
    changes = [lambda: change(path, other)]
    with (
        threads(1),  # More might read all of so small a model before the first progress.
        pytest.raises(nqk.CheckpointError, match=f"{path.name} was changed, replaced or truncated"),
    ):
        nqk.quantize_file(
            source, out, format, progress=lambda *_: changes and changes.pop()(), **options
        )
    assert not contents(out.parent)


def test_include_and_exclude_on_gguf(tmp_path, out):
    def formats(**options):
        result = nqk.quantize_file(source, out, "Q4_K_M", dry_run=True, **options)
        return {tensor.name: tensor.format for tensor in result.tensors}

    source = save_gguf(tmp_path / "in.gguf", experts=4)
    kept = dict.fromkeys(["blk.0.attn_v.weight", "blk.1.attn_v.weight", "output.weight"], "f16")
    assert formats(exclude=["blk.[01].attn_v", "output"]) == formats() | kept
    routers = {f"blk.{n}.ffn_gate_inp.weight": "q4_k" for n in (0, 1, 2)}
    chosen = formats(include=["ffn_gate_inp", "*_norm"], exclude="blk.3.ffn_gate_inp")
    assert chosen == formats() | routers
    with pytest.raises(ValueError, match="`exclude` 'lm_head' matches no tensor"):
        formats(exclude="lm_head")
