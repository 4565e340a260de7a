"""Options and sources that are refused, with nothing written."""

import numpy as np
import pytest

import nqk
from devtools import gguf_models as models
from tests.cli.support import SHARDS, matrix, run_process, save, write_index
from tests.support.checkpoints import CONFIG, DOWN, NORM, save_llama, stored


@pytest.fixture
def refusal(quantize, out):
    def run(source, *options, status=1, name=out.name):
        message = quantize(source, out.with_name(name), *options).refusal(status)
        assert not any(out.parent.iterdir())
        return message

    return run


@pytest.mark.parametrize(
    ("format", "option"),
    [
        *(("int4", option) for option in ("--pure", "--imatrix=x", "--allow-requantize")),
        *(("int4", f"--{part}-type=q8_0") for part in ("token-embedding", "output-tensor")),
        *(("int4", f"--{part}=nothing") for part in ("include", "exclude", "block", "tensor-type")),
        ("int4", "--tensor-type=attn=q8_0"),
        *(("bfloat16", option) for option in ("--block=32", "--symmetric")),
    ],
)
def test_option_that_does_not_apply(refusal, llama, format, option):
    assert option.partition("=")[0] in refusal(llama, "--format", format, option, status=2)


@pytest.mark.parametrize("option", ["--block=32", "--symmetric"])
def test_option_that_does_not_apply_to_gguf(refusal, tmp_path, option):
    models.save(tmp_path / "model", {"a": matrix()})
    assert "only to safetensors" in refusal(tmp_path / "model", "--format=q4_0", option, status=2)


@pytest.mark.parametrize(
    ("name", "format", "cause"),
    [
        ("out.safetensors", "Q4_K_M", "a name that ends in .gguf or /"),
        ("out.gguf", "int4", "unknown GGUF preset 'int4'"),
        ("out.safetensors", "int4", "name a folder"),
        ("out.bin", "bfloat16", "a .bin file from safetensors; end the name in .gguf or"),
        ("out.safetensor", "bfloat16", "not write a .safetensor file"),
        ("out.ONNX", "int4", "or .safetensors or / for a folder"),
    ],
)
def test_output_that_cannot_be_made(refusal, llama, name, format, cause):
    assert cause in refusal(llama, "--format", format, status=2, name=name)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "unheard_of"}, "'unheard_of'"),
        ({"model_type": ["llama"]}, "no model_type"),
        ([], "JSON object"),
        (CONFIG | {"quantization_config": {"bits": 4}}, "quantized already"),
    ],
)
def test_what_no_loader_could_read(refusal, tmp_path, config, cause):
    assert cause in refusal(save_llama(tmp_path / "llama", config), "--format=int4")


@pytest.mark.parametrize("options", [("--format=int4", "--no-symmetric"), ("--format=nvfp4",)])
def test_experts_that_transformers_could_not_load(refusal, tmp_path, options):
    source = save_llama(tmp_path / "mixtral", {"model_type": "mixtral"})
    assert "cannot load a mixtral model's experts" in refusal(source, *options)


@pytest.mark.parametrize(
    ("name", "option", "cause"),
    [
        ("model.layers.0.experts.0.w1.weight", "--exclude=w1", "all its experts"),
        (f"{DOWN}_scale", "--symmetric", "already has a tensor"),
        ("other", "--block=1000", "not a multiple of 1000"),
    ],
)
def test_choice_that_cannot_load(refusal, tmp_path, name, option, cause):
    source = save_llama(tmp_path / "llama", **{name: matrix()})
    assert cause in refusal(source, "--format=int4", option)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (SHARDS[1], lambda data: data[:-1], "truncated"),
        (SHARDS[1], lambda data: b"\xff" * 7 + data[7:], "truncated"),
        (SHARDS[1], lambda data: b"PK\x03\x04" + bytes(64), "pickle"),
        (SHARDS[1], None, "missing the shard"),
        ("tokenizer.json", lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("config.json", lambda data: data[:-1], "not valid JSON"),
        ("config.json", None, "config.json is missing"),
    ],
)
def test_damaged_source(refusal, llama, name, change, cause):
    if change:
        (llama / name).write_bytes(change((llama / name).read_bytes()))
    else:
        (llama / name).unlink()
    assert cause in refusal(llama, "--format=int4")


def test_shard_outside_its_folder(refusal, llama):
    write_index(llama, **{DOWN: f"../llama/{SHARDS[1]}"})
    assert "outside its folder" in refusal(llama, "--format=int4")


@pytest.mark.parametrize(
    ("name", "value", "format", "cause"),
    [
        (DOWN, np.nan, "int4", "NaN at [3, 5]"),
        (DOWN, np.inf, "float8", "an infinity at [3, 5]"),
        (NORM, np.nan, "int4", "NaN at [3, 5]"),
        (DOWN, np.nan, "bfloat16", "NaN at [3, 5]"),
        (DOWN, 70000, "float16", "70000 at [3, 5], which is too large"),
    ],
)
def test_bad_weight_is_named(refusal, tmp_path, name, value, format, cause):
    weight = matrix()
    weight[3, 5] = value
    source = save_llama(tmp_path / "llama", **{name: weight})
    assert f"{name} holds {cause}" in refusal(source, "--format", format)


@pytest.mark.parametrize(
    "dtype",
    [*(f"float8_{n}" for n in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")), "complex64"],
)
def test_nan_is_found_in_every_type_that_is_copied(refusal, tmp_path, dtype):
    weight = abs(matrix()).astype(dtype)
    source = save(tmp_path / "in.safetensors", weight=weight)
    nqk.quantize_file(source, copy := tmp_path / "copy.safetensors", "bfloat16")
    assert stored(copy) == stored(source)
    weight[3, 5] = np.nan
    assert "weight holds NaN at [3, 5]" in refusal(save(source, weight=weight), "--format=bf16")


def test_mutated_header_is_converted_or_refused(tmp_path, out):
    source = save(tmp_path / "in.safetensors", weight=matrix(2, 4), ids=np.arange(3))
    clean, rng, refused = source.read_bytes(), np.random.default_rng(0), 0
    for _ in range(300):
        mutated = bytearray(clean)
        mutated[rng.integers(len(clean))] = rng.choice(list(b'0123489-,"[]{}eFI\x00\xff'))
        source.write_bytes(mutated)
        try:
            nqk.quantize_file(source, out.with_suffix(".safetensors"), "bf16", force=True)
        except (nqk.CheckpointError, nqk.QuantizationError):
            refused += 1
    assert 0 < refused < 300


def test_help_and_refusals_do_not_wait_for_numba(llama):
    for last in ("--help", "--format=int4"):
        outcome = run_process("quantize", llama, llama, last, PYTHONPROFILEIMPORTTIME="1")
        assert "nqk._cli.quantize" in outcome.err
        assert "numba" not in outcome.err


@pytest.mark.parametrize("options", [["--format=Q4_K_M"], ["--format=Q4_0", "--pure"]])
def test_wrong_path_is_not_blamed_on_the_options(refusal, tmp_path, options):
    assert "no such file" in refusal(tmp_path / "model.ggu", *options, name="out.gguf")
    (tmp_path / "model.gguf").touch()
    assert f"such as {tmp_path / 'model.gguf'}" in refusal(tmp_path, *options, name="out.gguf")


@pytest.mark.parametrize("format", ["int4", "bfloat16"])
def test_one_shard_is_not_a_model(refusal, llama, format):
    assert "one shard of 2" in refusal(llama / SHARDS[0], "--format", format)
