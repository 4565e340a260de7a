"""An ONNX model as a list of tensors. The large ones stay in their files until they are read."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from nqk._containers.onnx.functions import without_functions
from nqk._containers.onnx.graph import MOST_AXES, Scope, check_wiring
from nqk._containers.onnx.parsing import is_in_own_file, parse
from nqk._containers.onnx.weights import Weight, find_weights, gain_before
from nqk._errors import EXPORT_AGAIN, FETCH_AGAIN, CheckpointError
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

_LONGEST_AXIS = 1 << 40
_STRIP_WEIGHTS = 1 << 24
_OUTLIER_GAIN = 5  # times the gains' root mean square
_MASKED = -1e4  # The mildest value that masks use.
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
                f"{self.file.path}: {self.name} has too little data for its shape; {EXPORT_AGAIN}"
            )
        yield lambda first, slab: np.copyto(slab, data[self.type.nbytes(first) :][: len(slab)])


@dataclass(frozen=True)
class _Matrix(StoredTensor):
    """A weight with a row for each output."""

    stored: StoredTensor

    def index_of(self, position: int) -> list[int]:
        return self.stored.index_of(position)

    def reader(self) -> AbstractContextManager[Reader]:  # type: ignore[override]
        return self.stored.reader()


@dataclass(frozen=True)
class _TransposedMatrix(_Matrix):
    """MatMul's weight has a column for each output, and groups run down those."""

    @property
    def grain(self) -> int:
        return self.shape[1]

    def index_of(self, position: int) -> list[int]:
        return StoredTensor.index_of(self, position)[::-1]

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


def equal_matrices(matrices: Iterable[StoredTensor]) -> dict[str, list[str]]:
    """Groups the matrices that hold the same bytes, under the name of the first.

    Exporters store a tied head apart from its table. Only matrices with equal corners are compared.
    """
    firsts: dict[object, StoredTensor] = {}
    groups: dict[str, list[str]] = {}
    for matrix in matrices:
        corners = np.empty((2, matrix.type.block_bytes), np.uint8)
        with (stored := getattr(matrix, "stored", matrix)).reader() as read:
            read(0, corners[0])
            read(matrix.size - 1, corners[1])
        key = matrix.shape, *sorted(stored.shape), matrix.type, corners.tobytes()
        first = firsts.setdefault(key, matrix)
        pairs = zip(*(own.slabs(matrix.columns) for own in (first, matrix)), strict=True)
        is_twin = first is not matrix and all(np.array_equal(a[1], b[1]) for a, b in pairs)
        groups.setdefault((first if is_twin else matrix).name, []).append(matrix.name)
    return groups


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
        parsed = parse(self._source)
        try:
            self.proto = without_functions(parsed)
            self.root = Scope(self.proto.graph)
            for scope in self.root.walk():
                check_wiring(scope)
        except ValueError as error:
            raise CheckpointError(
                f"{path} is not a valid ONNX model: {error}; {EXPORT_AGAIN}"
            ) from None
        self._data_files: dict[PurePosixPath, SourceFile] = {}
        self._data_folders = _data_folders(path)
        self.weights: dict[str, Weight] = {}
        self.external: dict[str, TensorProto] = {}
        """The tensors in files of external data."""
        self._unloaded: dict[str, tuple[TensorProto, StoredTensor]] = {}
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
            if is_external and tensor.file is self._source:
                self._unloaded[tensor.name] = proto, tensor
            elif is_external:
                self.external[tensor.name] = proto
            if weight:
                self.weights[tensor.name] = weight
                view = _TransposedMatrix if weight.is_transposed else _Matrix
                place = tensor.file, tensor.offset
                tensor = view(tensor.name, weight.shape, tensor.type, *place, tensor)
            self.tensors.append(tensor)
        self.files = [self._source, *self._data_files.values()]

    def has_outlier_inputs(self, name: str) -> bool:
        """Whether a norm makes a few of the weight's input channels far larger than the rest."""
        products = (use for use in self.weights[name].uses if use.role == "product")
        for proto in filter(None, map(gain_before, products)):
            if (gain := self._tensor(proto.name, proto)).type.is_float:
                with np.errstate(all="ignore"):
                    squares = np.square(gain.read().astype(np.float64))
                    if squares.max() > _OUTLIER_GAIN**2 * squares.mean():
                        return True
        return False

    def is_mask(self, tensor: StoredTensor) -> bool:
        """Whether it is a causal mask whose rows are looked up, by its top right corner."""
        if {use.role for use in self.weights[tensor.name].uses} != {"table"}:
            return False
        with (stored := getattr(tensor, "stored", tensor)).reader() as read:
            read(stored.shape[1] - 1, corner := np.empty(stored.type.block_bytes, np.uint8))
        return float(stored.type.decode(corner)[0]) <= _MASKED

    def load(self, names: Collection[str]) -> None:
        """Puts the data of these tensors back into the graph, if the model's own file holds it."""
        for proto, tensor in (pair for name, pair in self._unloaded.items() if name in names):
            with tensor.reader() as read:
                read(0, data := np.empty(tensor.nbytes, np.uint8))
            proto.raw_data = data.tobytes()
            proto.ClearField("external_data")
            proto.ClearField("data_location")

    def _tensor(self, name: str, proto: TensorProto) -> StoredTensor:
        shape, place = tuple(proto.dims), {entry.key: entry.value for entry in proto.external_data}
        if len(shape) > MOST_AXES or max(shape, default=0) > _LONGEST_AXIS:
            raise CheckpointError(
                f"{self.path}: {name} has over {MOST_AXES} axes, or one over 2^40 long;"
                f" {EXPORT_AGAIN}"
            )
        try:
            kind, offset = _type_of(proto, math.prod(shape)), int(place.get("offset", 0))
            if min((*shape, offset)) < 0:
                raise ValueError
        except (ValueError, KeyError):
            raise CheckpointError(
                f"{self.path}: {name} has an unknown type, shape or place; {EXPORT_AGAIN}"
            ) from None
        if proto.data_location != proto.EXTERNAL:
            tensor: StoredTensor = _InlineTensor(name, shape, kind, self._source, 0, proto)
            if not _holds(proto, tensor):
                raise CheckpointError(
                    f"{self.path}: the data of {name} does not fit its shape; {EXPORT_AGAIN}"
                )
            return tensor
        is_own = is_in_own_file(proto)
        file = self._source if is_own else self._data_file(name, place.get("location", ""))
        tensor = StoredTensor(name, shape, kind, file, offset)
        if place.get("length", str(tensor.nbytes)) != str(tensor.nbytes):
            raise CheckpointError(
                f"{self.path}: the length of {name} does not fit its shape; {EXPORT_AGAIN}"
            )
        if offset + tensor.nbytes > file.size:
            with file.open() as data:
                refuse_lookalike(file.path, data.read(64))
            raise CheckpointError(f"{file.path} is truncated: it ends inside {name}; {FETCH_AGAIN}")
        return tensor

    def _data_file(self, name: str, spelled: str | bytes) -> SourceFile:
        if not isinstance(spelled, str):
            raise CheckpointError(
                f"{self.path}: the name of {name}'s data file is not UTF-8; {EXPORT_AGAIN}"
            )
        location = PurePosixPath(spelled.replace("\\", "/"))
        if location not in self._data_files:
            outside = f"{self.path}: the data of {name} is not within the model's folder"
            if location.is_absolute() or ".." in location.parts or not location.parts:
                raise CheckpointError(f"{outside}; export the model again, with its data beside it")
            if self._fetch:
                self._fetch(str(location))
            self._data_files[location] = file = SourceFile.at(self.path.parent / location)
            real, linked = file.path.resolve(), self.path.resolve().parent
            is_twin = real == linked / location or (
                real.parent == linked and linked.name == "blobs"
            )
            if not is_twin and self._data_folders.isdisjoint(real.parents):
                raise CheckpointError(
                    f"{outside}: a link takes {location} out of it; put a copy in the link's place"
                )
        return self._data_files[location]

    def quantized_matrices(self) -> list[QuantizedMatrix]:
        """Those that a MatMulNBits reads, and those that have the names that nqk gives."""
        by_name, found = {tensor.name: tensor for tensor in self.tensors}, {}
        for name, codes in by_name.items():
            if match := re.fullmatch(r"(.*)_Q([48])", name):
                parts = name, f"{match[1]}_scales", f"{match[1]}_zero_points"
                format = codes.type.name.removesuffix("8") + match[2]
                found[name] = format, codes.nbytes * 8 // int(match[2]), parts
        for node in (node for scope in self.root.walk() for node in scope.nodes):
            if node.op_type == "MatMulNBits" and node.input[1:]:
                sizes = {attribute.name: attribute.i for attribute in node.attribute}
                size = sizes.get("K", 0) * sizes.get("N", 0)
                found[node.input[1]] = f"uint{sizes.get('bits', 4)}", size, node.input[1:4]
        return [
            QuantizedMatrix(format, size, own, own[1:2])
            for format, size, parts in found.values()
            if (own := [by_name[name] for name in parts if name in by_name])[1:]
        ]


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
