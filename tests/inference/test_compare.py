"""`nqk compare` beside llama-perplexity and transformers."""

from functools import partial

import gguf
import numpy as np
import pytest
import torch
import transformers

import nqk
from devtools.gguf_models import describe_llama, llama_shapes, save, save_llama, weights
from devtools.llama_cpp import ggml_activations, ggml_rounded
from nqk._api.activations import round_activations
from nqk._formats import BLOCK_FORMATS
from nqk._runtime.target import HAS_AVX2
from tests.calibration.support import (
    CHUNKS,
    HELD_OUT,
    compared,
    judged,
    save_checkpoint,
    save_variant,
)
from tests.cli.support import run_here
from tests.support.block_cases import WIDTH, beside_ties, heavy_tailed

pytestmark = [pytest.mark.torch, pytest.mark.llama_cpp]


def in_each_block(**shapes):
    return {f"blk.{n}.{k.replace('__', '.')}": v for n in range(2) for k, v in shapes.items()}


def stretched(writer):
    writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
    writer.add_rope_scaling_factor(4)
    writer.add_rope_freq_base(500)


BIASES = {"attn_q__bias": (256,), "attn_k__bias": (128,), "attn_v__bias": (128,)}
MODELS = {
    "llama": ("llama", {}, None),
    "linear rope": ("llama", {}, stretched),
    "rope factors": ("llama", {"rope_freqs.weight": (32,)}, None),
    "biases": ("llama", in_each_block(**BIASES, attn_output__bias=(256,)), None),
    "qwen2": ("qwen2", in_each_block(**BIASES), None),
    "qwen3": ("qwen3", in_each_block(attn_q_norm__weight=(64,), attn_k_norm__weight=(64,)), None),
}


@pytest.mark.parametrize("name", MODELS)
def test_agrees_with_llama_perplexity(tmp_path, name):
    architecture, extra, more = MODELS[name]
    shapes = llama_shapes(tied=name == "qwen3") | extra
    tensors = {k: weights(v, np.float32, seed) for seed, (k, v) in enumerate(shapes.items())}
    for key in (key for key in tensors if key.endswith("attn_q.weight")):
        tensors[key] *= 3  # Sharp attention, so that a wrong rotation shows.
    for key in extra:
        tensors[key] = tensors[key] - 1 if "bias" in key else tensors[key] ** 8

    source = save_variant(tmp_path / "model.gguf", tensors, architecture, more)
    nqk.quantize_file(source, quantized := tmp_path / "quantized.gguf", "Q4_0", pure=True)
    ours, theirs = compared(source, quantized), judged(source, quantized)
    assert ours.tokens == CHUNKS * 31
    assert ours.original_perplexity == pytest.approx(theirs["original_perplexity"], rel=1e-3)
    assert ours.quantized_perplexity == pytest.approx(theirs["quantized_perplexity"], rel=1e-2)
    assert ours.kl_divergence == pytest.approx(theirs["kl_divergence"], rel=0.03)
    assert ours.top_token_agreement == pytest.approx(theirs["top_token_agreement"], abs=0.04)


@pytest.mark.parametrize(("preset", "experts"), [("Q8_0", 0), ("Q6_K", 0), ("Q8_0", 4)])
def test_activations_are_rounded_as_in_llama_cpp(tmp_path, preset, experts):
    """Each matrix's input has an outlier channel that it ignores, so only its rounding matters."""
    shapes = llama_shapes(experts=experts)
    tensors = {k: weights(v, np.float32, seed) for seed, (k, v) in enumerate(shapes.items())}
    for name, values in tensors.items():
        if "norm" in name:
            values[::32] *= 40
        elif "attn_output" not in name and name != "token_embd.weight":
            values[..., ::32] = 0
        if "ffn_up" in name:
            values[..., ::32, :] *= 100
    source = save(tmp_path / "model.gguf", tensors, partial(describe_llama, experts=experts))
    nqk.quantize_file(source, quantized := tmp_path / "quantized.gguf", preset)
    nqk.quantize_file(quantized, restored := tmp_path / "f32.gguf", "F32", allow_requantize=True)
    theirs = judged(source, quantized)["kl_divergence"]
    assert compared(source, quantized).kl_divergence == pytest.approx(theirs, rel=0.2)
    assert compared(source, restored).kl_divergence < theirs / 4


def test_each_format_names_the_activations_that_ggml_gives_it():
    for row in (*BLOCK_FORMATS, nqk.FORMATS["bfloat16"]):
        stored = {"bfloat16": "bf16"}
        assert ggml_activations(stored.get(row.name, row.name)) == stored.get(
            row.activations, row.activations
        )


@pytest.mark.skipif(not HAS_AVX2, reason="ggml rounds ties another way without AVX")
@pytest.mark.parametrize("activations", ["q8_0", "q8_k"])
def test_rounded_activations_are_ggmls(activations):
    x = np.vstack([heavy_tailed((64, WIDTH)), beside_ties()])
    assert np.array_equal(round_activations(x, activations), ggml_rounded(x, activations))


@pytest.mark.parametrize(
    ("format", "options"),
    [("int4", {}), ("int4", {"symmetric": True}), ("int8", {"block": 32}), ("float8", {})],
)
def test_agrees_with_transformers(tmp_path, capsys, format, options):
    auto = save_checkpoint(source := tmp_path / "model", "llama")
    nqk.quantize_file(source, quantized := tmp_path / "quantized", format, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokens = torch.tensor(tokenizer.encode(HELD_OUT.read_text())[:192]).reshape(3, 64)
    with torch.no_grad():
        p, q = (
            auto.from_pretrained(folder)(tokens).logits[:, 32:-1].flatten(0, 1).log_softmax(-1)
            for folder in (source, quantized)
        )
    capsys.readouterr()
    arguments = "compare", source, quantized, "--text", HELD_OUT, "--context=64", "--chunks=3"
    ours = run_here(capsys, *arguments, "--json").json()
    divergence = torch.nn.functional.kl_div(q, p, reduction="batchmean", log_target=True)
    surprise = torch.nn.functional.nll_loss(q, tokens[:, 33:].flatten())
    assert ours["kl_divergence"] == pytest.approx(float(divergence), rel=1e-2)
    assert ours["quantized_perplexity"] == pytest.approx(float(surprise.exp()), rel=1e-4)
    assert f"KL divergence:       {ours['kl_divergence']:.5f}" in run_here(capsys, *arguments).out


def test_a_model_agrees_with_itself(tmp_path):
    save_checkpoint(tmp_path, "gpt2")
    result = compared(tmp_path, tmp_path)
    assert (result.kl_divergence, result.top_token_agreement) == (0, 1)


def test_several_models_on_the_originals_own_text(tmp_path, capsys):
    source, paths = save_llama(tmp_path / "model.gguf"), [tmp_path / "Q4_0", tmp_path / "Q8_0"]
    for path in paths:
        nqk.quantize_file(source, path, path.name)
    options = "--context=32", "--chunks=3"
    together = run_here(capsys, "compare", source, *paths, *options, "--json").json()
    assert together == [
        run_here(capsys, "compare", source, p, *options, "--json").json() for p in paths
    ]
    assert [row["bytes"] for row in together] == [path.stat().st_size for path in paths]
    assert together[0]["kl_divergence"] > 20 * together[1]["kl_divergence"] > 0
    table = run_here(capsys, "compare", source, *paths, *options, "--plot", tmp_path / "kl.svg").out
    assert f"{together[1]['kl_divergence']:.5f}" in table.splitlines()[-1]
    assert "Q8_0" in (tmp_path / "kl.svg").read_text()
