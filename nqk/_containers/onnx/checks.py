"""Finds what would keep a runtime from loading a graph, by onnx's checker and shape inference.

ONNX Runtime forgives much that those refuse, so they are given a copy without it.
"""

import re

import onnx
from onnx import GraphProto, ModelProto, TensorProto, checker, defs, helper, shape_inference

from nqk._containers.onnx.graph import CONTRIB, STANDARD_DOMAINS, standard_opset
from nqk._containers.onnx.rewrite import delete

_OLDEST_OPSET, _OLDEST_IR = 7, 3
_RUNTIMES_OWN = {"LayerNormalization", "SimplifiedLayerNormalization", "MeanVarianceNormalization"}
_RUNTIMES_OWN |= {"Affine", "Crop", "DynamicSlice", "GivenTensorFill", "GRUUnit", "ImageScaler"}
_RUNTIMES_OWN |= {"ParametricSoftplus", "Scale", "ScaledTanh", "ThresholdedRelu"}
_RUNTIMES_OWN |= {"MemcpyFromHost", "MemcpyToHost", "DisentangledAttention_TRT"}
"""Operators that ONNX Runtime has in the standard domain, in opsets that do not define them."""
_PLAIN_OPERATORS = {"MatMul", "Gemm", "Conv", "ConvTranspose", "Gather", "Concat", "Transpose"}
_PLAIN_OPERATORS |= {"Add", "Sub", "Mul", "Div", "Reshape", "Cast", "Identity", "If", "Loop"}
"""For others, such as STFT, ONNX Runtime accepts shapes that onnx does not."""
_ERRORS = checker.ValidationError, shape_inference.InferenceError, RuntimeError, ValueError


def check_operators(model: ModelProto) -> None:
    """Raises `ValueError` with the cause."""
    if (opset := standard_opset(model)) < _OLDEST_OPSET:
        raise ValueError(
            f"it has opset {opset}, and ONNX Runtime needs {_OLDEST_OPSET} or later; convert it"
            " with onnx.version_converter"
        )
    if model.ir_version < _OLDEST_IR:
        raise ValueError(f"its IR version is {model.ir_version}")
    if opset > defs.onnx_opset_version():
        return  # The installed onnx does not know its operators.
    bare = ModelProto(ir_version=onnx.IR_VERSION, graph=model.graph)
    versions = {CONTRIB: 1} | {own.domain: own.version for own in model.opset_import} | {"": opset}
    bare.opset_import.extend(helper.make_opsetid(*pair) for pair in versions.items())
    bare.graph.name = "graph"
    given = [*bare.graph.input, *bare.graph.output]
    unshaped = [*_bared(bare.graph, opset), *bare.graph.output]
    unshaped += (own for own in given if not own.type.tensor_type.HasField("shape"))
    for own in (own for own in given if own.type.HasField("tensor_type")):
        own.type.tensor_type.shape.SetInParent()
    delete(bare.graph.output, lambda own: not own.HasField("type"))
    try:
        checker.check_model(bare)
    except _ERRORS as error:
        if "topologically sorted" in str(error):  # Undefined names were refused before.
            return
        raise ValueError(_summary(error)) from None
    for own in (own for own in unshaped if own.type.HasField("tensor_type")):
        own.type.tensor_type.ClearField("shape")
    try:
        shape_inference.infer_shapes(bare, check_type=True, strict_mode=True)
    except _ERRORS as error:
        cause = _summary(error).partition(" | ")[0]
        is_sure = _PLAIN_OPERATORS.issuperset(re.findall(r"op_type:(\w+)", cause)[-1:])
        if is_sure and "external" not in cause:  # A shape may depend on data that was not read.
            raise ValueError(f"its types or shapes do not fit: {cause}") from None


def _bared(main: GraphProto, opset: int) -> list[onnx.ValueInfoProto]:
    """Hides what only the runtime knows. Returns the subgraphs' inputs and outputs."""
    for graph in (graphs := [main]):
        graph.ClearField("value_info")  # It is often stale.
        tensors = [*graph.initializer]
        for node in graph.node:
            if node.domain in STANDARD_DOMAINS:
                is_own = node.op_type in _RUNTIMES_OWN and not _is_defined(node.op_type, opset)
                node.domain = CONTRIB if is_own else ""
            graphs += [own.g for own in node.attribute if own.HasField("g")]
            tensors += [own.t for own in node.attribute if own.HasField("t")]
        for tensor in (t for t in tensors if t.data_location == TensorProto.EXTERNAL):
            tensor.ClearField("external_data")
            tensor.external_data.add(key="location", value="#")  # onnx looks for no such file.
    return [own for graph in graphs[1:] for own in (*graph.input, *graph.output)]


def _is_defined(kind: str, opset: int) -> bool:
    try:
        return not defs.get_schema(kind, opset).deprecated
    except defs.SchemaError:
        return False


def _summary(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return "a name is not UTF-8"
    return " | ".join(filter(None, map(str.strip, str(error).splitlines())))[:400]
