"""Small models with a quantized weight, and ONNX Runtime as the judge of what they compute."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

# The input's and the weight's shapes for `n` output channels, their axis, and the attributes.
LAYERS = {
    "MatMul": lambda n: ((3, 10), (10, n), 1, {}),
    "Gemm": lambda n: ((3, 10), (n, 10), 0, {"transB": 1}),
    "Conv": lambda n: ((1, 5, 6, 6), (n, 5, 3, 3), 0, {}),
    "ConvTranspose": lambda n: ((1, 5, 6, 6), (5, n, 3, 3), 1, {}),
}


def normal(shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def info(name, shape, dtype="float32"):
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, shape)


def graph_of(nodes, inputs, outputs, **constants):
    tensors = [numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()]
    return helper.make_graph(nodes, "graph", inputs, outputs, tensors)


def model_of(graph, opset=25):
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=13)


def pair(weight, output, parameters=("scale", "zero"), quantize=None, **attributes):
    codes = f"{output}_codes"
    options = attributes | (quantize or {})
    return [
        helper.make_node("QuantizeLinear", [weight, *parameters], [codes], codes, **options),
        helper.make_node("DequantizeLinear", [codes, *parameters], [output], **attributes),
    ]


def restoring_model(weight, scale, zero=None, **attributes):
    """Its output is the restored weight."""
    parameters = {"scale": scale} | ({} if zero is None else {"zero": zero})
    output = info("y", weight.shape, scale.dtype)
    nodes = pair("w", "y", list(parameters), **attributes)
    return model_of(graph_of(nodes, [], [output], w=weight, **parameters))


def layer_model(op, scales="()", channels=4, code="int8", zero=0, dtype="float32", seed=0):
    """`scales` is "()", "(1,)", "axis" or "blocked". A `zero` of None leaves that input out."""
    x_shape, w_shape, axis, op_attributes = LAYERS[op](channels)
    blocked = [-(-n // 4) if i == 1 - axis else n for i, n in enumerate(w_shape)]
    shape, attributes = {
        "()": ((), {}),
        "(1,)": ((1,), {}),
        "axis": ((channels,), {"axis": axis}),
        "blocked": (blocked, {"axis": 1 - axis, "block_size": 4}),
    }[scales]
    parameters = {"scale": np.random.default_rng(seed).uniform(0.01, 0.05, shape).astype(dtype)}
    if zero is not None:
        parameters["zero"] = np.full(shape, zero).astype(code)
    nodes = pair("w", "restored", list(parameters), **attributes)
    nodes.append(helper.make_node(op, ["x", "restored"], ["y"], **op_attributes))
    ends = [info("x", x_shape, dtype)], [info("y", [None] * len(x_shape), dtype)]
    return model_of(graph_of(nodes, *ends, w=normal(w_shape, seed, dtype), **parameters))


def outputs_of(model, **feeds):
    """Without graph optimizations, which may swap a folded layer for a less exact kernel."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    for given in model.graph.input:
        if given.name == "x":
            kind = given.type.tensor_type
            dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
            feeds["x"] = normal([dim.dim_value for dim in kind.shape.dim], 99, dtype)
    return [(y.dtype, y.shape, y.tobytes()) for y in session.run(None, feeds)]


def op_types(graph):
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from op_types(attribute.g)


def initializers(graph):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}


def assert_folds(fold, model, *runs, left=0):
    """`fold` must work in place, and give a valid model that computes the same bytes."""
    runs = runs or [{}]
    onnx.checker.check_model(model, full_check=True)
    expected = [outputs_of(model, **feeds) for feeds in runs]
    assert fold(model) is model
    onnx.checker.check_model(model, full_check=True)
    assert list(op_types(model.graph)).count("QuantizeLinear") == left
    assert [outputs_of(model, **feeds) for feeds in runs] == expected


def matmul_model(weight, *more_nodes, outputs=("y",), initializers=()):
    """`y = x @ weight`, and any further nodes."""
    kind = helper.np_dtype_to_tensor_dtype(weight.dtype)
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["y"], "product"), *more_nodes],
        "graph",
        [helper.make_tensor_value_info("x", kind, [None, len(weight)])],
        [helper.make_tensor_value_info(name, kind, [None, None]) for name in outputs],
        [numpy_helper.from_array(weight, "w"), *initializers],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
