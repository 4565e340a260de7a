"""Reads the header of one safetensors file."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import ml_dtypes
import numpy as np

from nqk._errors import FETCH_AGAIN, CheckpointError, damage_error, limit_error
from nqk._model.folders import Folder
from nqk._model.reading import (
    LARGEST_JSON,
    SourceFile,
    check_json_size,
    parse_json,
    refuse_lookalike,
)
from nqk._model.remote_shard import RemoteShard
from nqk._model.tensors import StoredTensor, StoredType

LENGTH_BYTES = 8
_MOST_TENSORS, _MOST_VALUES, _MOST_AXES = 200_000, 2_000_000, 32
# Every type that has a NaN, and those of packed codes and their shapes.
_NUMBERS: dict[str, Any] = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": ml_dtypes.bfloat16,
    "I32": "<i4",
    "I64": "<i8",
    "C64": "<c8",
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
_TYPES = {n: StoredType(n, 1, np.dtype(t).itemsize, np.dtype(t)) for n, t in _NUMBERS.items()}
BYTES = StoredType("U8", 1, 1)
TYPE_OF_DTYPE = {np.dtype(dtype).name: _TYPES[name] for name, dtype in _NUMBERS.items()}


@dataclass(frozen=True)
class Entry:
    """One tensor in the header of a file that is yet to be written."""

    name: str
    type: StoredType
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.type.nbytes(math.prod(self.shape))


@dataclass(frozen=True)
class Shard:
    """One safetensors file."""

    file: SourceFile
    tensors: list[StoredTensor]
    """In the order of their bytes."""
    metadata: Mapping[str, str]


def shard_in(folder: Folder, name: str) -> Shard:
    """Reads a file's header. No weight is fetched for it."""
    if (file := folder.file(name)).location and not isinstance(file, RemoteShard):
        return read_shard(file)
    header = folder.remote_header(name)
    entries = {n: vars(entry) for n, entry in header.tensors.items()}
    origin = _checked_origin(file, entries) if isinstance(file, RemoteShard) else 0
    return shard_of(file, entries, header.metadata, origin)


def _checked_origin(file: RemoteShard, entries: Mapping[str, Any]) -> int:
    """Where the tensors start. The library's checks need the whole file, so these stand in."""
    origin, end = LENGTH_BYTES + int.from_bytes(file.read_range(0, LENGTH_BYTES), "little"), 0
    for name, entry in sorted(entries.items(), key=lambda pair: pair[1]["data_offsets"]):
        (start, stop), kind = entry["data_offsets"], entry["dtype"]
        bits = re.search(r"\d+", "8" if kind == "BOOL" else kind)
        if start != end or not bits or math.prod(entry["shape"]) * int(bits[0]) != 8 * (stop - end):
            raise damage_error(f"{file.path} has a damaged header: {name} does not fit its bytes")
        end = stop
    if origin + end != file.size:
        raise _misfit(file)
    return origin


def _misfit(file: SourceFile) -> CheckpointError:
    return CheckpointError(
        f"{file.path} is truncated or has bytes added: its header does not fit {file.size:,} bytes;"
        f" {FETCH_AGAIN}"
    )


def read_shard(source: SourceFile) -> Shard:
    from safetensors import SafetensorError, safe_open  # Other containers need not load it.

    with source.open() as file:
        head = file.read(64)
        length = int.from_bytes(head[:LENGTH_BYTES], "little")
        file.seek(LENGTH_BYTES)
        text = file.read(length) if length <= LARGEST_JSON else b""
        check_json_size(text, source.path, _MOST_VALUES)
        try:
            safe_open(str(source.location), "numpy")
        except SafetensorError as error:
            _explain(source, head, str(error))
    # The library has checked every length and offset, but does not give the offsets out.
    header = parse_json(text, source.path)
    return shard_of(source, header, header.pop("__metadata__", None), LENGTH_BYTES + length)


def shard_of(
    file: SourceFile, entries: Mapping[str, Any], metadata: Mapping[str, str] | None, origin: int
) -> Shard:
    """Checks a parsed header, whose offsets count from `origin`, and lists its tensors."""
    if len(entries) > _MOST_TENSORS:
        raise limit_error(f"{file.path} has over {_MOST_TENSORS:,} tensors, the limit")
    tensors = []
    for name, entry in entries.items():
        (start, stop), shape = entry["data_offsets"], tuple(entry["shape"])
        if len(shape) > _MOST_AXES:
            raise limit_error(f"{file.path}: {name} has over {_MOST_AXES} axes, the limit")
        kind = _TYPES.get(entry["dtype"])
        kind = kind or StoredType.opaque(entry["dtype"], math.prod(shape), stop - start)
        tensors.append(StoredTensor(name, shape, kind, file, origin + start))
    return Shard(file, sorted(tensors, key=lambda tensor: tensor.offset), metadata or {})


def _explain(source: SourceFile, head: bytes, complaint: str) -> NoReturn:
    path, size, length = source.path, source.size, int.from_bytes(head[:LENGTH_BYTES], "little")
    # The brace comes first, since a header's length can spell a pickle's first two bytes.
    if head[LENGTH_BYTES : LENGTH_BYTES + 1] != b"{":
        refuse_lookalike(path, head)
        if len(head) > LENGTH_BYTES:
            raise CheckpointError(
                f"{path} is not a safetensors file; name a model's folder, or its .safetensors,"
                " .gguf or .onnx file"
            )
    if size <= LENGTH_BYTES or size < LENGTH_BYTES + length:
        raise CheckpointError(
            f"{path} is truncated: it ends inside its header, at byte {size:,}; {FETCH_AGAIN}"
        )
    if length > LARGEST_JSON:
        raise limit_error(
            f"{path} has a header of {length:,} bytes, and the limit is {LARGEST_JSON:,}"
        )
    if "not fully covered" in complaint:
        raise _misfit(source)
    raise damage_error(f"{path} has a damaged header: {complaint.partition(': ')[2]}")
