"""ggml's F8_E4M3, which has no blocks and no scales."""

import json

import ml_dtypes
import numpy as np
import pytest

import nqk
from devtools import gguf_models as models
from devtools.llama_cpp import ggml_activations, ggml_quantize, last_output, run
from nqk._containers.gguf.model import GgufModel
from nqk._containers.gguf.tensor_types import TYPES, activations_of
from tests import reference
from tests.support.compare import assert_same

pytestmark = pytest.mark.llama_cpp

UP = "blk.0.ffn_up.weight"
ALL = {"tensor_types": {".": "f8_e4m3"}}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return models.save_llama(tmp_path_factory.mktemp("model") / "model.gguf", layers=1)


@pytest.fixture(scope="module")
def float8(source):
    nqk.quantize_file(source, path := source.with_name("float8.gguf"), "Q8_0", **ALL)
    return path


def with_one_weight(path, value):
    (weights := models.weights((512, 256), np.float32))[3, 5] = value
    return models.save_llama(path, replaced={UP: weights}, layers=1)


@pytest.mark.parametrize("library", [nqk, reference], ids=["nqk", "reference"])
def test_a_saturating_cast_gives_ggmls_bytes(library):
    """Every bfloat16, which includes every tie, with the float32 values on either side."""
    tops = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    x = (tops | np.uint32([0, 1, 0xFFFF])).view(np.float32)
    x = x[~np.isnan(x)]
    ours = library.cast(x, "float8_e4m3fn", saturate=True)
    assert_same(ours.view(np.uint8), ggml_quantize(x, "f8_e4m3"))


def test_its_activations_are_not_rounded():
    assert (activations_of(TYPES["f8_e4m3"]), ggml_activations("f8_e4m3")) == ("float32", "f32")


def test_it_is_written_as_llama_quantize_writes_it(source, float8, out):
    run("llama-quantize", "--tensor-type", ".=f8_e4m3", source, out, "Q8_0", 1)
    assert out.read_bytes() == float8.read_bytes()
    assert {t.type.name for t in GgufModel(float8).tensors} == {"f8_e4m3", "f32"}


@pytest.mark.parametrize("preset", ["Q4_K_M", "BF16", "COPY"])
def test_it_is_read_as_llama_quantize_reads_it(float8, tmp_path, out, preset):
    run("llama-quantize", float8, theirs := tmp_path / "theirs.gguf", preset, 1)
    nqk.quantize_file(float8, out, preset)
    assert out.read_bytes() == theirs.read_bytes()


def test_llama_cpp_runs_it_as_the_floats_that_it_stands_for(source, float8, out):
    nqk.quantize_file(float8, out, "F32")
    ours, restored, original = (last_output(path, "w1 w2")[1] for path in (float8, out, source))
    assert np.linalg.norm(ours - restored) < 1e-4 * np.linalg.norm(restored)
    assert np.linalg.norm(ours - original) < 0.15 * np.linalg.norm(original)


def test_a_scale_beside_it_still_applies_after_quantizing(tmp_path, out):
    """As llama.cpp's converter keeps a float8 checkpoint."""
    weights = models.weights((512, 256), np.float32)
    replaced = {UP: weights * 256, UP.replace("weight", "scale"): np.float32([1 / 256])}
    scaled = models.save_llama(tmp_path / "scaled.gguf", replaced=replaced, layers=1)
    plain = models.save_llama(tmp_path / "plain.gguf", replaced={UP: weights}, layers=1)
    nqk.quantize_file(scaled, float8 := tmp_path / "float8.gguf", "Q8_0", **ALL)
    nqk.quantize_file(float8, out, "Q8_0")
    ours, expected = (last_output(path, "w1 w2")[1] for path in (out, plain))
    assert np.linalg.norm(ours - expected) < 0.15 * np.linalg.norm(expected)


def test_a_size_starts_from_it(float8, out):
    result = nqk.quantize_file(float8, out, bits=6, types="q4_0,f8_e4m3")
    assert {tensor.format for tensor in result.tensors} == {"q4_0", "f8_e4m3", "f32"}


@pytest.mark.parametrize(
    ("value", "cause"),
    [(465, r"465 at \[3, 5\].* is 448"), (np.inf, r"infinity at \[3, 5\]"), (np.nan, "NaN at")],
)
def test_what_it_cannot_hold_is_refused(tmp_path, out, value, cause):
    with pytest.raises(nqk.QuantizationError, match=cause):
        nqk.quantize_file(with_one_weight(tmp_path / "in.gguf", value), out, "Q8_0", **ALL)
    assert not out.exists()


def test_weights_too_small_for_it_are_named(tmp_path, out):
    small = {UP: models.weights((512, 256), ml_dtypes.bfloat16) / 64}
    source = models.save_llama(tmp_path / "in.gguf", replaced=small, layers=1)
    (note,) = nqk.quantize_file(source, out, "Q8_0", **ALL).notes
    assert f"of {UP}, whose weights are out of its range" in note


def test_a_nan_in_it_is_reported_and_refused(float8, tmp_path, out, report):
    data = bytearray(float8.read_bytes())
    data[next(t.offset for t in GgufModel(float8).tensors if t.name == UP) + 258] = 0xFF
    (damaged := tmp_path / "damaged.gguf").write_bytes(data)
    (found,) = json.loads(report(damaged, "--json").out)["damaged"]
    assert (found["name"], found["problem"], found["first_index"]) == (UP, "NaN", [1, 2])
    for preset in ("Q8_0", "F32", "COPY"):
        with pytest.raises(nqk.QuantizationError, match=r"NaN at \[1, 2\]"):
            nqk.quantize_file(damaged, out, preset)
