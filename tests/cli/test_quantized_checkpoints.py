"""nqk report on a safetensors checkpoint that is quantized already."""

import json

import numpy as np
import pytest

import nqk
from tests.cli.support import matrix, save
from tests.support.checkpoints import save_blocks


def checkpoint(folder, scale, **others):
    tensors = {"layer.weight_packed": np.ones((8, 256), np.int32), "layer.weight_scale": scale}
    return save(folder / "model.safetensors", **tensors, **others)


def test_scales_are_not_measured_as_weights(report, tmp_path):
    path = checkpoint(tmp_path, np.ones((8, 64), np.float32), **{"head.scales": matrix()})
    found = report(path, "--format", "int8:row", "--json").json()
    assert (found["damaged"], found["matrices"]) == ([], 1)
    reasons = {tensor["name"]: tensor["reason"] for tensor in found["skipped"]}
    assert reasons["layer.weight_scale"] == "a quantized matrix's scales"


def test_bad_scales_are_flagged(report, tmp_path):
    scale = np.ones((8, 64), np.float16)
    scale[1, 2], scale[3, 4], scale[5, 6:8] = np.nan, np.inf, 0
    path = checkpoint(tmp_path, scale)
    outcome = report(path, "--json")
    found = [
        (d["problem"], d["count"], d["first_index"]) for d in json.loads(outcome.out)["damaged"]
    ]
    assert outcome.status == 1
    assert found == [("NaN", 1, [1, 2]), ("infinite", 1, [3, 4]), ("broken", 2, [5, 6])]
    assert "layer.weight_scale" in report(path).out


@pytest.mark.parametrize(
    ("dtype", "bad", "problem"),
    [("float8_e4m3fn", 0x7F, "NaN"), ("float8_e4m3fn", 0, "broken"), ("uint8", 0xFF, "NaN")],
)
def test_8_bit_scales_are_searched(report, tmp_path, dtype, bad, problem):
    scale = np.full((8, 64), 0x38, np.uint8)
    scale[1, 2] = bad
    outcome = report(checkpoint(tmp_path, scale.view(dtype)), "--json")
    [found] = json.loads(outcome.out)["damaged"]
    assert (outcome.status, found["problem"], found["first_index"]) == (1, problem, [1, 2])


def test_packed_codes_count_as_the_weights_that_they_hold(report, tmp_path):
    source = save_blocks(tmp_path / "in", {"model_type": "llama"}, dtype="float16")
    nqk.quantize_file(source, tmp_path / "out", "int4", include="*")
    found, each = report(tmp_path / "out", "--json").json(), 16 * 64
    bits = 4 + (16 + 4) / 32 + 2 * 64 / each  # with the scales, the zero points and the shape
    assert found["bits_per_weight"] == bits
    assert found["stored"] == [
        {"stored_as": "int4", "tensors": 23, "weights": 23 * each, "bytes": 23 * each * bits / 8}
    ]


def test_gptq_codes_take_their_bits_from_the_config(report, tmp_path):
    tensors = {"a.qweight": np.ones((16, 8), np.int32), "a.scales": np.ones((1, 8), np.float16)}
    save(tmp_path / "model.safetensors", **tensors)
    (tmp_path / "config.json").write_text('{"quantization_config": {"bits": 4}}')
    assert report(tmp_path, "--json").json()["bits_per_weight"] == 4 + 16 / 128
