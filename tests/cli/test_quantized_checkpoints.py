"""nqk report on a safetensors checkpoint that is quantized already."""

import json

import numpy as np

from tests.cli.support import matrix, save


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
