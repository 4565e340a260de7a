"""Lays out an ONNX model whose weights are yet to be quantized.

The output has external data if the source has. Otherwise the new initializers end the file.
"""

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, TensorProto, helper

import nqk
from nqk._containers.onnx.matmuls import use_nbits
from nqk._containers.onnx.model import OnnxModel
from nqk._model.blueprint import LONE_FILE, Blueprint, Slot
from nqk._storage import Storage

_ALIGNMENT = 64


def _nbytes(tensor: TensorProto) -> int:
    return math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _field_head(number: int, length: int) -> bytes:
    """What protobuf writes before a field of `length` bytes: a key, then 7 bits at a time."""
    digits = [length >> shift & 127 for shift in range(0, length.bit_length() or 1, 7)]
    return bytes([number << 3 | 2, *(digit | 128 for digit in digits[:-1]), digits[-1]])


def _initializer_head(tensor: TensorProto) -> bytes:
    """Serializes an initializer up to its data, which comes last."""
    inner: bytes = tensor.SerializeToString()
    inner += _field_head(tensor.RAW_DATA_FIELD_NUMBER, _nbytes(tensor))
    return _field_head(GraphProto.INITIALIZER_FIELD_NUMBER, len(inner) + _nbytes(tensor)) + inner


def _split(
    storage: Storage, heads: Sequence[bytes], rows: "nqk.AffineTensor", is_first: bool
) -> list[NDArray[Any]]:
    from nqk._api.host_layouts import matmul_nbits  # Refusals need not wait for Numba.

    arrays = matmul_nbits(rows, storage.block or 1, has_zero_points=storage.has_zero_points)
    return [*arrays.values(), *(np.frombuffer(head * is_first, np.uint8) for head in heads)]


def _nothing(slab: Any, is_first: bool) -> list[NDArray[Any]]:
    return [slab[:0]]


def lay_out(
    model: OnnxModel, path: Path, data: str, storage: Storage, chosen: Sequence[str]
) -> Blueprint:
    """Lays out the output at `path`. The model's graph is rewritten in place, so call it once."""
    weights = [model.weights[tensor] for tensor in chosen]
    added = dict(zip(chosen, use_nbits(model.proto, model.root, weights, storage), strict=True))
    blueprint = (
        _with_data_file(model, path.name, data, storage, added)
        if model.external
        else _as_one_file(model, storage, added)
    )
    blueprint.siblings = re.escape(data) if model.external or path.exists() else ""
    for tensor in (tensor for tensor in model.tensors if tensor.name not in blueprint.slots):
        file = next(iter(blueprint.files))  # Its head holds this tensor already.
        blueprint.slots[tensor.name] = Slot(
            file, tensor.type.label, (range(0),), _nothing, tensor.nbytes
        )
    return blueprint


def _as_one_file(
    model: OnnxModel, storage: Storage, added: Mapping[str, list[TensorProto]]
) -> Blueprint:
    room = sum(len(_initializer_head(t)) + _nbytes(t) for own in added.values() for t in own)
    graph = model.proto.graph.SerializeToString()
    model.proto.ClearField("graph")
    opening = _field_head(ModelProto.GRAPH_FIELD_NUMBER, len(graph) + room)
    head = b"".join([model.proto.SerializeToString(), opening, graph])
    blueprint, end = Blueprint({LONE_FILE: (head, room)}), len(head)
    for name, own in added.items():
        heads, of_heads, of_data = list(map(_initializer_head, own)), [], []
        for before, tensor in zip(heads, own, strict=True):
            of_heads.append(range(end, start := end + len(before)))
            of_data.append(range(start, end := start + _nbytes(tensor)))
        ranges, split = (*of_data, *of_heads), partial(_split, storage, heads)
        blueprint.slots[name] = Slot(LONE_FILE, str(storage), ranges, split, sum(map(len, of_data)))
    return blueprint


def _with_data_file(
    model: OnnxModel, name: str, data: str, storage: Storage, added: Mapping[str, list[TensorProto]]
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
        if own := added.get(tensor.name):
            ranges = tuple(placed(part, _nbytes(part)) for part in own)
            blueprint.slots[tensor.name] = Slot(
                data, str(storage), ranges, partial(_split, storage, ())
            )
            model.proto.graph.initializer.extend(own)
        elif tensor.name in model.external:
            place = placed(model.external[tensor.name], tensor.nbytes)
            blueprint.slots[tensor.name] = Slot(data, tensor.type.label, (place,))
    blueprint.files = {name: (model.proto.SerializeToString(), 0), data: (b"", end)}
    return blueprint
