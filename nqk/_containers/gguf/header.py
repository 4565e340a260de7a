"""Parses one GGUF file's header.

The gguf package builds two arrays for every string, and so takes seconds over a vocabulary.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from nqk._containers.gguf.cursor import Cursor, open_cursor
from nqk._containers.gguf.metadata import Metadata, first_integer, read_value
from nqk._containers.gguf.tensor_types import TYPE_OF_NUMBER
from nqk._errors import FETCH_AGAIN, USE_THE_ORIGINAL, CheckpointError, limit_error
from nqk._model.reading import SourceFile, refuse_lookalike
from nqk._model.tensors import StoredTensor

MAGIC = b"GGUF"
LARGEST_HEADER = 100_000_000
MOST_ENTRIES = 100_000
LARGEST_ALIGNMENT = 1 << 20
_MOST_AXES = 4
_VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32
_SMALLEST_KEY_BYTES, _SMALLEST_TENSOR_BYTES = 13, 24

_Entry = tuple[str, tuple[int, ...], int, int]
"""A tensor's name, shape, ggml type and offset."""


@dataclass(frozen=True)
class Header:
    metadata: Metadata
    alignment: int
    tensors: list[StoredTensor]


def is_gguf(path: Path) -> bool:
    """Whether the file is GGUF, or is named as if it were."""
    is_named_so = path.suffix.lower() == ".gguf"
    if not path.is_file():
        return is_named_so and not path.is_dir()
    with path.open("rb") as file:
        return is_named_so or file.read(len(MAGIC)) == MAGIC


def read_header(source: SourceFile) -> Header:
    with open_cursor(source, LARGEST_HEADER) as cursor:
        tensor_count, key_count = _read_counts(cursor)
        metadata: Metadata = {}
        for _ in range(key_count):
            key = cursor.name("Q", "a metadata key")
            if key in metadata:
                cursor.refuse(f"the key {key} appears twice")
            metadata[key] = read_value(cursor, key)
        alignment = _alignment(cursor, metadata)
        entries = [_read_entry(cursor) for _ in range(tensor_count)]
        start = cursor.position + -cursor.position % alignment
        tensors = [_locate(cursor, start, alignment, entry) for entry in entries]
        filled = sorted((t for t in tensors if t.nbytes), key=lambda tensor: tensor.offset)
        for one, other in pairwise(filled):
            if one.offset + one.nbytes > other.offset:
                cursor.refuse(f"the tensors {one.name} and {other.name} overlap")
    return Header(metadata, alignment, tensors)


def _read_counts(cursor: Cursor) -> tuple[int, int]:
    if not (head := cursor.peek(64)).startswith(MAGIC):
        refuse_lookalike(cursor.path, head)
        raise CheckpointError(f"{cursor.path} is not a GGUF file; check the path, or {FETCH_AGAIN}")
    _, version, tensors, keys = cursor.fields("4sIQQ", "a header")
    if version not in _VERSIONS:
        is_swapped = version >> 24 in _VERSIONS
        kind = "a big-endian GGUF file" if is_swapped else f"of GGUF version {version}"
        raise CheckpointError(
            f"{cursor.path} is {kind}; nqk reads little-endian versions 2 and 3, so convert the"
            " checkpoint again"
        )
    counts = f"{tensors:,} tensors and {keys:,} metadata keys"
    cursor.require(tensors * _SMALLEST_TENSOR_BYTES + keys * _SMALLEST_KEY_BYTES, counts)
    if max(tensors, keys) > MOST_ENTRIES:
        raise limit_error(f"{cursor.path} has {counts}; the limit is {MOST_ENTRIES:,} of each")
    return tensors, keys


def _alignment(cursor: Cursor, metadata: Metadata) -> int:
    if "general.alignment" not in metadata:
        return DEFAULT_ALIGNMENT
    alignment = first_integer(metadata, "general.alignment") or 0
    if not 0 < alignment <= LARGEST_ALIGNMENT or alignment.bit_count() != 1:
        cursor.refuse(f"general.alignment is not a power of two up to {LARGEST_ALIGNMENT:,}")
    return alignment


def _read_entry(cursor: Cursor) -> _Entry:
    name = cursor.name("Q", "a tensor's name")
    what = f"the description of {name}"
    (axes,) = cursor.fields("I", what)
    if axes > _MOST_AXES:
        cursor.refuse(f"the tensor {name} has {axes:,} axes, and ggml allows {_MOST_AXES}")
    *lengths, number, offset = cursor.fields(f"{axes}QIQ", what)
    if 0 in lengths and math.prod(filter(None, lengths)) >> 63:  # The file's size limits the rest.
        cursor.refuse(f"the tensor {name} is too large for ggml")
    return name, tuple(reversed(lengths)), number, offset


def _locate(cursor: Cursor, start: int, alignment: int, entry: _Entry) -> StoredTensor:
    name, shape, number, offset = entry
    if (kind := TYPE_OF_NUMBER.get(number)) is None:
        raise CheckpointError(
            f"{cursor.path}: the tensor {name} has ggml type {number}, which nqk does not know;"
            f" upgrade nqk, or {USE_THE_ORIGINAL}"
        )
    if (columns := math.prod(shape[-1:])) % kind.block_size:
        cursor.refuse(f"the rows of {name}, {columns:,} long, do not fill {kind.name} blocks")
    if offset % alignment:
        cursor.refuse(f"the tensor {name} is not aligned to {alignment} bytes")
    nbytes = kind.nbytes(math.prod(shape))
    if nbytes and (end := start + offset + nbytes) > cursor.size:
        raise CheckpointError(
            f"{cursor.path} is truncated: the tensor {name} ends at byte {end:,},"
            f" and the file at {cursor.size:,}; {FETCH_AGAIN}"
        )
    return StoredTensor(name, shape, kind, cursor.source, start + offset if nbytes else 0)
