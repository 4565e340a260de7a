"""What the report says of a sound checkpoint."""

import itertools
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import nqk
from nqk._cli.report import DEFAULT_FORMATS
from nqk._model import tensors
from nqk._pipeline import encode as encoding
from nqk._storage import Storage
from tests.cli.support import matrix, save


def test_figures_of_a_matrix_worked_by_hand(report, tmp_path):
    # Each row spans 15, so its scale is 1, and only the 2.25 is off the grid.
    weight = np.zeros((2, 32), np.float32)
    weight[:, 0], weight[1, 1] = (-15, 15), 2.25
    path = save(tmp_path / "m.safetensors", weight=weight, bias=np.ones(5, np.float32))
    found = report(path, "--format", "uint4", "--json").json()
    assert (found["weights"], found["bits_per_weight"], found["model_bytes"]) == (64, 32, 276)
    [result] = found["formats"]
    assert (result["format"], result["scale_dtype"]) == ("uint4:32", "float16")
    assert result["bits_per_weight"] == 4 + (16 + 4) / 32
    assert result["model_bytes"] == 32 + 4 + 1 + 20
    assert result["largest_error"] == 0.25
    assert result["relative_error"] == pytest.approx(0.25 / (2 * 15**2 + 2.25**2) ** 0.5)


def test_formats_that_differ_in_their_scales_alone_are_told_apart(report, tmp_path):
    path = save(tmp_path / "m.safetensors", weight=matrix())
    rows = report(path, "--format=uint4,uint4:fp32,uint4:64", "--json").json()["formats"]
    assert [row["format"] for row in rows] == ["uint4:32:fp16", "uint4:32:fp32", "uint4:64"]


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_slabs_add_up_to_the_whole_tensor(report, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(tensors, "SLAB_WEIGHTS", 4 * 80)
    weight = matrix(10, 80).astype(dtype)
    path = save(tmp_path / "m.safetensors", weight=weight)
    [result] = report(path, "--format=uint4", "--scale-dtype=float32", "--json").json()["formats"]
    whole = nqk.quantize(weight, "uint4", block=32)
    exact = weight.astype(np.float64)
    error = exact - nqk.dequantize(whole)
    assert result["model_bytes"] == whole.nbytes
    assert result["relative_error"] == pytest.approx(np.linalg.norm(error) / np.linalg.norm(exact))
    assert result["largest_error"] == pytest.approx(np.abs(error).max(), rel=1e-5)


@pytest.mark.parametrize(
    ("shape", "rows"), [((4, 8, 3, 3), 4), ((3, 5, 64), 15), ((64, 2), 64), ((1, 6, 32), 6)]
)
def test_rows_of_convolutions_and_stacked_matrices(report, tmp_path, shape, rows):
    path = save(tmp_path / "m.safetensors", weight=np.ones(shape, np.float32))
    [result] = report(path, "--format", "int8:row:symmetric", "--json").json()["formats"]
    assert result["model_bytes"] == np.prod(shape) + 2 * rows


def test_formats_are_taken_in_order_once_each(report, model):
    found = report(model, "--format", "UINT4, int8:symmetric:ROW", "--format=uint4:32", "--json")
    assert [row["format"] for row in found.json()["formats"]] == ["uint4:32", "int8:row:symmetric"]


def test_table_has_every_default_format_and_fits_80_columns(report, tmp_path):
    name = "model.language_model.layers.17.block_sparse_moe.experts.112.gate_proj.weight"
    outcome = report(save(tmp_path / "m.safetensors", **{name: matrix()}))
    assert (outcome.status, outcome.err) == (0, "")
    lines = outcome.out.splitlines()
    assert max(map(len, lines)) <= 80
    assert "…" not in outcome.out
    assert set(DEFAULT_FORMATS) <= {line.split()[0] for line in lines if line.strip()}


def test_worst_tensor_comes_first(report, tmp_path):
    spiky = matrix()
    spiky[:, ::32] = 15
    path = save(tmp_path / "m.safetensors", even=matrix(), spiky=spiky, zero=0 * spiky)
    [result] = report(path, "--format", "uint4", "--json").json()["formats"]
    assert [tensor["name"] for tensor in result["tensors"]] == ["spiky", "even", "zero"]
    assert result["tensors"][-1]["relative_error"] == 0
    listed = report(path, "--format", "uint4", "--worst", 1).out.partition("Worst")[2]
    assert "spiky" in listed
    assert "even" not in listed


def test_skipped_tensors_have_their_reasons(report, tmp_path):
    path = save(
        tmp_path / "m.safetensors",
        weight=matrix(),
        norm=np.ones(4, np.float32),
        token=np.ones((1, 1, 4), np.float32),
        ids=np.ones((2, 2), np.int64),
        tiny=np.ones((2, 2), ml_dtypes.float8_e4m3fn),
        nothing=np.ones((0, 4), np.float32),
    )
    skipped = report(path, "--format", "uint4", "--json").json()["skipped"]
    reasons = {tensor["name"]: tensor["reason"] for tensor in skipped}
    words = {"norm": "vector", "token": "vector", "ids": "I64", "tiny": "F8", "nothing": "empty"}
    assert reasons.keys() == words.keys()
    table = report(path, "--format", "uint4").out
    for name, word in words.items():
        assert word in reasons[name]
        assert name in table
        assert reasons[name] in table


def test_a_cast_that_overflows_is_an_error_figure_not_infinity(report, tmp_path):
    path = save(tmp_path / "m.safetensors", weight=np.full((2, 2), 70000, np.float32))
    [result] = report(path, "--format", "float16", "--json").json()["formats"]
    assert result["largest_error"] == 70000 - 65504


def test_names_stay_text(report, tmp_path):
    name = "[red]a[/b]:smile:\x1b[2J\n\u202eé"
    path = save(tmp_path / "[b].safetensors", **{name: matrix(), name + "!": matrix()[0]})
    table = report(path, "--format", "uint4").out
    assert table.count(r"[red]a[/b]:smile:\x1b[2J\n\u202eé") == 2
    assert table.replace("\n", "").isprintable()
    assert str(path) in table.replace("\n", "")
    found = report(path, "--format", "uint4", "--json")
    assert found.out.isascii()
    assert found.json()["formats"][0]["tensors"][0]["name"] == name


def test_threads_change_no_figure(report, tmp_path):
    path = save(tmp_path / "m.safetensors", weight=matrix(2048, 1024))
    runs = [report(path, "--format=uint4", "--json", "--threads", n).json() for n in (1, 3)]
    assert [run["threads"] for run in runs] == [1, 3]
    assert runs[0]["formats"][0]["tensors"] == runs[1]["formats"][0]["tensors"]


def test_speed_leaves_out_the_call_that_compiles(report, model, monkeypatch):
    clock, costs = [0], itertools.chain([1000], itertools.repeat(2))
    encode = Storage.quantize

    def slow_at_first(*arguments):
        clock[0] += next(costs)
        return encode(*arguments)

    monkeypatch.setattr(Storage, "quantize", slow_at_first)
    monkeypatch.setattr(encoding, "perf_counter", lambda: clock[0])
    [result] = report(model, "--format=uint4", "--json").json()["formats"]
    assert result["weights_per_second"] == 8 * 64 / 2


def test_memory_does_not_grow_with_the_model(report, tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "SLAB_WEIGHTS", 1 << 16)
    large = save(tmp_path / "large.safetensors", **{f"w{i}": matrix(2048, 1024) for i in range(3)})
    report(large, "--format=uint4", "--json")
    tracemalloc.start()
    try:
        assert report(large, "--format=uint4", "--json").json()["weights"] == 3 << 21
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 1 << 18 < peak < 1 << 21  # One slab is 2^18 bytes, and one tensor 2^23.
