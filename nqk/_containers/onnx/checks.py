"""Finds what would keep a runtime from loading a graph: unknown operators, and unfit shapes."""

import re

from onnx import AttributeProto, ModelProto, NodeProto, checker, defs, shape_inference

from nqk._containers.onnx.graph import CONTRIB, Scope, standard_opset

_OLDEST_OPSET = 7
_RUNTIMES_OWN = {"LayerNormalization", "SimplifiedLayerNormalization", "MeanVarianceNormalization"}
_RUNTIMES_OWN |= {"Affine", "Crop", "DynamicSlice", "GivenTensorFill", "GRUUnit", "ImageScaler"}
_RUNTIMES_OWN |= {"ParametricSoftplus", "Scale", "ScaledTanh", "ThresholdedRelu"}
_RUNTIMES_OWN |= {"MemcpyFromHost", "MemcpyToHost", "DisentangledAttention_TRT"}
"""Operators that ONNX Runtime has in the standard domain, in opsets that do not define them."""
_PLAIN_OPERATORS = {"MatMul", "Gemm", "Conv", "ConvTranspose", "Gather", "Concat", "Transpose"}
_PLAIN_OPERATORS |= {"Add", "Sub", "Mul", "Div", "Reshape", "Cast", "Identity"}
"""For others, such as STFT, ONNX Runtime accepts shapes that onnx does not."""
_NOT_CHECKED_ALONE = AttributeProto.GRAPH, AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR
"""These attributes may refer to the graph around them, or to external data."""


def check_operators(model: ModelProto, root: Scope) -> None:
    """Raises `ValueError` with the cause."""
    if (opset := standard_opset(model)) < _OLDEST_OPSET:
        raise ValueError(
            f"it has opset {opset}, and ONNX Runtime needs {_OLDEST_OPSET} or later; convert it"
            " with onnx.version_converter"
        )
    if not 3 <= model.ir_version < 100:
        raise ValueError(f"its IR version is {model.ir_version}")
    imported = {"", "ai.onnx", *(entry.domain for entry in model.opset_import)}
    nodes = [node for scope in root.walk() for node in scope.nodes]
    for node in (node for node in nodes if node.domain not in imported | {CONTRIB}):
        raise ValueError(f"a {node.op_type} node has a domain that the model does not import")
    for given in (given for given in model.graph.input if not given.type.WhichOneof("value")):
        raise ValueError(f"the input {given.name!r} has no type")
    if opset > defs.onnx_opset_version():
        return  # The installed onnx does not know its operators.
    context = checker.C.CheckerContext()
    context.ir_version, context.opset_imports = model.ir_version, {"": opset, "ai.onnx": opset}
    for node in nodes:
        if node.domain == "" and node.op_type not in _RUNTIMES_OWN:
            _check_node(node, opset, context)
    _check_shapes(model)


def _check_node(node: NodeProto, opset: int, context: object) -> None:
    try:
        schema = defs.get_schema(node.op_type, opset)
    except defs.SchemaError:
        raise ValueError(f"opset {opset} has no operator {node.op_type!r}") from None
    if not any(attribute.type in _NOT_CHECKED_ALONE for attribute in node.attribute):
        try:
            checker.check_node(node, context)  # type: ignore[arg-type]
        except (checker.ValidationError, UnicodeDecodeError) as error:
            raise ValueError(f"a {schema.name} node is wrong: {_first_line(error)}") from None
    elif not schema.min_input <= len(node.input) <= schema.max_input:
        raise ValueError(f"a {schema.name} node has {len(node.input)} inputs")


def _check_shapes(model: ModelProto) -> None:
    """Only the shapes of the inputs and constants count, since runtimes forgive stale others."""
    (bare := ModelProto()).CopyFrom(model)
    for graph in (graphs := [bare.graph]):
        graph.ClearField("value_info")
        for given in (*graph.output, *(() if graph is graphs[0] else graph.input)):
            if given.type.HasField("tensor_type"):
                given.type.tensor_type.ClearField("shape")
        nested = (node for node in graph.node if node.op_type in ("If", "Loop", "Scan"))
        graphs += [a.g for node in nested for a in node.attribute if a.HasField("g")]
    try:
        shape_inference.infer_shapes(bare, check_type=True, strict_mode=True)
    except (shape_inference.InferenceError, checker.ValidationError, ValueError) as error:
        kinds = re.findall(r"op_type:(\w+)", cause := _first_line(error))
        if _PLAIN_OPERATORS.issuperset(kinds[-1:]) and "external" not in cause:
            raise ValueError(f"its types or shapes do not fit: {cause}") from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:400]
