"""Finds the constant weights of MatMul nodes, and turns those nodes into MatMulNBits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from onnx import ModelProto, NodeProto, TensorProto, helper

from nqk._containers.onnx.graph import FIRST_IR_WITH_CONSTANTS, Scope, Value, is_standard
from nqk._containers.onnx.rewrite import remove_values
from nqk._formats import FORMATS, NBITS_BLOCKS, with_options
from nqk._model.selection import Selection
from nqk._storage import Storage

DOMAIN, OPERATOR = "com.microsoft", "MatMulNBits"
SCALE_TYPES = {TensorProto.FLOAT: "float32", TensorProto.FLOAT16: "float16"}

_USUAL_BLOCK = 32
_OVERRIDABLE = "also one of the graph's inputs, so a caller may replace it; remove it from those"


def nbits_storage(
    format: str, block: object, symmetric: bool | None, search_scales: bool
) -> Storage:
    """MatMulNBits counts its codes from 0, so int4 and uint4 mean the same."""
    name, size, symmetric, scale_dtype = with_options(format, block, bool(symmetric), None)
    if (name := str(name).removeprefix("u")) not in ("int4", "int8") or scale_dtype:
        raise ValueError(f"ONNX cannot be written as {format!r}; choose int4 or int8")
    if (size := _USUAL_BLOCK if size is None else size) not in NBITS_BLOCKS:
        raise ValueError(f"ONNX Runtime takes blocks of {', '.join(map(str, NBITS_BLOCKS))}")
    return Storage(FORMATS[f"u{name}"], int(size), bool(symmetric), None, bool(search_scales))


@dataclass(eq=False)
class Weight:
    """A constant that some MatMul takes as its second input."""

    tensor: TensorProto
    values: list[Value] = field(default_factory=list)
    """The weight's own value, and its aliases through Identity nodes."""
    nodes: list[NodeProto] = field(default_factory=list)
    obstacle: str | None = None

    @property
    def name(self) -> str:
        return self.values[0].name

    @property
    def node_names(self) -> list[str]:
        """The MatMuls' names, which patterns also match, since exporters number their weights."""
        return [node.name for node in self.nodes if node.name]

    def reason_to_keep(self, name: str, storage: Storage, selection: Selection) -> str | None:
        if reason := selection.reason_to_keep(name, *self.node_names) or self.obstacle:
            return reason
        if self.tensor.data_type not in SCALE_TYPES:
            return "neither float32 nor float16, which MatMulNBits needs on a CPU"
        if len(self.tensor.dims) != 2 or min(self.tensor.dims) < 1:
            return "not a single matrix"
        return "narrower than a block" if self.tensor.dims[0] < (storage.block or 1) else None

    def follow(self, first: Value) -> None:
        self.values, seen = [first], {first}
        for value in self.values:  # The list grows as it is read.
            for scope, node in value.readers:
                if node is None:
                    self.obstacle = "also one of the graph's outputs"
                elif is_standard(node, "Identity"):
                    aliases = {scope.values[name] for name in node.output[:1] if name} - seen
                    self.values += aliases
                    seen |= aliases
                elif is_standard(node, "MatMul") and node.input[0] != value.name:
                    self.nodes.append(node)
                else:
                    self.obstacle = f"also read by {node.op_type}, which needs it in floats"


def find_weights(root: Scope) -> Iterator[Weight]:
    for scope in root.walk():
        constants = {tensor.name: tensor for tensor in scope.graph.initializer}
        for node in (node for node in scope.nodes if is_standard(node, "Constant")):
            tensors = (attribute.t for attribute in node.attribute if attribute.HasField("t"))
            constants.update(zip(node.output, tensors, strict=False))
        for name, tensor in constants.items():
            if value := scope.values.get(name):
                (weight := Weight(tensor)).follow(value)
                weight.obstacle = _OVERRIDABLE if value.source is None else weight.obstacle
                yield from [weight] if weight.nodes else []


def initializers_for(weight: Weight, storage: Storage) -> list[TensorProto]:
    """Empty initializers for the codes, scales and zero points, in MatMulNBits' input order."""
    inputs, outputs = weight.tensor.dims
    bits, block = int(storage.format.bits), storage.block or 1
    blocks = -(-inputs // block)
    parts = [
        (f"Q{bits}", TensorProto.UINT8, (outputs, blocks, block * bits // 8)),
        ("scales", weight.tensor.data_type, (outputs, blocks)),
        ("zero_points", TensorProto.UINT8, (outputs, -(-blocks * bits // 8))),
    ]
    return [
        TensorProto(name=f"{weight.name}_{ending}", data_type=kind, dims=dims)
        for ending, kind, dims in parts[: 2 + storage.has_zero_points]
    ]


def use_nbits(
    model: ModelProto, root: Scope, weights: Sequence[Weight], storage: Storage
) -> list[list[TensorProto]]:
    """Replaces the weights' nodes. The caller adds each one's initializers to the main graph."""
    taken = {name for scope in root.walk() for name in scope.values}
    numbers: dict[str, Iterator[int]] = defaultdict(count)
    sizes = {"bits": int(storage.format.bits), "block_size": storage.block}
    added = [initializers_for(weight, storage) for weight in weights]
    for weight, initializers in zip(weights, added, strict=True):
        for tensor in initializers:
            names = (f"{tensor.name}_{n}" if n else tensor.name for n in numbers[tensor.name])
            tensor.name = next(name for name in names if name not in taken)
            taken.add(tensor.name)
        attributes = dict(zip("KN", weight.tensor.dims, strict=True)) | sizes
        for node in weight.nodes:
            node.op_type, node.domain = OPERATOR, DOMAIN
            node.input[1:] = [tensor.name for tensor in initializers]
            node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
    gone = {value for weight in weights for value in weight.values}
    remove_values(root, gone)
    model.ir_version = max(model.ir_version, FIRST_IR_WITH_CONSTANTS)
    if weights and all(entry.domain != DOMAIN for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return added
