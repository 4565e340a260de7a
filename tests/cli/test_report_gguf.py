"""`nqk report` on GGUF files, sound and damaged."""

import json

import numpy as np
import pytest

from devtools import gguf_models as models
from nqk._containers.gguf.tensor_types import TYPES
from tests.cli.support import matrix, save


def blocks(name, offset=0, patch=b""):
    """Four rows of two blocks. The patch goes into blocks 5 and 6."""
    data = np.zeros((8, TYPES[name].block_bytes), np.uint8)
    data[5:7, offset : offset + len(patch)] = list(patch)
    return data.reshape(4, -1), models.Type[name.upper()]


def test_gguf_gives_the_figures_of_safetensors(report, tmp_path):
    tensors = {"weight": matrix(), "bias": matrix()[0]}
    paths = (
        models.save(tmp_path / "no suffix", tensors),
        save(tmp_path / "a.safetensors", **tensors),
    )
    ours, theirs = (report(path, "--format", "q8_0", "--json").json() for path in paths)
    assert ours["formats"][0]["tensors"] == theirs["formats"][0]["tensors"]
    assert ours["model_bytes"] == theirs["model_bytes"]
    assert (ours["damaged"], theirs["damaged"]) == ([], None)


def test_a_quantized_file_is_described(report, tmp_path):
    models.save(
        tmp_path / "m.gguf", {"a": blocks("q4_k"), "b": blocks("q4_k")}, split_max_tensors=1
    )
    path = min(tmp_path.iterdir())
    result = report(path, "--json").json()
    assert result["stored"] == [{"stored_as": "q4_k", "tensors": 2, "weights": 4096, "bytes": 2304}]
    assert (result["formats"], result["bits_per_weight"]) == ([], None)
    assert "Nothing that was searched is NaN" in report(path).out


@pytest.mark.parametrize(
    ("name", "offset", "patch", "problem"),
    [
        ("q8_0", 0, b"\x00\x7c", "infinite"),
        ("q4_1", 2, b"\x01\xfc", "NaN"),
        ("q2_k", 82, b"\x00\xfc", "infinite"),
        ("q6_k", 208, b"\x00\x7e", "NaN"),
        ("iq1_m", 53, b"\xc0\x00\x70", "infinite"),
        ("mxfp4", 0, b"\xff", "NaN"),
        ("mxfp4", 0, b"\xfe", "broken"),
        ("nvfp4", 3, b"\x7f", "broken"),
        ("nvfp4", 1, b"\x81", "broken"),
    ],
)
def test_a_bad_scale_is_flagged(report, tmp_path, monkeypatch, name, offset, patch, problem):
    size = TYPES[name].block_size
    monkeypatch.setattr("nqk._model.tensors.SLAB_WEIGHTS", 2 * size)
    path = models.save(tmp_path / "m.gguf", {"a": blocks(name), "b": blocks(name, offset, patch)})
    outcome = report(path, "--json")
    message = f"nqk: error: {path} has 1 damaged tensor; use an undamaged copy\n"
    assert (outcome.status, outcome.err) == (1, message)
    assert json.loads(outcome.out)["damaged"] == [
        {"name": "b", "stored_as": name, "problem": problem, "count": 2, "first_index": [2, size]}
    ]


def test_the_table_names_damage_as_text(report, tmp_path):
    bad = matrix()
    bad[3, 4] = np.nan
    tensors = {"good": matrix(), "[b]\x1b[2J": bad, "blocks": blocks("q8_0", 0, b"\x00\x7c")}
    outcome = report(models.save(tmp_path / "m.gguf", tensors), "--format", "q8_0")
    lines = [line.split() for line in outcome.out.splitlines()]
    assert [r"[b]\x1b[2J", "f32", "NaN", "value", "1", "[3,", "4]"] in lines
    assert ["blocks", "q8_0", "infinite", "scale", "2", "[2,", "32]"] in lines
    assert "512 weights in 1 matrix" in outcome.out
    assert outcome.status == 1
