"""Every kind of weight shrinks, and ONNX Runtime computes what the source did."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import nqk
from devtools.onnx_models import graph_of, info, initializers, matmul_model, normal, op_types
from tests.cli.support import run_here
from tests.containers.onnx.support import (
    TOLERANCES,
    assert_close,
    converted,
    errors,
    every_layer,
    model_with,
    node,
    run,
)

FORMATS = "int8", "int4", "float16"
W, X = normal((192, 160), 1), {"x": normal((5, 192), 2)}
SEEDED = settings(
    max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)


def reasons(result):
    return {tensor.name: tensor.reason for tensor in result.tensors}


@pytest.mark.parametrize("standard", [False, True])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("opset", "dtype"), [(7, "f4"), (10, "f4"), (11, "f4"), (17, "f2"), (18, "f4"), (23, "f4")]
)
def test_every_layer(tmp_path, opset, dtype, format, standard):
    model, feeds = every_layer(opset, dtype)
    if (dtype, format) == ("f2", "float16"):
        with pytest.raises(nqk.CheckpointError, match="9 x 16 bits already"):
            converted(tmp_path, model, format)
        return
    path, result = converted(tmp_path, model, format, standard_ops=standard)
    assert_close(path, model, feeds, format)
    assert [tensor.name for tensor in result.tensors if not tensor.quantized] == ["bias"]
    assert "Equal matrices are stored once: head as table." in result.notes
    output = onnx.load(path)
    assert (output.graph.input, output.graph.output) == (model.graph.input, model.graph.output)
    assert output.opset_import[0].version == opset
    assert not standard or {node.domain for node in output.graph.node} == {""}
    weights = sum(tensor.size for tensor in initializers(model.graph).values()) - 300 * 160
    assert 8 * result.bytes / weights < {"int8": 9.3, "int4": 6.5, "float16": 16.1}[format]


@pytest.mark.parametrize(
    ("format", "options", "product", "lookup"),
    [
        ("int8", {}, {"MatMulIntegerToFloat"}, True),
        ("int8", {"standard_ops": True}, {"MatMulIntegerToFloat"}, False),
        ("int8", {"float_activations": True}, set(), True),
        ("int4", {}, {"MatMulNBits"}, True),
        ("int4", {"standard_ops": True}, set(), False),
        ("float16", {}, set(), False),
    ],
)
@pytest.mark.parametrize("opset", [9, 17])
def test_the_runtime_takes_its_fast_kernels(tmp_path, opset, format, options, product, lookup):
    path, _ = converted(tmp_path, every_layer(opset, width=192)[0], format, **options)
    if opset < 11 and format == "int8" and product:
        product = set() if options else {"DynamicQuantizeMatMul"}
    session = onnxruntime.SessionOptions()
    session.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    session.optimized_model_filepath = str(loaded := tmp_path / "loaded.onnx")
    onnxruntime.InferenceSession(path, session)
    graph = onnx.load(loaded).graph
    kinds, constants = set(op_types(graph)), initializers(graph)
    assert {kind for kind in kinds if "MatMul" in kind} == (product or {"MatMul"})
    assert ("GatherBlockQuantized" in kinds) == lookup
    for own in (own for own in graph.node if "MatMul" in own.op_type or "Conv" in own.op_type):
        assert own.input[1] in constants, "a weight is computed in each run"
        levels = [a.i for a in own.attribute if a.name == "accuracy_level"]
        assert own.op_type != "MatMulNBits" or levels == [4]


@SEEDED
@given(st.data())
def test_any_gemm(tmp_path, data):
    def draw(*values):
        return data.draw(st.sampled_from(values))

    inputs, outputs, dtype = draw(16, 45, 131, 256), draw(7, 140), draw("f4", "f2")
    format = draw("int8", "int8:64", "int4", "int4:16:symmetric", "int8:row:symmetric")
    flips = {"transA": draw(0, 1), "transB": draw(0, 1)}
    factors = {"alpha": draw(1.0, -0.5), "beta": draw(1.0, 0.0, 3.0)}
    bias = draw(None, (), (outputs,), (4, 1), (4, outputs))
    x, w = normal((4, inputs), 1, dtype), normal((inputs, outputs), 2, dtype)
    feeds = {"x": x.T.copy() if flips["transA"] else x}
    constants = {"w": w.T if flips["transB"] else w}
    constants |= {} if bias is None else {"c": 9 * normal(bias, 3, dtype)}
    gemm = node("Gemm", ["x", *constants], ["y"], **flips, **factors)
    model = model_with([gemm], feeds, {"y": 2}, draw(11, 20), dtype, **constants)
    options = {name: draw(False, True) for name in ("standard_ops", "float_activations")}
    assert_close(converted(tmp_path, model, format, **options)[0], model, feeds, format)


@SEEDED
@given(
    st.sampled_from([16, 48, 50, 96, 384]),
    st.sampled_from(["int8", "int8:32", "int4", "int4:128", "int4:symmetric", "float16"]),
    st.sampled_from([(), (3,), (2, 1, 2)]),
    st.sampled_from(["int32", "int64"]),
    st.booleans(),
)
def test_any_lookup(tmp_path, width, format, shape, index_type, standard):
    feeds = {"ids": np.asarray(np.random.default_rng(0).integers(-40, 40, shape), index_type)}
    gather, outputs = node("Gather", ["table", "ids"], ["y"]), {"y": len(shape) + 1}
    model = model_with([gather], feeds, outputs, table=normal((40, width)))
    path, _ = converted(tmp_path, model, format, standard_ops=standard)
    assert_close(path, model, feeds, format)


@pytest.mark.parametrize("searches", [False, True])
@pytest.mark.parametrize("inputs", [256, 255])
def test_no_input_saturates_a_sum_of_16_bits(tmp_path, inputs, searches):
    """Weights of one sign and inputs at their peak are the worst case, on AVX2 without VNNI."""
    weight = np.abs(normal((inputs, 160))) * np.where(np.arange(160) % 2, 1, -1).astype("f")
    weight[:, :2] = 1, -1
    path, _ = converted(tmp_path, matmul_model(weight), "int8", search_scales=searches)
    stored = initializers(onnx.load(path).graph)
    codes = stored["w_Q8"].astype(int)
    assert 127 <= np.abs(codes[:, :-1:2] + codes[:, 1::2]).max() <= 128
    for tokens in (1, 9):
        [y] = run(path, {"x": np.ones((tokens, inputs), "f")})
        np.testing.assert_allclose(y[-1], codes.sum(1) * stored["w_scales"], rtol=1e-5)


@pytest.mark.parametrize("format", ["int8:32", "int4"])
def test_groups_do_not_saturate_either(tmp_path, format):
    path, _ = converted(tmp_path, matmul_model(np.ones((256, 160), "f")), format)
    for tokens in (1, 9):
        np.testing.assert_allclose(run(path, {"x": np.ones((tokens, 256), "f")})[0], 256, rtol=1e-3)


def test_a_search_lowers_the_error_of_whole_rows(tmp_path):
    plain = converted(tmp_path, matmul_model(W), "int8")[1].relative_error
    searched = converted(tmp_path, matmul_model(W), "int8", search_scales=True)[1].relative_error
    assert searched < 0.99 * plain


@pytest.mark.parametrize("opset", [9, 17, 18])
def test_each_token_has_its_own_scale(tmp_path, opset):
    (weight := W.copy())[:, 3] = 0
    (model := matmul_model(weight)).opset_import[0].version = opset
    path, _ = converted(tmp_path, model, "int8")
    x = X["x"] * np.float32([[0], [1e-12], [1], [1e4], [1e20]])
    [y] = run(path, {"x": x})
    assert not (y[0].any() or y[:, 3].any())
    assert max(errors(y[1:], (x @ weight)[1:])) < 0.03
    assert run(path, {"x": x[:0]})[0].shape == (0, 160)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_a_token_that_is_not_finite_spoils_no_other(tmp_path, format, value):
    """A batch's last row may be all padding, which a softmax turns into NaN."""
    path, _ = converted(tmp_path, matmul_model(W), format)
    (x := X["x"].copy())[-1] = value
    [y] = run(path, {"x": x})
    np.testing.assert_allclose(y[:-1], run(path, {"x": x[:-1]})[0], atol=1e-4)
    assert not np.isfinite(y[-1]).any()


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_a_product_that_fits_float16_only_after_alpha(tmp_path, format):
    gemm, feeds = node("Gemm", ["x", "w"], ["y"], alpha=1e-3), {"x": (100 * X["x"]).astype("f2")}
    model = model_with([gemm], feeds, {"y": 2}, dtype="f2", w=(100 * W).astype("f2"))
    assert_close(converted(tmp_path, model, format)[0], model, feeds, format)


def test_the_last_of_two_opsets_counts_and_stale_names_are_avoided(tmp_path):
    model = model_with([node("MatMul", ["x", "w"], ["y"])], X, {"y": 2}, 18, w=W)
    model.opset_import.append(helper.make_opsetid("", 13))
    model.graph.value_info.append(info("nqk_Abs", [3], "int64"))
    assert_close(converted(tmp_path, model, "int8")[0], model, X, "int8")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("masked", [-np.inf, np.finfo("f").min])
def test_a_table_of_columns_shrinks_and_a_mask_that_is_looked_up_stays(tmp_path, masked, format):
    nodes = [
        node("Gather", ["table", "ids"], ["y"], axis=1),
        node("Gather", ["mask", "ids"], ["rows"]),
    ]
    feeds, mask = {"ids": ints(3, -1)}, np.triu(np.full((160, 160), masked, "f"), 1)
    model = model_with(nodes, feeds, {"y": 2, "rows": 2}, table=W, mask=mask)
    path, result = converted(tmp_path, model, format)
    y, rows = run(path, feeds)
    assert 0 < errors([y], [W[:, [3, -1]]])[0] < TOLERANCES[format]
    assert np.array_equal(rows, mask[[3, -1]]) and "a mask" in reasons(result)["mask"]


def test_float_activations_are_not_rounded(tmp_path):
    (x := X["x"].copy())[:, 0] = 1000  # It meets only zeros, but sets each token's scale.
    (weight := W.copy())[0] = 0
    for is_float in (False, True):
        path, _ = converted(tmp_path, matmul_model(weight), "int8", float_activations=is_float)
        assert (errors(run(path, {"x": x}), [x @ weight])[0] < 0.01) == is_float


def ints(*values):
    return np.array(values, np.int64)


BEHIND = {
    "Transpose": ([node("Transpose", ["s"], ["w"])], {"s": W.T}),
    "Cast": ([node("Cast", ["s"], ["w"], to=TensorProto.FLOAT)], {"s": W.astype("f8")}),
    "Constant": ([node("Constant", [], ["w"], value=numpy_helper.from_array(W))], {}),
    "CastLike": ([node("CastLike", ["s", "x"], ["w"])], {"s": W}),
    "Reshape": ([node("Reshape", ["s", "to"], ["w"])], {"s": W[None], "to": ints(192, 160)}),
    "Split": ([node("Split", ["s"], ["w", "rest"], axis=1)], {"s": np.hstack([W, -W])}),
    "Concat": ([node("Concat", ["s", "t"], ["w"], axis=1)], {"s": W[:, :144], "t": W[:, 144:]}),
    "Shape too": ([node("Shape", ["s"], ["n"]), node("Reshape", ["s", "n"], ["w"])], {"s": W}),
    "weight norm": (
        [
            node("ReduceL2", ["s"], ["norm"], axes=[0]),
            node("Div", ["s", "norm"], ["unit"]),
            node("Mul", ["unit", "gain"], ["w"]),
        ],
        {"s": W, "gain": normal(160)},
    ),
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("way", BEHIND)
def test_a_weight_behind_other_nodes(tmp_path, way, format):
    nodes, constants = BEHIND[way]
    model = model_with([*nodes, node("MatMul", ["x", "w"], ["y"])], X, {"y": 2}, **constants)
    path, result = converted(tmp_path, model, format)
    assert_close(path, model, X, format)
    assert result.file_bytes < (0.55 if format == "float16" else 0.3) * model.ByteSize()


@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_that_is_read_both_ways_or_from_the_left(tmp_path, format):
    nodes = [
        node("MatMul", ["x", "w"], ["y"]),
        node("Gemm", ["y", "w"], ["back"], transB=1),
        node("MatMul", ["left", "back"], ["z"]),
        node("MatMul", ["x", "stack"], ["each"]),
    ]
    constants = {"w": W, "left": normal((40, 32)), "stack": normal((3, 192, 40))}
    feeds = {"x": normal((32, 192))}
    model = model_with(nodes, feeds, {"back": 2, "z": 2, "each": 3}, **constants)
    path, result = converted(tmp_path, model, format)
    assert_close(path, model, feeds, format)
    assert all(tensor.quantized for tensor in result.tensors)


@pytest.mark.parametrize("format", FORMATS)
def test_branches_and_loops_share_a_table_and_its_head(tmp_path, format):
    def branch(name, *nodes, **constants):
        return graph_of([*nodes], [], [info(name, [None, None])], **constants)

    look_up = node("Gather", ["table", "ids"], ["x"])
    first = [look_up, node("Transpose", ["table"], ["head"]), node("MatMul", ["x", "head"], ["a"])]
    steps = [info("step", [], "int64"), info("goes", [], "bool"), info("old", [None, None])]
    layer = node("MatMul", ["old", "square"], ["new"]), node("Identity", ["goes"], ["goes_on"])
    body = graph_of(layer, steps, [info("goes_on", [], "bool"), info("new", [None, None])])
    loop = node("Loop", ["twice", "is_true", "x"], ["last"], body=body)
    second = [look_up, loop, node("MatMul", ["last", "own"], ["b"])]
    branches = {"then_branch": branch("a", *first), "else_branch": branch("b", *second, own=W.T)}
    feeds = {"ids": ints(5, 100), "flag": np.array(True)}
    constants = {"table": W, "square": normal((160, 160)), "twice": np.int64(2), "is_true": True}
    model = model_with([node("If", ["flag"], ["y"], **branches)], feeds, {"y": 2}, **constants)
    path, result = converted(tmp_path, model, format)
    assert sorted(t.name for t in result.tensors if t.quantized) == ["square", "table"]
    assert path.stat().st_size < 2.2 * (W.size + 160**2)
    for flag in (True, False):
        assert_close(path, model, feeds | {"flag": np.array(flag)}, format)


def test_matrices_that_differ_in_one_weight_are_both_stored(tmp_path):
    (other := W.copy())[100, 100] = 50
    nodes = [node("MatMul", ["x", "a"], ["y"]), node("MatMul", ["x", "b"], ["z"])]
    path, result = converted(tmp_path, model_with(nodes, X, {"y": 2, "z": 2}, a=W, b=other), "int8")
    assert len(result.tensors) == 2
    assert not np.array_equal(*run(path, X))


def test_a_weight_that_a_function_reads(tmp_path):
    model = model_with([node("Linear", ["x", "w"], ["y"], domain="own")], X, {"y": 2}, w=W)
    body, opsets = [node("MatMul", ["a", "b"], ["c"])], [*model.opset_import]
    model.functions.append(helper.make_function("own", "Linear", ["a", "b"], ["c"], body, opsets))
    model.opset_import.append(helper.make_opsetid("own", 1))
    assert_close(converted(tmp_path, model, "int8")[0], model, X, "int8")
    model.functions[0].node[0].CopyFrom(node("Linear", ["a", "b"], ["c"], domain="own"))
    with pytest.raises(nqk.CheckpointError, match="Linear calls itself"):
        converted(tmp_path, model, "int8")


@pytest.mark.parametrize(("given", "factor"), [({}, 3), ({"outer": 5.0}, 5)])
def test_functions_keep_their_defaults_and_may_have_another_opset(tmp_path, given, factor):
    def function(name, opset, call, taken, passed, **more):
        call.attribute.add(name=passed, ref_attr_name=taken, type=onnx.AttributeProto.FLOAT)
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("own", 1)]
        return helper.make_function("own", name, ["a", "b"], ["c"], [call], opsets, **more)

    model = model_with([node("Outer", ["x", "w"], ["y"], domain="own", **given)], X, {"y": 2}, w=W)
    gemm, inner = node("Gemm", ["a", "b"], ["c"]), node("Inner", ["a", "b"], ["c"], domain="own")
    model.functions.extend(
        [
            function(
                "Inner", 17, gemm, "k", "alpha", attribute_protos=[helper.make_attribute("k", 3.0)]
            ),
            function("Outer", 14, inner, "outer", "k", attributes=["outer"]),
        ]
    )
    model.opset_import.append(helper.make_opsetid("own", 1))
    path, _ = converted(tmp_path, model, "int8")
    assert_close(path, model, X, "int8")
    assert errors(run(path, X), [factor * X["x"] @ W])[0] < TOLERANCES["int8"]


@pytest.mark.parametrize("version", [3, 7])
def test_initializers_that_are_also_inputs(tmp_path, version):
    nodes = [node("Gemm", ["x", "w", "bias"], ["y"])]
    model = model_with(nodes, X, {"y": 2}, 8, w=W, bias=normal(160))
    model.graph.input.extend([info("w", W.shape), info("bias", [160])])
    model.ir_version = version
    path, result = converted(tmp_path, model, "int8")
    assert_close(path, model, X, "int8")
    assert [given.name for given in onnx.load(path).graph.input] == ["x", "bias"][: version // 3]
    assert any("no longer list w" in note for note in result.notes) == (version == 7)


def test_what_is_no_weight_stays_and_is_named_unless_it_is_included(tmp_path, capsys):
    biases = {f"onnx::Add_{n}": normal(160, n) for n in range(20)}
    nodes = [
        node("MatMul", ["x", "w"], ["y"]),
        node("Sum", ["y", *biases], ["biased"]),
        node("Add", ["biased", "mask"], ["z"]),
        node("Conv", ["sound", "basis"], ["spectrum"]),
    ]
    constants = {"w": W, "mask": normal((99, 1, 160)), "basis": normal((130, 1, 128))} | biases
    feeds = X | {"sound": normal((1, 1, 200))}
    model = model_with(nodes, feeds, {"z": 3, "spectrum": 3}, **constants)
    path, result = converted(tmp_path, model, "int4")
    assert "read by Add" in reasons(result)["mask"] and "one channel" in reasons(result)["basis"]
    assert np.array_equal(initializers(onnx.load(path).graph)["mask"], constants["mask"])
    arguments = tmp_path / "source.onnx", path, "--format=int4", "--force"
    summary = run_here(capsys, "quantize", *arguments).out
    assert "    mask\n" in summary and "20 of under 50.0 kB each" in summary
    path, result = converted(tmp_path, model, "int8", include=["mask", "basis"])
    assert sum(tensor.quantized for tensor in result.tensors) == 3
    assert_close(path, model, feeds, "int8")


@pytest.mark.parametrize(("peak", "stored"), [(2, "uint4:32"), (40, "uint8:32")])
def test_a_head_after_outlier_gains_and_a_small_table_get_8_bits(tmp_path, peak, stored):
    (gain := np.ones(64, "f"))[9] = peak
    nodes = [
        node("Gather", ["places", "ids"], ["x"]),
        node("LayerNormalization", ["x", "gain"], ["normed"]),
        node("Identity", ["normed"], ["last"]),
        node("MatMul", ["last", "head"], ["y"]),
    ]
    constants = {"places": normal((20, 64)), "gain": gain, "head": normal((64, 600))}
    _, result = converted(
        tmp_path, model_with(nodes, {"ids": ints(1)}, {"y": 2}, **constants), "int4"
    )
    assert [t.format for t in result.tensors] == ["uint8:64", "float32", stored]


def test_float16_refuses_a_value_that_does_not_fit(tmp_path):
    (weight := W.copy())[150, 3] = 7e4
    with pytest.raises(nqk.QuantizationError, match=r"w holds 70000 at \[150, 3\].*65,504"):
        converted(tmp_path, matmul_model(weight), "float16")
    assert [path.name for path in tmp_path.iterdir()] == ["source.onnx"]
    weight[150, 3] = 65504
    [y] = run(converted(tmp_path, matmul_model(weight), "f16")[0], {"x": np.eye(192, dtype="f")})
    assert np.array_equal(y, weight.astype("f2").astype("f4"))


@pytest.mark.parametrize("standard", [False, True])
def test_a_size_is_met_and_more_room_gives_less_error(tmp_path, standard):
    model, feeds = every_layer(width=256)
    found, formats = [], set()
    for size in (125_000, 150_000, 175_000):
        path, result = converted(tmp_path, model, size=size, standard_ops=standard)
        assert 0.9 * size < path.stat().st_size <= size
        assert_close(path, model, feeds, "int4")
        found.append(result.relative_error)
        formats |= {tensor.format for tensor in result.tensors}
    assert found[0] > found[1] > found[2]
    assert {"uint4:32", "int8:row:symmetric"} < formats and formats & {"uint4:64", "uint4:128"}
    with pytest.raises(nqk.OptionError, match="too small: the smallest file has"):
        converted(tmp_path, model, size="50kB")


@pytest.mark.parametrize("options", [{}, {"standard_ops": True}])
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_a_quantized_file_is_reported_and_not_quantized_again(tmp_path, capsys, format, options):
    path, result = converted(tmp_path, every_layer(width=640)[0], format, **options)
    stored = run_here(capsys, "report", path, "--format=int4", "--json").json()["stored"]
    totals = [row["tensors"] for row in stored if row["stored_as"] in ("int8", "uint8", "uint4")]
    assert sum(totals) == sum(tensor.quantized for tensor in result.tensors)
    with pytest.raises(nqk.CheckpointError, match="no tensor can be quantized"):
        nqk.quantize_file(path, tmp_path / "again.onnx", "int4")
