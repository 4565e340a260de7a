"""Graphs with every kind of weight, and what a right conversion of them computes."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper

import nqk
from devtools.onnx_models import graph_of, info, normal

node = helper.make_node

TOLERANCES = {"int8": 0.03, "int4": 0.2, "float16": 0.002}


def model_with(nodes, feeds, outputs, opset=17, dtype="float32", **constants):
    """`outputs` gives each one's number of axes."""
    inputs = [info(name, [None] * x.ndim, x.dtype) for name, x in feeds.items()]
    ends = [info(name, [None] * axes, dtype) for name, axes in outputs.items()]
    opsets = [helper.make_opsetid("", opset)]
    graph = graph_of(nodes, inputs, ends, **constants)
    return helper.make_model(graph, ir_version=8 if opset < 19 else 10, opset_imports=opsets)


def run(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def converted(folder, model, format=None, **options):
    """The output's path and the result. The output has passed ONNX's own checks."""
    (source := folder / "source.onnx").write_bytes(model.SerializeToString())
    result = nqk.quantize_file(source, path := folder / "out.onnx", format, force=True, **options)
    onnx.checker.check_model(path, full_check=True)
    assert result.file_bytes == path.stat().st_size
    return path, result


def errors(found, expected):
    assert [(y.shape, y.dtype) for y in found] == [(y.shape, y.dtype) for y in expected]
    pairs = ((a.astype("f8"), b.astype("f8")) for a, b in zip(found, expected, strict=True))
    return [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]


def assert_close(path, model, feeds, format):
    """Each output differs from the source's, and by no more than the format explains."""
    found = errors(run(path, feeds), run(model, feeds))
    assert all(0 < error < TOLERANCES[format.partition(":")[0]] for error in found), found


def every_layer(opset=17, dtype="float32", width=160):
    """A model with a table that is also its head, and its inputs."""
    shapes = {"table": (300, width), "places": (90, width), "w": (width, 130), "g": (140, 130)}
    shapes |= {"conv": (20, 6, 3, 3), "up": (20, 8, 2, 2), "wx": (1, 64, 130), "wh": (1, 64, 16)}
    constants = {
        n: normal(shape, seed, dtype) / 8 for seed, (n, shape) in enumerate(shapes.items())
    }
    nodes = [
        node("Gather", ["table", "ids"], ["words"]),
        node("Gather", ["places", "ids"], ["place"]),
        node("Add", ["words", "place"], ["x"]),
        node("MatMul", ["x", "w"], ["y"]),
        node("MatMul", ["x", "head"], ["logits"]),
        node("Gemm", ["rows", "g", "bias"], ["z"], transB=1),
        node("Conv", ["image", "conv"], ["features"]),
        node("ConvTranspose", ["features", "up"], ["larger"], strides=[2, 2]),
        node("LSTM", ["y", "wx", "wh"], ["states"], hidden_size=16),
    ]
    feeds = {"ids": np.array([[3, 89, 0], [7, 7, 50]]), "rows": normal((3, 130), 20, dtype)}
    feeds["image"] = normal((1, 6, 8, 8), 21, dtype)
    constants |= {"head": constants["table"].T, "bias": normal(140, 22, dtype)}
    outputs = {"place": 3, "y": 3, "logits": 3, "z": 2, "larger": 4, "states": 4}
    return model_with(nodes, feeds, outputs, opset, dtype, **constants), feeds
