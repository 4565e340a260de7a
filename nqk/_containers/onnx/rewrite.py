"""Replaces nodes by initializers. All that can fail has been done before."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

from onnx import NodeProto, TensorProto

from nqk._containers.onnx.graph import Scope, Value


class Fold(NamedTuple):
    scope: Scope
    node: NodeProto
    codes: TensorProto
    """Named as the node's output."""


def _release(folds: Sequence[Fold]) -> set[Value]:
    """The constants that nothing reads once the folded nodes are gone."""
    unused, dropped = set(), Counter[Value]()
    nodes = [(fold.scope, fold.node) for fold in folds]
    gone = {id(node) for _, node in nodes}
    for scope, node in nodes:  # The list grows as it is read.
        for value in filter(None, map(scope.find, node.input)):
            dropped[value] += 1
            if dropped[value] == len(value.readers):
                unused.add(value)
                if isinstance(value.source, NodeProto) and id(value.source) not in gone:
                    gone.add(id(value.source))
                    nodes.append((value.scope, value.source))
    return unused


def delete(entries: Any, is_gone: Callable[[Any], bool]) -> None:
    """Deletes entries one by one, because refilling the list would copy every weight."""
    for index in reversed(range(len(entries))):
        if is_gone(entries[index]):
            del entries[index]


def remove_values(root: Scope, values: Set[Value]) -> None:
    """Removes the values, and the nodes that produce them."""
    for scope in root.walk():
        _rewrite(scope, [], {name for name, value in scope.values.items() if value in values})


def _take_weights_name(fold: Fold, weight: Value) -> None:
    """Gives the codes the weight's name, as ModelOpt does, since other tools look for it."""
    result = fold.scope.values[fold.codes.name]
    if all(scope is fold.scope and node is not None for scope, node in result.readers):
        for _, node in result.readers:
            assert node is not None
            node.input[:] = [weight.name if name == result.name else name for name in node.input]
        fold.codes.name = weight.name


def _rewrite(scope: Scope, folds: Sequence[Fold], unused: set[str]) -> None:
    graph = scope.graph
    gone = unused | {fold.node.output[0] for fold in folds}
    still_right = {fold.codes.name for fold in folds} - unused
    delete(graph.node, lambda node: not gone.isdisjoint(node.output))
    delete(graph.initializer, lambda tensor: tensor.name in gone)
    delete(graph.value_info, lambda info: info.name in gone and info.name not in still_right)
    for fold in folds:
        graph.initializer.add().CopyFrom(fold.codes)


def replace_nodes(root: Scope, folds: Sequence[Fold]) -> None:
    weights = [fold.scope.find(fold.node.input[0]) for fold in folds]
    unshared = [weight if weight and len(weight.readers) == 1 else None for weight in weights]
    unused, by_scope = _release(folds), defaultdict(list)
    for fold, weight in zip(folds, unshared, strict=True):
        by_scope[fold.scope].append(fold)
        if weight and weight.scope is fold.scope:
            _take_weights_name(fold, weight)
    for scope in root.walk():
        names = {name for name, value in scope.values.items() if value in unused}
        _rewrite(scope, by_scope[scope], names)
