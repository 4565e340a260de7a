"""Lays out an ONNX model whose weights are yet to be quantized.

The output has external data if the source has. Otherwise the new initializers end the file.
"""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, TensorProto

from nqk._containers.onnx.forms import Form, Scheme, nbytes_of
from nqk._containers.onnx.model import OnnxModel
from nqk._containers.onnx.operators import Target, use_quantized
from nqk._containers.onnx.parsing import field_head
from nqk._model.blueprint import LONE_FILE, Blueprint, Slot

_ALIGNMENT = 64

Added: TypeAlias = Mapping[str, tuple[Form, list[TensorProto]]]


def _initializer_head(tensor: TensorProto) -> bytes:
    """Serializes an initializer up to its data, which comes last."""
    inner: bytes = tensor.SerializeToString()
    inner += field_head(tensor.RAW_DATA_FIELD_NUMBER, nbytes_of(tensor))
    return field_head(GraphProto.INITIALIZER_FIELD_NUMBER, len(inner) + nbytes_of(tensor)) + inner


def _split(form: Form, heads: Sequence[bytes], rows: Any, is_first: bool) -> list[NDArray[Any]]:
    return [*form.arrays(rows), *(np.frombuffer(head * is_first, np.uint8) for head in heads)]


def _nothing(slab: Any, is_first: bool) -> list[NDArray[Any]]:
    return [slab[:0]]


def lay_out(
    model: OnnxModel, path: Path, data: str, targets: Mapping[str, Target], scheme: Scheme
) -> Blueprint:
    """Lays out the output at `path`. The model's graph is rewritten in place, so call it once."""
    replaced = {weight for target in targets.values() for weight in target.weights}
    kept = {t.name for t in model.tensors if model.weights.get(t.name) not in replaced}
    model.load(kept)
    parts = use_quantized(model.proto, model.root, list(targets.values()), scheme)
    added = {name: (targets[name].form, own) for name, own in zip(targets, parts, strict=True)}
    blueprint = (
        _with_data_file(model, path.name, data, added, kept)
        if model.external
        else _as_one_file(model, added)
    )
    blueprint.siblings = re.escape(data) if model.external or path.exists() else ""
    file = next(iter(blueprint.files))  # Its head holds the other tensors already.
    for tensor in (t for t in model.tensors if t.name in kept and t.name not in blueprint.slots):
        blueprint.slots[tensor.name] = Slot(
            file, tensor.type.label, (range(0),), _nothing, tensor.nbytes
        )
    return blueprint


def _as_one_file(model: OnnxModel, added: Added) -> Blueprint:
    room = sum(len(_initializer_head(t)) + nbytes_of(t) for _, own in added.values() for t in own)
    graph = model.proto.graph.SerializeToString()
    model.proto.ClearField("graph")
    opening = field_head(ModelProto.GRAPH_FIELD_NUMBER, len(graph) + room)
    head = b"".join([model.proto.SerializeToString(), opening, graph])
    blueprint, end = Blueprint({LONE_FILE: (head, room)}), len(head)
    for name, (form, own) in added.items():
        heads, of_heads, of_data = list(map(_initializer_head, own)), [], []
        for before, tensor in zip(heads, own, strict=True):
            of_heads.append(range(end, start := end + len(before)))
            of_data.append(range(start, end := start + nbytes_of(tensor)))
        ranges, split = (*of_data, *of_heads), partial(_split, form, heads)
        blueprint.slots[name] = Slot(LONE_FILE, str(form.storage), ranges, split, form.nbytes)
    return blueprint


def _with_data_file(
    model: OnnxModel, name: str, data: str, added: Added, kept: set[str]
) -> Blueprint:
    blueprint, end = Blueprint(is_split=True), 0

    def placed(tensor: TensorProto, nbytes: int) -> range:
        nonlocal end
        start = end + -end % _ALIGNMENT
        tensor.data_location, end = tensor.EXTERNAL, start + nbytes
        del tensor.external_data[:]
        for key, value in (("location", data), ("offset", start), ("length", nbytes)):
            tensor.external_data.add(key=key, value=str(value))
        return range(start, end)

    for tensor in model.tensors:
        if tensor.name in added:
            form, own = added[tensor.name]
            ranges = tuple(placed(part, nbytes_of(part)) for part in own)
            split = partial(_split, form, ())
            blueprint.slots[tensor.name] = Slot(data, str(form.storage), ranges, split)
            model.proto.graph.initializer.extend(own)
        elif tensor.name in model.external and tensor.name in kept:
            place = placed(model.external[tensor.name], tensor.nbytes)
            blueprint.slots[tensor.name] = Slot(data, tensor.type.label, (place,))
    blueprint.files = {name: (model.proto.SerializeToString(), 0), data: (b"", end)}
    return blueprint
