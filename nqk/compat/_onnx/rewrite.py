"""Replaces nodes by initializers. All that can fail has been done before."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from onnx import NodeProto, TensorProto

from nqk.compat._onnx.graph import Scope, Value


class Fold(NamedTuple):
    scope: Scope
    node: NodeProto
    codes: TensorProto
    """Named as the node's output."""


def _release(scope: Scope, node: NodeProto, unused: set[Value]) -> None:
    """Forget that `node` reads its inputs, and collect the constants that nothing else reads."""
    for value in {scope.find(name) for name in node.input}:
        if value is not None:
            value.readers = [use for use in value.readers if use[1] is not node]
            if not value.readers:
                unused.add(value)
                if isinstance(value.source, NodeProto):
                    _release(value.scope, value.source, unused)


def _delete(entries: Any, is_gone: Callable[[Any], bool]) -> None:
    """One by one, because refilling the list would copy every weight."""
    for index in reversed(range(len(entries))):
        if is_gone(entries[index]):
            del entries[index]


def remove_values(root: Scope, values: Collection[Value]) -> None:
    """With the nodes that make them."""
    for scope in root.walk():
        _rewrite(scope, [], {value.name for value in values if value.scope is scope})


def _take_weights_name(fold: Fold, weight: Value) -> None:
    """As the host does, since other tools find a weight by its name."""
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
    _delete(graph.node, lambda node: not gone.isdisjoint(node.output))
    _delete(graph.initializer, lambda tensor: tensor.name in gone)
    _delete(graph.value_info, lambda info: info.name in gone and info.name not in still_right)
    for fold in folds:
        graph.initializer.add().CopyFrom(fold.codes)


def replace_nodes(root: Scope, folds: Sequence[Fold]) -> None:
    weights = [fold.scope.find(fold.node.input[0]) for fold in folds]
    unshared = [weight if weight and len(weight.readers) == 1 else None for weight in weights]
    unused: set[Value] = set()
    for fold, weight in zip(folds, unshared, strict=True):
        _release(fold.scope, fold.node, unused)
        if weight and weight.scope is fold.scope:
            _take_weights_name(fold, weight)
    for scope in root.walk():
        own = [fold for fold in folds if fold.scope is scope]
        _rewrite(scope, own, {value.name for value in unused if value.scope is scope})
