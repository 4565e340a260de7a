"""An ONNX model as a list of tensors. Those in external files stay there until they are read."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, helper, numpy_helper

from nqk._containers.onnx.graph import DEEPEST_GRAPH, Scope, check_wiring
from nqk._containers.onnx.matmuls import OPERATOR, Weight, find_weights
from nqk._errors import CheckpointError
from nqk._model.reading import SourceFile, refuse_lookalike
from nqk._model.tensors import (
    FLOATS,
    Bytes,
    Model,
    QuantizedMatrix,
    Reader,
    StoredTensor,
    StoredType,
)

_LARGEST_PROTO = (1 << 31) - 1
_MOST_AXES = 32
_LONGEST_AXIS = 1 << 40
_STRIP_WEIGHTS = 1 << 24
_NARROW_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2}


@dataclass(frozen=True)
class _InlineTensor(StoredTensor):
    proto: TensorProto = field(compare=False, repr=False)

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        try:
            stored = self.proto.raw_data or numpy_helper.to_array(self.proto).tobytes()
        except ValueError:
            stored = b""
        if len(data := np.frombuffer(stored, np.uint8)) < self.nbytes:
            raise CheckpointError(
                f"{self.file.path}: {self.name} has too little data for its shape"
            )
        yield lambda first, slab: np.copyto(slab, data[self.type.nbytes(first) :][: len(slab)])


@dataclass(frozen=True)
class TransposedWeight(StoredTensor):
    """ONNX stores a column for each output, and blocks run down those."""

    stored: StoredTensor

    @property
    def grain(self) -> int:
        return self.shape[1]

    def index_of(self, position: int) -> list[int]:
        return super().index_of(position)[::-1]

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        from nqk._api.reorder import copy_bits

        (outputs, inputs), element = self.shape, np.dtype(f"u{self.type.block_bytes}")
        strip, held = np.empty((inputs, 0), element), range(0)

        def read(first: int, slab: Bytes) -> None:
            nonlocal strip, held
            rows, start = slab.view(element).reshape(-1, inputs), first // inputs
            if start not in held or start + len(rows) > held.stop:
                held = range(start, min(start + max(_STRIP_WEIGHTS // inputs, len(rows)), outputs))
                strip = np.empty((inputs, len(held)), element)
                for line, part in enumerate([strip.ravel()] if len(held) == outputs else strip):
                    read_stored(line * outputs + start, part.view(np.uint8))
            copy_bits(rows, strip[:, start - held.start :][:, : len(rows)].T)

        with self.stored.reader() as read_stored:
            yield read


def _tensors_in(message: Any) -> Iterator[TensorProto]:
    """Yields every tensor of a message, also in subgraphs, attributes and functions."""
    for about, value in message.ListFields():
        for item in (
            () if about.message_type is None else [value] if hasattr(value, "ListFields") else value
        ):
            yield from [item] if isinstance(item, TensorProto) else _tensors_in(item)


def _type_of(tensor: TensorProto, size: int) -> StoredType:
    name = TensorProto.DataType.Name(tensor.data_type)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if dtype.name in FLOATS:
        return StoredType(dtype.name, 1, dtype.itemsize, dtype)
    nbytes = -(-size * _NARROW_BITS.get(name, 8 * dtype.itemsize) // 8)
    return StoredType.opaque(name.lower(), size, nbytes)


class OnnxModel(Model):
    def __init__(self, path: Path, fetch: Callable[[str], None] | None = None) -> None:
        """`fetch` downloads a file of external data, by its path from the model's folder."""
        self.path, self._source, self._fetch = path, SourceFile.at(path), fetch
        self.proto = _parsed(self._source)
        try:
            self.root = Scope(self.proto.graph)
            for scope in self.root.walk():
                check_wiring(scope)
        except ValueError as error:
            raise CheckpointError(f"{path} is not a valid ONNX model: {error}") from None
        self._data_files: dict[PurePosixPath, SourceFile] = {}
        self._data_folders = _data_folders(path)
        self.weights: dict[str, Weight] = {}
        self.external: dict[str, TensorProto] = {}
        self.tensors = []
        weights = {id(weight.tensor): weight for weight in find_weights(self.root)}
        named = {id(t): t for scope in self.root.walk() for t in scope.graph.initializer}
        uses: Counter[str] = Counter()
        for proto in _tensors_in(self.proto):
            weight, is_external = weights.get(id(proto)), proto.data_location == proto.EXTERNAL
            if not (is_external or weight or id(proto) in named) or proto.data_type == proto.STRING:
                continue
            name = str((weight.name if weight else proto.name) or "constant")
            uses[name] += 1  # Subgraphs may use the same names.
            tensor = self._tensor(name if uses[name] == 1 else f"{name} ({uses[name]})", proto)
            if is_external:
                self.external[tensor.name] = proto
            if weight:
                self.weights[tensor.name] = weight
            if weight and len(tensor.shape) == 2 and tensor.type.is_float:
                place = tensor.file, tensor.offset
                tensor = TransposedWeight(
                    tensor.name, tensor.shape[::-1], tensor.type, *place, tensor
                )
            self.tensors.append(tensor)
        self.files = [self._source, *self._data_files.values()]

    def _tensor(self, name: str, proto: TensorProto) -> StoredTensor:
        shape, place = tuple(proto.dims), {entry.key: entry.value for entry in proto.external_data}
        if len(shape) > _MOST_AXES or max(shape, default=0) > _LONGEST_AXIS:
            raise CheckpointError(
                f"{self.path}: {name} has over {_MOST_AXES} axes, or one over 2^40 long"
            )
        try:
            kind, offset = _type_of(proto, math.prod(shape)), int(place.get("offset", 0))
            if min((*shape, offset)) < 0:
                raise ValueError
        except (ValueError, KeyError):
            raise CheckpointError(
                f"{self.path}: {name} has an unknown type, shape or place"
            ) from None
        if proto.data_location != proto.EXTERNAL:
            tensor: StoredTensor = _InlineTensor(name, shape, kind, self._source, 0, proto)
            if not _holds(proto, tensor):
                raise CheckpointError(f"{self.path}: the data of {name} does not fit its shape")
            return tensor
        file = self._data_file(name, place.get("location", ""))
        tensor = StoredTensor(name, shape, kind, file, offset)
        if place.get("length", str(tensor.nbytes)) != str(tensor.nbytes):
            raise CheckpointError(f"{self.path}: the length of {name} does not fit its shape")
        if offset + tensor.nbytes > file.size:
            with file.open() as data:
                refuse_lookalike(file.path, data.read(64))
            raise CheckpointError(f"{file.path} is truncated: it ends inside {name}")
        return tensor

    def _data_file(self, name: str, spelled: str | bytes) -> SourceFile:
        if not isinstance(spelled, str):
            raise CheckpointError(f"{self.path}: the name of {name}'s data file is not UTF-8")
        location = PurePosixPath(spelled.replace("\\", "/"))
        if location not in self._data_files:
            outside = f"{self.path}: the data of {name} is not within the model's folder"
            if location.is_absolute() or ".." in location.parts or not location.parts:
                raise CheckpointError(outside)
            if self._fetch:
                self._fetch(str(location))
            self._data_files[location] = file = SourceFile.at(self.path.parent / location)
            real, linked = file.path.resolve(), self.path.resolve().parent
            is_twin = real == linked / location or (
                real.parent == linked and linked.name == "blobs"
            )
            if not is_twin and self._data_folders.isdisjoint(real.parents):
                raise CheckpointError(f"{outside}: a link takes {location} out of it")
        return self._data_files[location]

    def quantized_matrices(self) -> list[QuantizedMatrix]:
        by_name, found = {tensor.name: tensor for tensor in self.tensors}, {}
        for node in (n for scope in self.root.walk() for n in scope.nodes if n.op_type == OPERATOR):
            own = [by_name[name] for name in node.input[1:4] if name in by_name]
            sizes = {attribute.name: attribute.i for attribute in node.attribute}
            if own[1:]:
                size = sizes.get("K", 0) * sizes.get("N", 0)
                found[own[0].name] = QuantizedMatrix(
                    f"uint{sizes.get('bits', 4)}", size, own, own[1:2]
                )
        return list(found.values())


def _holds(proto: TensorProto, tensor: StoredTensor) -> bool:
    """Whether it has the data for its shape. Narrow numbers in a list may be packed."""
    if held := len(proto.raw_data):
        return held == tensor.nbytes
    lists = (value for about, value in proto.ListFields() if about.name.endswith("_data"))
    count = sum(map(len, lists))
    return count == tensor.size if tensor.type.is_float else 8 * count >= tensor.nbytes


def _data_folders(model: Path) -> set[Path]:
    """Where its external data may really lie. In the hub's cache, each file links to a blob."""
    folder = model.parent.resolve()
    cached = (p.parent for p in folder.parents if p.name == "snapshots" and "--" in p.parent.name)
    stores = (place / "blobs" for repo in cached for place in (repo, repo.parent))
    return {folder, *stores}


def _parsed(source: SourceFile) -> ModelProto:
    if source.size > _LARGEST_PROTO:
        raise CheckpointError(
            f"{source.path} is over 2 GB, which ONNX allows only as external data"
        )
    with source.open() as file:
        content = file.read()
    try:
        model: ModelProto = ModelProto.FromString(content)
        if model.graph.output and model.opset_import:
            return model
    except DecodeError:
        pass
    refuse_lookalike(source.path, content[:64])
    raise CheckpointError(
        f"{source.path} is not an ONNX model, or is truncated or damaged, or has subgraphs nested"
        f" more than {DEEPEST_GRAPH} deep"
    )
