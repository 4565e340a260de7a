"""Finds what would keep a runtime from loading a graph, by onnx's checker and shape inference.

ONNX Runtime forgives much that those refuse, so they are given a copy without it.
"""

import re
from graphlib import CycleError, TopologicalSorter

import onnx
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    checker,
    defs,
    helper,
    shape_inference,
)

from nqk._containers.onnx.graph import CONTRIB, STANDARD_DOMAINS, opsets_of, standard_opset
from nqk._containers.onnx.rewrite import delete
from nqk._containers.onnx.weights import RECURRENT

_OLDEST_OPSET, _OLDEST_IR = 7, 3
_RUNTIMES_OWN = {"LayerNormalization", "SimplifiedLayerNormalization", "MeanVarianceNormalization"}
_RUNTIMES_OWN |= {"Affine", "Crop", "DynamicSlice", "GivenTensorFill", "GRUUnit", "ImageScaler"}
_RUNTIMES_OWN |= {"ParametricSoftplus", "Scale", "ScaledTanh", "ThresholdedRelu"}
_RUNTIMES_OWN |= {"MemcpyFromHost", "MemcpyToHost", "DisentangledAttention_TRT"}
"""Operators that ONNX Runtime has in the standard domain, in opsets that do not define them."""
_PLAIN_OPERATORS = {"MatMul", "Gemm", "Conv", "ConvTranspose", "Gather", "Concat", "Transpose"}
_PLAIN_OPERATORS |= {"Add", "Sub", "Mul", "Div", "Reshape", "Cast", "Identity", "If", "Loop"}
"""For others, such as STFT, ONNX Runtime accepts shapes that onnx does not."""
_WRONG_TYPE_OR_AXIS = re.compile(r"(unsupported|inconsistent) type|elem type differs|\baxis\b")
_TYPES = {*TensorProto.DataType.values()} - {TensorProto.UNDEFINED}
_ERRORS = checker.ValidationError, shape_inference.InferenceError, RuntimeError, ValueError


class VersionError(ValueError):
    """The model is too old or too new. The message has its own next step."""


def check_operators(model: ModelProto) -> None:
    """Raises `ValueError` with the cause."""
    if (opset := standard_opset(model)) < _OLDEST_OPSET:
        raise VersionError(
            f"it has opset {opset}, and ONNX Runtime needs {_OLDEST_OPSET} or later; convert it"
            " with onnx.version_converter"
        )
    if model.ir_version < _OLDEST_IR:
        raise ValueError(f"its IR version is {model.ir_version}")
    for what, version, newest in (
        ("opset", opset, defs.onnx_opset_version()),
        ("IR version", model.ir_version, onnx.IR_VERSION),
    ):
        if version > newest:
            raise VersionError(
                f"it has {what} {version}, and onnx {onnx.__version__} knows none after {newest};"
                " it is damaged, or needs a newer onnx"
            )
    bare = ModelProto(ir_version=onnx.IR_VERSION, graph=model.graph)
    versions = {CONTRIB: 1} | opsets_of(model)
    bare.opset_import.extend(helper.make_opsetid(*pair) for pair in versions.items())
    bare.graph.name = "graph"
    given = [*bare.graph.input, *bare.graph.output]
    unshaped = [*_bared(bare.graph, opset), *bare.graph.output]
    unshaped += (own for own in given if not own.type.tensor_type.HasField("shape"))
    for own in (own for own in given if own.type.HasField("tensor_type")):
        own.type.tensor_type.shape.SetInParent()
    delete(bare.graph.output, lambda own: not own.type.WhichOneof("value"))
    try:
        checker.check_model(bare)
    except _ERRORS as error:
        raise ValueError(_summary(error)) from None
    for own in (own for own in unshaped if own.type.HasField("tensor_type")):
        own.type.tensor_type.ClearField("shape")
    try:
        shape_inference.infer_shapes(bare, check_type=True, strict_mode=True)
    except _ERRORS as error:
        cause = _summary(error).partition(" | ")[0]
        is_sure = _PLAIN_OPERATORS.issuperset(re.findall(r"op_type:(\w+)", cause)[-1:])
        is_sure |= bool(_WRONG_TYPE_OR_AXIS.search(cause))
        if is_sure and "external" not in cause:  # A shape may depend on data that was not read.
            raise ValueError(f"its types or shapes do not fit: {cause}") from None


def _bared(main: GraphProto, opset: int) -> list[onnx.ValueInfoProto]:
    """Hides what only the runtime knows. Returns the subgraphs' inputs and outputs."""
    for graph in (graphs := [main]):
        _sort(graph)
        _check_types(graph)
        tensors = [*graph.initializer]
        for node in graph.node:
            if node.domain in STANDARD_DOMAINS:
                is_own = node.op_type in _RUNTIMES_OWN and not _is_defined(node.op_type, opset)
                node.domain = CONTRIB if is_own else ""
                is_sized = any(own.name == "hidden_size" and own.i > 0 for own in node.attribute)
                if node.op_type in RECURRENT and not is_sized:
                    raise ValueError(f"its {node.op_type} node has no hidden_size")
            graphs += [own.g for own in node.attribute if own.HasField("g")]
            tensors += [own.t for own in node.attribute if own.HasField("t")]
        for tensor in (t for t in tensors if t.data_location == TensorProto.EXTERNAL):
            tensor.ClearField("external_data")
            tensor.external_data.add(key="location", value="#")  # onnx looks for no such file.
    return [own for graph in graphs[1:] for own in (*graph.input, *graph.output)]


def _check_types(graph: GraphProto) -> None:
    """Of `value_info` it leaves the nodes' types, which the runtime enforces. Shapes go stale."""
    made = {name for node in graph.node for name in node.output}
    described = [own for own in graph.value_info if own.name in made]
    for own in (*graph.input, *graph.output, *described):
        if own.type.HasField("tensor_type") and own.type.tensor_type.elem_type not in _TYPES:
            raise ValueError(f"{own.name} has an unknown type")
    types = {own.name: own.type.tensor_type.elem_type for own in described}
    graph.ClearField("value_info")
    for name in filter(types.get, types):
        graph.value_info.append(helper.make_tensor_value_info(name, types[name], None))


def _sort(graph: GraphProto) -> None:
    """Puts each node after those whose outputs it reads, also from its subgraphs."""
    nodes = [*graph.node]
    makers = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    needs = {
        place: {makers[name] for name in _reads(node) if name in makers}
        for place, node in enumerate(nodes)
    }
    if all(other < place for place, others in needs.items() for other in others):
        return
    try:
        order = [*TopologicalSorter(needs).static_order()]
    except CycleError as error:
        raise ValueError(
            f"its nodes form a cycle through {nodes[error.args[1][0]].op_type}"
        ) from None
    graph.ClearField("node")
    graph.node.extend(nodes[place] for place in order)


def _reads(node: NodeProto) -> set[str]:
    names = {*node.input}
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {given.name for given in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        names |= {name for inner in graph.node for name in _reads(inner)} - own
    return names


def _is_defined(kind: str, opset: int) -> bool:
    try:
        return not defs.get_schema(kind, opset).deprecated
    except defs.SchemaError:
        return False


def _summary(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return "a name is not UTF-8"
    return " | ".join(filter(None, map(str.strip, str(error).splitlines())))[:400]
