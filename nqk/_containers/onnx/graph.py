"""An ONNX graph with its subgraphs: which value a name means, who uses it, and if it is fixed."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

STANDARD_DOMAINS = ("", "ai.onnx")
CONTRIB = "com.microsoft"  # the domain of ONNX Runtime's own operators
# Before this version of the format, every initializer is also an input.
FIRST_IR_WITH_CONSTANTS = 4
DEEPEST_GRAPH = 30  # protobuf reads 100 levels, and a subgraph takes three.
MOST_AXES = 32
MOST_NODES = 2_000_000  # in one graph, with its initializers


@dataclass(eq=False)
class Value:
    name: str
    scope: "Scope"
    source: TensorProto | NodeProto | None
    """None for an input, and so for an initializer that the caller may override."""
    readers: list[tuple["Scope", NodeProto | None]] = field(default_factory=list)
    """One for each use. None stands for the graph's outputs."""


class Scope:
    """One graph. A name that it does not define is looked up in the graphs around it."""

    def __init__(self, graph: GraphProto, outer: "Scope | None" = None) -> None:
        self.graph, self._outer = graph, outer
        self._depth: int = outer._depth + 1 if outer else 0
        if self._depth > DEEPEST_GRAPH:
            raise ValueError(f"its subgraphs are nested more than {DEEPEST_GRAPH} deep")
        if len(graph.node) + len(graph.initializer) > MOST_NODES:
            raise ValueError(f"a graph has more than {MOST_NODES:,} nodes and initializers")
        self.nodes = list(graph.node)
        sources: dict[str, TensorProto | NodeProto | None] = {t.name: t for t in graph.initializer}
        sources |= {sparse.values.name: None for sparse in graph.sparse_initializer}
        sources |= {given.name: None for given in graph.input}
        sources |= {name: node for node in self.nodes for name in node.output if name}
        self.values = {name: Value(name, self, source) for name, source in sources.items()}
        uses = [(name, node) for node in self.nodes for name in node.input]
        labels = (label for node in self.nodes for label in (node.name, node.op_type))
        for name in (*sources, *labels):
            if not isinstance(name, str):  # protobuf gives bytes for what it cannot decode.
                raise ValueError(f"the name {name!r:.80} is not UTF-8, as ONNX requires")
        for name, reader in [*uses, *((output.name, None) for output in graph.output)]:
            if value := self.find(name):
                value.readers.append((self, reader))
        self._inner = [
            Scope(subgraph, self)
            for node in self.nodes
            for attribute in node.attribute
            for subgraph in ([attribute.g] if attribute.HasField("g") else attribute.graphs)
        ]

    def find(self, name: str) -> Value | None:
        return self.values.get(name) or (self._outer.find(name) if self._outer else None)

    def walk(self) -> Iterator["Scope"]:
        yield self
        for scope in self._inner:
            yield from scope.walk()


def check_wiring(scope: Scope) -> None:
    """Raises `ValueError` for a graph that no runtime could put in order."""
    inputs = {name: node.input for node in scope.nodes for name in node.output if name}
    made = Counter(name for node in scope.nodes for name in node.output if name)
    made.update({given.name for given in (*scope.graph.initializer, *scope.graph.input)})
    for name in (name for name in made if made[name] > 1):
        raise ValueError(f"{name} is defined twice")
    for node in scope.nodes:
        for name in (name for name in node.input if name and not scope.find(name)):
            raise ValueError(f"a {node.op_type} node reads {name!r}, which nothing defines")
        if not node.output and node.domain in STANDARD_DOMAINS:
            raise ValueError(f"a {node.op_type} node has no output")
    for name in (output.name for output in scope.graph.output if not scope.find(output.name)):
        raise ValueError(f"nothing defines the output {name!r}")
    try:
        TopologicalSorter(inputs).prepare()
    except CycleError as error:
        raise ValueError(f"its nodes form a cycle through {error.args[1][0]}") from None


def nodes_within(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from nodes_within(attribute.g.node)


def opsets_of(model: ModelProto) -> dict[str, int]:
    """Each domain's version. Of two entries, ONNX Runtime takes the last."""
    versions: dict[str, int] = {}
    for entry in model.opset_import:
        domains = STANDARD_DOMAINS if entry.domain in STANDARD_DOMAINS else [entry.domain]
        versions |= dict.fromkeys(domains, entry.version)
    return versions


def standard_opset(model: ModelProto) -> int:
    return opsets_of(model).get("", 0)


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def is_standard(source: object, op_type: str) -> bool:
    return (
        isinstance(source, NodeProto)
        and source.op_type == op_type
        and source.domain in STANDARD_DOMAINS
    )


def constant_of(value: Value | None) -> TensorProto | None:
    """The tensor behind an initializer or a Constant node, seen through Identity nodes."""
    seen = set()
    while value and value not in seen:
        seen.add(value)
        source = value.source
        if not isinstance(source, NodeProto):
            return source
        if is_standard(source, "Constant"):
            for name, content in attributes_of(source).items():
                if name in ("value_float", "value_floats"):
                    return numpy_helper.from_array(np.array(content, np.float32))
                if isinstance(content, TensorProto):
                    return content
        is_alias = is_standard(source, "Identity") and source.input
        value = value.scope.find(source.input[0]) if is_alias else None
    return None


def array_of(tensor: TensorProto) -> NDArray[Any]:
    if tensor.data_location == TensorProto.EXTERNAL:
        if not tensor.HasField("raw_data"):
            raise ValueError(
                f"{tensor.name!r} is in an external file that was not loaded; "
                "call onnx.load_external_data_for_model(model, folder) first"
            )
        # Marked for an external file, but not yet saved there.
        tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=tensor.raw_data)
    return numpy_helper.to_array(tensor)
