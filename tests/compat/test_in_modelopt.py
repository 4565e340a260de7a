"""`qdq_to_dq` beside ModelOpt's, and in its place."""

import warnings

import numpy as np
import onnx
import pytest

import nqk
from devtools.onnx_models import (
    LAYERS,
    assert_folds,
    graph_of,
    info,
    initializers,
    layer_model,
    model_of,
    normal,
    outputs_of,
)
from nqk.compat.onnx import qdq_to_dq

pytestmark = [pytest.mark.torch, pytest.mark.patched_libraries]

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from modelopt.onnx.quantization import qdq_utils, quantize


def contents(model):
    arrays = initializers(model.graph).items()
    return list(model.graph.node), {name: (a.dtype, a.shape, a.tobytes()) for name, a in arrays}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("code", "zero"), [("int8", 0), ("int8", -7), ("float8_e4m3fn", 0)])
@pytest.mark.parametrize("scales", ["()", "(1,)", "axis"])
@pytest.mark.parametrize("op", LAYERS)
def test_same_model_as_the_hosts(op, scales, code, zero, dtype):
    for seed in range(3):
        theirs, ours = (layer_model(op, scales, 33, code, zero, dtype, seed) for _ in range(2))
        assert contents(qdq_to_dq(ours)) == contents(qdq_utils.qdq_to_dq(theirs))


@pytest.mark.parametrize("scales", ["()", "(1,)"])
@pytest.mark.parametrize("op", LAYERS)
def test_per_tensor_scale_through_the_host(op, scales):
    with nqk.patch("modelopt"):
        assert_folds(qdq_utils.qdq_to_dq, layer_model(op, scales))


@pytest.mark.parametrize(
    "options", [{"code": "uint8"}, {"code": "int4"}, {"zero": None}, {"scales": "blocked"}]
)
def test_what_the_host_gets_wrong_works_once_patched(options):
    error = onnx.shape_inference.InferenceError if "code" in options else RuntimeError
    with pytest.raises(error):
        assert_folds(qdq_utils.qdq_to_dq, layer_model("MatMul", **options))
    with nqk.patch("modelopt"):
        assert_folds(qdq_utils.qdq_to_dq, layer_model("MatMul", **options))


def test_patch_keeps_the_hosts_removal_of_casts():
    models = [layer_model("MatMul") for _ in range(2)]
    for model in models:
        model.graph.value_info.append(info("restored", (10, 4)))
        model.graph.node.insert(2, onnx.helper.make_node("Cast", ["restored"], ["same"], to=1))
        model.graph.node[3].input[1] = "same"
    with nqk.patch("modelopt"):
        qdq_utils.qdq_to_dq(onnx_model=models[0])
    assert contents(models[0]) == contents(qdq_utils.qdq_to_dq(models[1]))
    assert len(models[0].graph.node) == 2


@pytest.mark.filterwarnings("ignore")
def test_hosts_public_quantize_uses_the_patch(tmp_path, monkeypatch):
    nodes = [onnx.helper.make_node("Conv", ["x", "w"], ["y"], "conv")]
    ends = [info("x", (1, 32, 6, 6))], [info("y", (1, 32, 4, 4))]
    model = model_of(graph_of(nodes, *ends, w=normal((32, 32, 3, 3))), opset=19)
    model.ir_version = 10
    onnx.save(model, tmp_path / "model.onnx")

    def quantized(name):
        quantize(
            str(tmp_path / "model.onnx"),
            calibration_data=normal((2, 32, 6, 6)),
            calibration_method="max",
            calibration_eps=["cpu"],
            high_precision_dtype="fp32",
            dq_only=True,
            output_path=str(tmp_path / name),
        )
        return onnx.load(tmp_path / name)

    calls, real = [], nqk.quantize_linear
    monkeypatch.setattr(nqk, "quantize_linear", lambda *a, **k: calls.append(1) or real(*a, **k))
    theirs = quantized("theirs.onnx")
    with nqk.patch("modelopt"):
        ours = quantized("ours.onnx")
    assert calls == [1]
    assert initializers(ours.graph)["w"].dtype == np.int8
    assert outputs_of(ours) == outputs_of(theirs)
