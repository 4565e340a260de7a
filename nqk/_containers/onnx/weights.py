"""Finds a graph's constant matrices of floats, and how its nodes use each one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from onnx import NodeProto, TensorProto

from nqk._containers.onnx.graph import (
    CONTRIB,
    MOST_AXES,
    STANDARD_DOMAINS,
    Scope,
    Value,
    constant_of,
    is_standard,
)
from nqk._storage import DEFAULT_BLOCK

FLOAT_TYPES = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE
RECURRENT = "LSTM", "GRU", "RNN"

_WEIGHT_INPUTS: dict[str, dict[str, tuple[int, ...]]] = {
    "": dict.fromkeys(("MatMul", "Gemm", "Einsum"), (0, 1))
    | dict.fromkeys(("Conv", "ConvTranspose", "DeformConv"), (1,))
    | dict.fromkeys(RECURRENT, (1, 2)),
    CONTRIB: dict.fromkeys(("FusedMatMul", "FusedGemm", "FusedConv", "Attention"), (1,))
    | {"EmbedLayerNormalization": (2, 3), "MoE": (2, 4, 6)},
}
_REARRANGING = {"Identity", "Cast", "CastLike", "Transpose", "Reshape", "Flatten", "Squeeze"}
_REARRANGING |= {"Unsqueeze", "Slice", "Split", "Gather", "Expand", "Tile", "Pad"}
_COMBINING = {"Add", "Sub", "Mul", "Div", "Concat", "ReduceL2"}
"""A weight is followed through these where their other inputs are constants, as in weight norm."""
_MOST_NODES_AFTER_A_NORM = 12


class Use(NamedTuple):
    """A node that takes a weight as one."""

    scope: Scope
    node: NodeProto
    role: Literal["product", "table", "other"]
    is_transposed: bool
    """Whether each of the product's outputs, or the table's entries, is a column of the tensor."""
    type: int
    """Of the floats that the node reads."""


class _Path(NamedTuple):
    value: Value
    is_flipped: bool
    type: int


@dataclass(eq=False)
class Weight:
    tensor: TensorProto
    values: list[Value]
    """Its own value, and those that are computed from it on the way to its uses."""
    uses: list[Use] = field(default_factory=list)
    is_direct: bool = True
    """Whether only products and lookups read it, through Identity, Cast and Transpose."""
    obstacle: str | None = None
    """Why it must stay as it is."""
    doubt: str | None = None
    """Why it may be something other than a learned weight, such as a mask."""

    @property
    def name(self) -> str:
        return self.values[0].name

    @property
    def node_names(self) -> list[str]:
        """Patterns match these too, since exporters number their weights."""
        return [use.node.name for use in self.uses if use.node.name]

    @property
    def is_transposed(self) -> bool:
        return self.is_direct and any(use.is_transposed for use in self.uses)

    @property
    def shape(self) -> tuple[int, int]:
        """As a matrix with a row for each output, or for each output channel of a convolution."""
        dims = list(self.tensor.dims)
        if self.is_transposed:
            return dims[1], dims[0]
        is_conv = any("Conv" in use.node.op_type for use in self.uses)
        cut = 1 if is_conv or dims[-1] < DEFAULT_BLOCK else -1
        return math.prod(dims[:cut]), math.prod(dims[cut:])

    def follow(self, sizes: dict[Value, int]) -> None:
        paths, seen = [_Path(self.values[0], False, self.tensor.data_type)], {self.values[0]}
        for path in paths:  # The list grows as it is read.
            for scope, node in {id(n): (s, n) for s, n in path.value.readers}.values():
                if node is None:
                    self.obstacle = "also one of the graph's outputs"
                elif after := self._after(path, scope, node, sizes):
                    values = [scope.values[name] for name in node.output if name]
                    paths += [after._replace(value=v) for v in values if v not in seen]
                    seen.update(values)
        self.values = [path.value for path in paths]
        self.is_direct &= len({use.is_transposed for use in self.uses}) == 1
        if not self.uses:
            self.doubt = self.doubt or "no layer's weight"
        elif self.tensor.dims[1] == 1 and any("Conv" in use.node.op_type for use in self.uses):
            self.doubt = "filters of one channel, as in a depthwise layer or a Fourier transform"

    def _after(
        self, path: _Path, scope: Scope, node: NodeProto, sizes: dict[Value, int]
    ) -> _Path | None:
        """Records the node as a use or as a doubt, unless the weight passes through it."""
        domain = "" if node.domain in STANDARD_DOMAINS else node.domain
        kind, is_matrix = "" if domain else node.op_type, len(self.tensor.dims) == 2
        places = [place for place, name in enumerate(node.input) if name == path.value.name]
        settings = {attribute.name: attribute for attribute in node.attribute}

        def number(name: str) -> int:
            return settings[name].i if name in settings else 0

        if is_matrix and places == [1] and kind in ("MatMul", "Gemm"):
            is_transposed = path.is_flipped == bool(number("transB"))
            self.uses.append(Use(scope, node, "product", is_transposed, path.type))
        elif is_matrix and places == [0] and kind == "Gather" and number("axis") in (0, -2):
            self.uses.append(Use(scope, node, "table", path.is_flipped, path.type))
        elif kind == "Identity":
            return path
        elif kind == "Cast" and number("to") in FLOAT_TYPES:
            return path._replace(type=number("to"))
        elif kind == "Transpose" and is_matrix:
            stays = "perm" in settings and list(settings["perm"].ints) == [0, 1]
            return path._replace(is_flipped=path.is_flipped == stays)
        else:
            self.is_direct = False
            weight_inputs = _WEIGHT_INPUTS.get(domain, {}).get(node.op_type, ())
            if is_matrix and kind == "Gather" and scope.find(node.input[-1]) not in sizes:
                weight_inputs = (0,)  # A table with a column for each entry.
            if set(places) <= set(weight_inputs):
                self.uses.append(Use(scope, node, "other", False, path.type))
            elif (kind in _REARRANGING - {"Cast"} and places == [0]) or (
                kind in _COMBINING and self._leads(scope, node, sizes)
            ):
                return path
            elif kind not in ("Shape", "Size"):
                self.doubt = f"read by {node.op_type}, and not as a weight"
        return None

    def _leads(self, scope: Scope, node: NodeProto, sizes: dict[Value, int]) -> bool:
        """Whether the node's inputs are constants, and this is not merely another one's scales."""
        own = [sizes.get(value, math.inf) for value in map(scope.find, node.input) if value]
        return max(own) < (math.inf if node.op_type == "Concat" else 8 * sizes[self.values[0]])


def gain_before(use: Use) -> TensorProto | None:
    """The gain of the norm whose result is the product's input, if there is one."""
    value = use.scope.find(use.node.input[0])
    for _ in range(_MOST_NODES_AFTER_A_NORM):
        if not (value and isinstance(node := value.source, NodeProto) and node.input):
            break
        inputs = [*map(value.scope.find, node.input)]
        constants = [*map(constant_of, inputs)]
        if node.op_type == "Mul" or node.op_type.endswith("Normalization"):
            if gain := next((c for c in constants if c and math.prod(c.dims) > 1), None):
                return gain
        elif node.op_type not in ("Add", *_REARRANGING):
            break
        value = inputs[-1 if constants[0] else 0]
    return None


def _constants(scope: Scope) -> dict[str, TensorProto]:
    constants = {tensor.name: tensor for tensor in scope.graph.initializer}
    for node in (node for node in scope.nodes if is_standard(node, "Constant")):
        tensors = (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        constants.update(zip(node.output, tensors, strict=False))
    return constants


def find_weights(root: Scope) -> Iterator[Weight]:
    """Yields every constant of floats with two axes or more, since any may be asked for."""
    sizes: dict[Value, int] = {}  # of the largest constant behind each value that is fixed
    found = []
    for scope in root.walk():
        for name, tensor in _constants(scope).items():
            if value := scope.values.get(name):
                sizes[value] = math.prod(tensor.dims[:MOST_AXES])
                if tensor.data_type in FLOAT_TYPES and tensor.dims[1:] and min(tensor.dims) > 0:
                    found.append(Weight(tensor, [value]))
        for node in scope.nodes:
            if node.op_type in _REARRANGING or node.op_type in _COMBINING:
                known = [sizes.get(value, -1) for value in map(scope.find, node.input) if value]
                if min(known, default=-1) >= 0:
                    sizes.update((scope.values[name], max(known)) for name in node.output if name)
    for weight in found:
        weight.follow(sizes)
        if weight.values[0].source is None and weight.values[0].scope is not root:
            weight.obstacle = "also one of a subgraph's inputs"
        yield weight
