"""`qdq_to_dq`: the folded model is valid, and ONNX Runtime gives the same outputs for it."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from devtools.onnx_models import (
    LAYERS,
    assert_folds,
    graph_of,
    info,
    initializers,
    layer_model,
    model_of,
    normal,
    op_types,
    pair,
    restoring_model,
)
from nqk.compat.onnx import qdq_to_dq
from tests.support.compare import assert_same

INTEGERS = [f"{sign}int{bits}" for bits in (2, 4, 8, 16) for sign in ("", "u")]
FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
WEIGHT, SCALE, ZERO = normal((5, 7)), np.float32(0.02), np.int8(3)
CONSTANTS = {"w": WEIGHT, "scale": SCALE, "zero": ZERO}
Y = info("y", WEIGHT.shape)


@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize("scales", ["()", "(1,)", "axis", "blocked"])
@pytest.mark.parametrize("op", LAYERS)
def test_layers(op, scales, channels):
    model = layer_model(op, scales, channels, zero=-3)
    assert_folds(qdq_to_dq, model)
    assert initializers(model.graph)["w"].dtype == np.int8


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("scales", ["()", "axis", "blocked"])
@pytest.mark.parametrize("code", INTEGERS + FLOAT8)
def test_code_types(code, scales, dtype):
    model = layer_model("MatMul", scales, 5, code, int(code in INTEGERS), dtype)
    if dtype == "float16":
        # Between a QuantizeLinear and a MatMul, ONNX Runtime skips the rounding to float16.
        del model.graph.node[-1]
        model.graph.output[0].CopyFrom(info("restored", (10, 5), dtype))
    assert_folds(qdq_to_dq, model)
    assert initializers(model.graph)["w"].dtype == code


@pytest.mark.parametrize("code", ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"])
def test_code_types_that_onnx_runtime_lacks_on_a_cpu(code):
    model = restoring_model(WEIGHT, np.float32(0.3), np.zeros((), code))
    model.opset_import[0].version, model.ir_version = 28, onnx.IR_VERSION
    expected = ReferenceEvaluator(model).run(None, {})[0]
    onnx.checker.check_model(qdq_to_dq(model), full_check=True)
    assert initializers(model.graph)["w"].dtype == code
    assert_same(ReferenceEvaluator(model).run(None, {})[0], expected)


@pytest.mark.parametrize("scale_type", ["bfloat16", "float8_e8m0fnu"])
def test_scale_types_that_onnx_runtime_lacks_on_a_cpu(scale_type):
    weight = normal((64, 64), dtype="bfloat16")
    scale = np.linspace(0.01, 0.1, 64).astype(scale_type)
    folded = qdq_to_dq(restoring_model(weight, scale, np.zeros(64, "i2")))
    expected = np.rint(weight / scale.astype("bfloat16")).astype(np.int16)
    assert_same(initializers(folded.graph)["w"], expected)


@pytest.mark.parametrize(
    ("opset", "weight_type", "scale_type", "declared", "precision"),
    [
        (21, "float16", "float16", {}, "float32"),
        (23, "float16", "float16", {}, "float16"),
        (23, "float32", "float16", {}, "float16"),
        (23, "float16", "float32", {}, "float32"),
        (23, "float16", "float16", {"precision": TensorProto.FLOAT}, "float32"),
        (23, "float32", "float32", {"precision": TensorProto.FLOAT16}, "float16"),
    ],
)
def test_precision_of_the_division(opset, weight_type, scale_type, declared, precision):
    weight, scale = normal((64, 64), dtype=weight_type), np.array(0.03, scale_type)
    model = restoring_model(weight, scale, np.int16(0), quantize=declared)
    model.opset_import[0].version = opset
    assert_folds(qdq_to_dq, model)
    codes = initializers(model.graph)["w"]
    for dtype in ("float16", "float32"):
        quotients = weight.astype(dtype) / scale.astype(dtype)
        assert (codes == np.rint(quotients)).all() == (dtype == precision)


@pytest.mark.parametrize("scales", ["()", "axis", "blocked"])
def test_no_zero_point_means_uint8(scales):
    model = layer_model("Gemm", scales, zero=None)
    assert_folds(qdq_to_dq, model)
    assert initializers(model.graph)["w"].dtype == np.uint8


@pytest.mark.parametrize("empty_name", [False, True])
def test_output_dtype(empty_name):
    model = restoring_model(WEIGHT, SCALE, quantize={"output_dtype": TensorProto.INT4})
    model.graph.node[0].input.extend([""] * empty_name)
    assert_folds(qdq_to_dq, model)
    assert initializers(model.graph)["w"].dtype == ml_dtypes.int4


@pytest.mark.parametrize("saturate", [0, 1])
def test_saturate(saturate):
    zero = np.zeros((), "float8_e5m2")
    # Far past the largest code: just past it, ONNX Runtime gives NaN in the place of infinity.
    model = restoring_model(
        np.float32([1, -1e6, 1e6]), np.float32(1), zero, quantize={"saturate": saturate}
    )
    assert_folds(qdq_to_dq, model)
    assert np.isinf(initializers(model.graph)["w"]).any() != saturate


def test_integer_codes_saturate_and_round_ties_to_even():
    model = restoring_model(np.float32([3e9, -np.inf, 0.5, 1.5, -2.5]), np.float32(1), np.int8(0))
    assert_folds(qdq_to_dq, model)
    assert initializers(model.graph)["w"].tolist() == [127, -128, 0, 2, -2]


def test_pruned_channel_with_a_scale_of_zero():
    weight, scale = np.float32([[0, 0, 0], [1, -1, 0], [1, 2, 3]]), np.float32([0, 0, 1])
    model = qdq_to_dq(restoring_model(weight, scale, np.int8([5, 0, 0]), axis=-2))
    assert initializers(model.graph)["w"].tolist() == [[5, 5, 5], [127, -128, 0], [1, 2, 3]]


@pytest.mark.parametrize("other_use", ["none", "node", "output"])
def test_shared_weight_stays_only_while_it_is_used(other_use):
    nodes = [*pair("w", "y"), *pair("w", "coarse", ["wide"])]
    outputs = [Y, info("coarse", WEIGHT.shape)]
    if other_use == "node":
        nodes.append(helper.make_node("Neg", ["w"], ["minus"]))
    if other_use != "none":
        outputs.append(info("minus" if other_use == "node" else "w", WEIGHT.shape))
    model = model_of(graph_of(nodes, [], outputs, wide=np.float32(0.5), **CONSTANTS))
    assert_folds(qdq_to_dq, model)
    assert ("w" in initializers(model.graph)) == (other_use != "none")


def test_codes_with_several_readers_that_are_also_an_output():
    nodes = [*pair("w", "y"), helper.make_node("DequantizeLinear", ["y_codes", "scale"], ["z"])]
    outputs = [Y, info("z", WEIGHT.shape), info("y_codes", WEIGHT.shape, "int8")]
    assert_folds(qdq_to_dq, model_of(graph_of(nodes, [], outputs, **CONSTANTS)))


def test_constant_and_identity_nodes():
    nodes = [
        helper.make_node("Constant", [], ["first"], value=numpy_helper.from_array(WEIGHT)),
        helper.make_node("Identity", ["first"], ["w"]),
        helper.make_node("Constant", [], ["scale"], value_floats=[0.1] * 7),
        helper.make_node("Constant", [], ["zero"], value=numpy_helper.from_array(np.ones(7, "i1"))),
        *pair("w", "y"),
    ]
    model = model_of(graph_of(nodes, [], [Y]))
    assert_folds(qdq_to_dq, model)
    assert list(op_types(model.graph)) == ["Constant", "Constant", "DequantizeLinear"]


def test_recorded_types_follow_the_weight():
    model = onnx.shape_inference.infer_shapes(layer_model("Conv", "axis"))
    model.graph.value_info.append(info("w", (4, 5, 3, 3)))
    assert_folds(qdq_to_dq, model)
    assert [entry.name for entry in model.graph.value_info] == ["restored"]


def _branch(nodes, **constants):
    return graph_of(nodes, [], [info(nodes[-1].output[0], WEIGHT.shape)], **constants)


def _choice(output, then_branch, else_branch):
    return helper.make_node(
        "If", ["flag"], [output], then_branch=then_branch, else_branch=else_branch
    )


def test_subgraphs():
    """Siblings reuse a name, and the branches read a weight and codes from two graphs out."""
    first, second = (_branch(pair("own", "a"), own=normal((5, 7), seed)) for seed in (1, 2))
    restore = helper.make_node("DequantizeLinear", ["outer_codes", "scale", "zero"], ["b"])
    deep = _choice("c", _branch(pair("w", "d")), _branch([restore]))
    nodes = [
        pair("other", "outer")[0],
        _choice("y", first, second),
        _choice("z", _branch([deep]), _branch([deep])),
    ]
    ends = [info("flag", [], bool)], [Y, info("z", WEIGHT.shape)]
    model = model_of(graph_of(nodes, *ends, other=normal((5, 7), 3), **CONSTANTS))
    assert_folds(qdq_to_dq, model, {"flag": np.array(True)}, {"flag": np.array(False)})
    assert set(initializers(model.graph)) == {"scale", "zero", "outer_codes"}


def test_weight_that_a_subgraph_reads_as_floats_stays():
    branch = _branch([helper.make_node("Neg", ["w"], ["minus"])])
    nodes = [*pair("w", "y"), _choice("z", branch, branch)]
    ends = [info("flag", [], bool)], [Y, info("z", WEIGHT.shape)]
    assert_folds(qdq_to_dq, model_of(graph_of(nodes, *ends, **CONSTANTS)), {"flag": np.array(True)})


def test_loop_variable_that_hides_a_weight_is_not_constant():
    nodes = [*pair("w", "a"), helper.make_node("Add", ["a", "a"], ["next"])]
    nodes.append(helper.make_node("Identity", ["go"], ["on"]))
    inputs = [info("turn", [], "int64"), info("go", [], bool), info("w", WEIGHT.shape)]
    body = graph_of(nodes, inputs, [info("on", [], bool), info("next", WEIGHT.shape)])
    loop = helper.make_node("Loop", ["turns", "", "w"], ["y"], body=body)
    model = model_of(graph_of([loop], [], [Y], turns=np.int64(2), **CONSTANTS))
    assert_folds(qdq_to_dq, model, left=1)


@pytest.mark.parametrize("cause", ["activation", "overridable", "scale", "precision", "domain"])
def test_nodes_that_must_stay(cause):
    model = restoring_model(WEIGHT, SCALE, ZERO)
    graph = model.graph
    if cause in ("activation", "overridable"):
        graph.input.append(info("w", WEIGHT.shape))
    if cause == "activation":
        del graph.initializer[0]
    if cause == "scale":
        graph.input.append(info("scale", []))
    if cause == "precision":
        graph.node[0].attribute.append(helper.make_attribute("precision", TensorProto.DOUBLE))
    if cause == "domain":
        graph.node[0].domain = "com.example"
    before = model.SerializeToString()
    assert qdq_to_dq(model).SerializeToString() == before


def test_onnx_runtimes_own_operators():
    model = restoring_model(WEIGHT, SCALE, np.int16(3), domain="com.microsoft")
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    assert_folds(qdq_to_dq, model)


def test_external_data(tmp_path):
    path, expected = tmp_path / "model.onnx", qdq_to_dq(layer_model("Conv", "axis"))
    marked = layer_model("Conv", "axis")
    onnx.external_data_helper.convert_model_to_external_data(marked, size_threshold=0)
    onnx.save(qdq_to_dq(marked), path)
    assert_same(initializers(onnx.load(path).graph)["w"], initializers(expected.graph)["w"])

    onnx.save(layer_model("Conv", "axis"), path, save_as_external_data=True, size_threshold=0)
    model = onnx.load(path, load_external_data=False)
    assert_refused(model, "'w' is in an external file .* onnx.load_external_data_for_model")
    onnx.load_external_data_for_model(model, str(tmp_path))
    assert_folds(qdq_to_dq, model)
    onnx.save(model, tmp_path / "folded.onnx", save_as_external_data=True, size_threshold=0)
    onnx.checker.check_model(tmp_path / "folded.onnx", full_check=True)


def assert_refused(model, message):
    before = model.SerializeToString()
    with pytest.raises(RuntimeError, match=message):
        qdq_to_dq(model)
    assert model.SerializeToString() == before


@pytest.mark.parametrize(
    ("changed", "attributes", "message"),
    [
        ({"w": np.float32([[1, np.nan]])}, {}, r"NaN at index \(0, 1\)"),
        ({"scale": np.float32(np.inf)}, {}, "scale is inf"),
        ({"scale": np.ones(3, "f4")}, {}, r"scale has shape \(3,\)"),
        ({"scale": np.ones(7, "f4")}, {"axis": 2}, "axis 2 does not fit"),
        ({"zero": np.int32(0)}, {}, "int32"),
        ({}, {"output_dtype": TensorProto.UINT8}, "UINT8, but the zero point is INT8"),
        ({"w": None}, {}, "nothing in the graph is named 'w'"),
    ],
)
def test_failure_in_a_later_node_leaves_the_model_as_it_was(changed, attributes, message):
    constants = {name: v for name, v in (CONSTANTS | changed).items() if v is not None}
    nodes = [*pair("good", "z", ["step"]), *pair("w", "y", **attributes)]
    model = model_of(graph_of(nodes, [], [Y], good=WEIGHT, step=SCALE, **constants))
    assert_refused(model, f"'y_codes'.*{message}")


def test_not_a_model():
    with pytest.raises(ValueError, match="ModelProto, not str"):
        qdq_to_dq("model.onnx")
    with pytest.raises(ValueError, match="empty"):
        qdq_to_dq(onnx.ModelProto())


def test_folding_twice_changes_nothing():
    model = qdq_to_dq(layer_model("Gemm"))
    before = model.SerializeToString()
    assert qdq_to_dq(model).SerializeToString() == before
