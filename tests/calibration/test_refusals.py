"""What `--calibrate` and `nqk compare` cannot do is refused before any work, with the cause."""

import json

import numpy as np
import pytest

import nqk
from devtools.gguf_models import llama_shapes, save_llama, weights
from tests.calibration.support import TEXT, save_checkpoint, save_variant
from tests.cli.support import run_here

pytestmark = pytest.mark.torch


@pytest.fixture
def refusal(capsys, tmp_path):
    def run(source, format, *options, text=TEXT, status=1):
        before = set(tmp_path.iterdir())
        capsys.readouterr()
        arguments = source, tmp_path / "out", "--format", format, "--calibrate", text
        outcome = run_here(capsys, "quantize", *arguments, "--samples=2", "--context=32", *options)
        assert set(tmp_path.iterdir()) == before
        return outcome.refusal(status)

    return run


def test_too_little_text_gives_the_counts(tmp_path, refusal):
    save_checkpoint(tmp_path / "model", "llama")
    (text := tmp_path / "short.txt").write_text("x" * 50)
    message = refusal(tmp_path / "model", "int4", text=text)
    assert "has 50 tokens, and 2 samples of 32 need 64; add text, or pass --samples 1" in message


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("bert", "only decoders that predict the next token"),
        ("t5", "only decoders that predict the next token"),
    ],
)
def test_other_kinds_of_model(tmp_path, refusal, model_type, cause):
    save_checkpoint(tmp_path / "model", model_type)
    assert cause in refusal(tmp_path / "model", "int4", "--symmetric")


def test_checkpoint_that_does_not_fit_its_config(tmp_path, refusal):
    save_checkpoint(folder := tmp_path / "model", "llama")
    config = json.loads((folder / "config.json").read_text())
    for change, cause in (
        ({"intermediate_size": 128}, "sets intermediate_size to 128, and model.layers.0"),
        ({"num_hidden_layers": 3}, "call for model.layers.2, which it lacks"),
        ({"num_hidden_layers": 1}, "settings have no place for model.layers.1."),
    ):
        (folder / "config.json").write_text(json.dumps(config | change))
        assert cause in refusal(folder, "int4")


def test_missing_tokenizer(tmp_path, refusal):
    save_checkpoint(tmp_path / "model", "llama")
    (tmp_path / "model" / "tokenizer.json").unlink()
    assert "has no tokenizer" in refusal(tmp_path / "model", "int4")


@pytest.mark.parametrize(
    ("architecture", "more", "extra", "cause"),
    [
        ("gemma", None, {}, "architecture 'gemma'"),
        ("llama", lambda writer: writer.add_rope_dimension_count(32), {}, "a part of each head"),
        ("llama", lambda writer: writer.add_causal_attention(False), {}, "causal to False"),
        (
            "llama",
            lambda writer: writer.add_rope_scaling_attn_factors(1.5),
            {},
            "attn_factor to 1.5",
        ),
        ("llama", lambda writer: writer.add_float32("llama.new", 2), {}, "sets llama.new to 2.0"),
        ("llama", lambda writer: writer.add_expert_count(4), {}, "no llama.expert_used_count"),
        ("llama", None, {"blk.0.attn_sinks.weight": (4,)}, "no place for blk.0.attn_sinks"),
        ("llama", None, {"blk.0.attn_q.bias": (256,)}, "no place for blk.0.attn_q.bias"),
    ],
)
def test_gguf_that_would_run_wrongly(tmp_path, refusal, architecture, more, extra, cause):
    tensors = {name: weights(shape) for name, shape in (llama_shapes() | extra).items()}
    assert cause in refusal(save_variant(tmp_path / "m.gguf", tensors, architecture, more), "Q4_0")


@pytest.mark.parametrize("name", ["blk.1.ffn_up.weight", "output.weight"])
def test_nan_is_found_before_the_work_starts(tmp_path, refusal, name):
    bad = weights(llama_shapes()[name])
    bad[3, 5] = np.nan
    message = refusal(save_llama(tmp_path / "model.gguf", replaced={name: bad}), "Q4_0")
    assert name in message
    assert "NaN" in message


@pytest.mark.parametrize(
    ("format", "option", "cause"),
    [
        ("F16", "--pure", "has nothing to do"),
        ("TQ2_0", "--pure", "has nothing to do"),
        ("Q4_0", "--context=512", "the model takes 256 at most"),
        ("Q4_0", "--imatrix=file", "--calibrate or --imatrix, not both"),
        ("Q4_0", "--seed=1", "only to sampled text"),
        ("Q4_0", "--damp=nan", "damp must be above 0"),
    ],
)
def test_options_that_do_not_fit(tmp_path, refusal, format, option, cause):
    assert cause in refusal(save_llama(tmp_path / "model.gguf"), format, option, status=2)


def test_text_is_never_overwritten(tmp_path, refusal):
    (text := tmp_path / "out").write_text("words " * 100)
    source = save_llama(tmp_path / "model.gguf")
    assert "is the source" in refusal(source, "Q4_0", "--force", text=text)


def test_comparing_different_models(tmp_path, capsys):
    one, other = save_llama(tmp_path / "a.gguf"), save_llama(tmp_path / "b.gguf", vocabulary=320)
    message = run_here(capsys, "compare", one, other, "--text", TEXT, "--context=64").refusal()
    assert "has 288 tokens and" in message


def test_context_beyond_an_mpts_own_limit(tmp_path, refusal, capsys):
    save_checkpoint(model := tmp_path / "model", "mpt", max_seq_len=16)
    assert "takes 16 at most" in refusal(model, "int4", status=2)
    assert "takes 16 at most" in run_here(capsys, "compare", model, model, "--text", TEXT).refusal(
        2
    )


def test_text_is_looked_for_before_a_download(tmp_path, refusal):
    assert "typo.txt: no such file" in refusal("owner/model", "int4", text=tmp_path / "typo.txt")
    assert "is a folder" in refusal("owner/model", "int4", text=tmp_path, status=2)


@pytest.mark.parametrize("change", ["strategy", "transform_config", "kv_cache_scheme"])
def test_checkpoint_that_compare_would_misread(tmp_path, capsys, change):
    save_checkpoint(model := tmp_path / "model", "llama")
    nqk.quantize_file(model, quantized := tmp_path / "quantized", "float8")
    config = json.loads((quantized / "config.json").read_text())
    section = config["quantization_config"]
    place = section["config_groups"]["group_0"]["weights"] if change == "strategy" else section
    place[change] = "block"
    (quantized / "config.json").write_text(json.dumps(config))
    capsys.readouterr()
    outcome = run_here(capsys, "compare", model, quantized, "--text", TEXT, "--context=32")
    assert "quantized in a way that nqk cannot read" in outcome.refusal()
