"""Block formats and scaled minifloats in the report."""

import numpy as np
import pytest

import nqk
from nqk._model import tensors
from tests.cli.support import matrix, save


@pytest.fixture
def mixed(tmp_path):
    """Only `wide` fits a block of 256."""
    stored = {"wide": matrix(4, 512), "narrow": 100 * matrix(6, 96), "bias": matrix()[0]}
    return save(tmp_path / "m.safetensors", **stored)


@pytest.mark.parametrize(
    ("text", "options", "bits"),
    [
        ("q4_k", {}, 4.5),
        ("q8_0", {}, 8.5),
        ("float4_e2m1fn:32", {"block": 32, "scale_dtype": "float16"}, 4.5),
        ("float6_e2m3fn:16", {"block": 16, "scale_dtype": "float16"}, 7),
        ("float8_e4m3fn:row", {"block": -1, "scale_dtype": "float16"}, 8 + 16 / 256),
    ],
)
def test_figures_are_those_of_the_whole_tensor(report, tmp_path, monkeypatch, text, options, bits):
    monkeypatch.setattr(tensors, "SLAB_WEIGHTS", 4 * 256)
    weight = matrix(10, 256)
    path = save(tmp_path / "m.safetensors", weight=weight)
    [result] = report(path, "--format", text.upper(), "--json").json()["formats"]
    error = weight - nqk.dequantize(nqk.quantize(weight, text.partition(":")[0], **options))
    assert (result["format"], result["scale_dtype"]) == (text, options.get("scale_dtype"))
    assert (result["bits_per_weight"], result["model_bytes"]) == (bits, bits * weight.size / 8)
    assert (result["weights"], result["left_out"]) == (weight.size, [])
    assert result["relative_error"] == pytest.approx(np.linalg.norm(error) / np.linalg.norm(weight))


def test_a_minifloat_is_scaled_and_symmetric_however_it_is_spelled(report, model):
    found = report(model, "--format=float8_e5m2,float8_e5m2:32:symmetric", "--json").json()
    assert [result["format"] for result in found["formats"]] == ["float8_e5m2:32"]


def test_a_matrix_that_does_not_fit_is_left_out_for_that_format_alone(report, mixed):
    partial, whole = report(mixed, "--format=q4_k,q8_0", "--json").json()["formats"]
    assert (partial["weights"], partial["bits_per_weight"]) == (2048, 4.5)
    assert partial["model_bytes"] == 8 * 144 + 4 * 6 * 96 + 4 * 64
    assert [tensor["name"] for tensor in partial["tensors"]] == ["wide"]
    [left_out] = partial["left_out"]
    assert (left_out["name"], left_out["shape"], left_out["bytes"]) == ("narrow", [6, 96], 2304)
    assert "multiple of 256" in left_out["reason"]
    assert (whole["weights"], whole["left_out"]) == (2048 + 576, [])


def test_the_table_sets_partial_figures_apart(report, mixed):
    table = " ".join(report(mixed, "--format=q4_k,q8_0").out.split())
    assert table.index("q8_0 8.50") < table.index("q4_k * 4.50")
    assert "* Left out of q4_k: 1 matrix whose rows are not a multiple of 256 long" in table
    assert "only 2,048 of the 2,624 weights" in table
    assert "*" not in report(mixed, "--format=q8_0").out


def test_a_format_that_nothing_fits_has_no_figures(report, model):
    found = report(model, "--format=q4_k", "--json").json()
    [result] = found["formats"]
    figures = "bits_per_weight", "relative_error", "largest_error", "weights_per_second"
    assert [result[key] for key in figures] == [None] * 4
    assert (result["weights"], result["model_bytes"]) == (0, found["model_bytes"])
    assert "q4_k * - - - - -" in " ".join(report(model, "--format=q4_k").out.split())


def test_clipping_is_an_error_figure_not_a_warning(report, tmp_path):
    path = save(tmp_path / "m.safetensors", weight=np.full((2, 64), 3000, np.float32))
    [result] = report(path, "--format=nvfp4", "--json").json()["formats"]
    assert result["largest_error"] == 3000 - 2688


def test_a_block_too_large_is_placed_within_its_tensor(report, tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "SLAB_WEIGHTS", 4 * 64)
    weight = matrix()
    weight[5, 40] = 1e8
    message = report(save(tmp_path / "m.safetensors", huge=weight), "--format=q8_0").refusal()
    assert "tensor huge holds 1e+08 at [5, 40], which is too large for q8_0\n" in message
