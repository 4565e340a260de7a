"""Replaces each call of a model's own functions by the function's nodes."""

from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

from onnx import FunctionProto, ModelProto, checker, inliner

from nqk._containers.onnx.graph import MOST_NODES, nodes_within, opsets_of

_DEEPEST_CALL = 100


def without_functions(model: ModelProto) -> ModelProto:
    """onnx's inliner drops an attribute's default, so calls get theirs first, a level at a time."""
    if not model.functions:
        return model
    levels, opsets = _callers_first(model), opsets_of(model)
    model.ClearField("functions")
    for functions in levels:
        defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in functions}
        for node in nodes_within(model.graph.node):
            own = defaults.get((node.domain, node.op_type, node.overload), ())
            given = {attribute.name for attribute in node.attribute}
            node.attribute.extend(default for default in own if default.name not in given)
        # As in ONNX Runtime, the model's opsets hold. The inliner skips a function with others.
        for entry in (entry for function in functions for entry in function.opset_import):
            if entry.domain not in opsets:
                model.opset_import.append(entry)
                opsets = opsets_of(model)
        for function in functions:
            function.ClearField("opset_import")
        model.functions.extend(functions)
        try:
            model = inliner.inline_local_functions(model)
        except (RuntimeError, checker.ValidationError) as error:
            raise ValueError(f"its functions do not fit their calls: {error}") from None
    return model


def _callers_first(model: ModelProto) -> list[list[FunctionProto]]:
    """The functions in levels, each of which calls only later ones."""
    main, bodies = ("", "", ""), {(f.domain, f.name, f.overload): f.node for f in model.functions}
    calls = {
        name: [(node.domain, node.op_type, node.overload) for node in nodes_within(nodes)]
        for name, nodes in (bodies | {main: model.graph.node}).items()
    }
    sizes, depths = dict[object, int](), dict[object, int]()
    try:
        for name in TopologicalSorter(calls).static_order():
            sizes[name] = 1 + sum(sizes[call] for call in calls.get(name, ()))
            depths[name] = 1 + max((depths[call] for call in calls.get(name, ())), default=-1)
    except CycleError as error:
        raise ValueError(f"the function {error.args[1][0][1]} calls itself") from None
    if sizes[main] > MOST_NODES:
        raise ValueError(f"with its functions, it has more than {MOST_NODES:,} nodes")
    if max(depths.values()) > _DEEPEST_CALL:
        raise ValueError(f"its functions call each other more than {_DEEPEST_CALL} deep")
    levels = defaultdict(list)
    for function in model.functions:
        levels[depths[function.domain, function.name, function.overload]].append(function)
    return [levels[depth] for depth in sorted(levels, reverse=True)]
