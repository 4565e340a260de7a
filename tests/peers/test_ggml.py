"""The block formats against the real libggml-base."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import nqk
from devtools.llama_cpp import ggml_dequantize, ggml_quantize, program
from tests import reference
from tests.support import ggml_digests
from tests.support.block_cases import (
    SEARCHED,
    WIDTH,
    bell,
    beside_ties,
    each_codebook,
    each_format,
    each_format_as_ggml,
    edge_rows,
    flat_but_for_a_peak,
    heavy_tailed,
    ignoring_clipping,
    importances,
    options_for,
    rows_of_every_magnitude,
    under_powers_of_two,
)
from tests.support.compare import assert_same, storable_rows

pytestmark = [pytest.mark.torch, pytest.mark.llama_cpp, ignoring_clipping]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Below this, ggml converts a negative exponent to a byte, which C leaves undefined.
LEAST_MXFP4 = 2.0**-125


def check(x, format, importance=None, label=""):
    expected = ggml_quantize(x, format, importance)
    for library in (reference, nqk):
        data = library.quantize(x, format, importance=importance).data
        assert_same(data, expected, label=f"{library.__name__} {label}")


def defined_in_ggml(rows, format):
    """Leaves out blocks so small that ggml's reciprocal or exponent overflows."""
    peaks = abs(rows).reshape(len(rows), -1, 32).max(axis=2)
    least = LEAST_MXFP4 if format == "mxfp4" else 2.0**-100
    is_searched_anyway = format.endswith("_k") or format.startswith("iq")
    return rows if is_searched_anyway else rows[((peaks == 0) | (peaks >= least)).all(axis=1)]


def test_programs_are_installed():
    for name in ("llama-quantize", "llama-perplexity"):
        run = subprocess.run([program(name), "--help"], capture_output=True, text=True, check=False)
        assert "usage" in run.stdout + run.stderr


def test_digests_are_current():
    assert ggml_digests.from_ggml() == ggml_digests.recorded()


@each_format_as_ggml
@pytest.mark.parametrize("draw", [bell, heavy_tailed])
def test_random_values(format, draw):
    x = draw((67, 5 * WIDTH), seed="ggml")
    for name, importance in options_for(format, x.shape[1]).items():
        check(x, format, importance, name)


@each_format_as_ggml
def test_edges(format):
    kinds = edge_rows(), beside_ties(), flat_but_for_a_peak(), rows_of_every_magnitude()
    rows = defined_in_ggml(np.concatenate(kinds), format)
    for name, importance in options_for(format, WIDTH).items():
        check(rows[storable_rows(rows, format, importance=importance)], format, importance, name)


@each_format_as_ggml
def test_only_what_ggml_would_lose_is_refused(format):
    rows = rows_of_every_magnitude()
    rows = rows[abs(rows).max(axis=1) <= 2**30]
    data = ggml_quantize(rows, format)
    restored = ggml_dequantize(nqk.BlockTensor(data, format))
    is_large = abs(rows).max(axis=1) > 1
    assert_same(storable_rows(rows, format)[is_large], np.isfinite(restored).all(axis=1)[is_large])


@each_format
def test_ggml_decodes_to_the_same_values(format):
    q = nqk.quantize(np.concatenate([edge_rows(), heavy_tailed((99, WIDTH))]), format)
    assert_same(nqk.dequantize(q), ggml_dequantize(q))


def test_mxfp4_just_under_every_power_of_two():
    check(defined_in_ggml(under_powers_of_two(), "mxfp4"), "mxfp4")


@pytest.fixture(scope="module")
def matrices():
    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))
    return {name: tensor.float().numpy() for name, tensor in tensors.items() if tensor.ndim == 2}


@each_format_as_ggml
def test_every_matrix_of_a_real_model(matrices, format):
    """With importance too, for the first and the last layer."""
    size = nqk.FORMATS[format].block_size
    jobs = [(name, None) for name, x in matrices.items() if x.shape[1] % size == 0]
    assert len(jobs) >= 30
    if format in SEARCHED:
        ends = [name for name, _ in jobs if ".0." in name or ".29." in name]
        jobs += [(name, importances(matrices[name].shape[1])["uneven"]) for name in ends]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = [pool.submit(ggml_quantize, matrices[name], format, w) for name, w in jobs]
        for (name, importance), expected in zip(jobs, results, strict=True):
            q = nqk.quantize(matrices[name], format, importance=importance)
            assert_same(q.data, expected.result(), label=name)


@each_codebook
def test_codewords_have_less_error_than_ggmls(matrices, format):
    x = matrices["model.layers.11.mlp.down_proj.weight"][:64]
    importance = importances(x.shape[1])["uneven"]
    peer = nqk.BlockTensor(ggml_quantize(x, format, importance), format)
    results = nqk.quantize(x, format, importance=importance), peer
    ours, theirs = (np.sum(importance * (ggml_dequantize(q) - x) ** 2) for q in results)
    assert ours < 0.92 * theirs
