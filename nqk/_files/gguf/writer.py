"""Lays out a GGUF output."""

import struct
from collections.abc import Mapping, Sequence
from itertools import dropwhile

from nqk._files.blueprint import LONE_FILE, Blueprint, Slot
from nqk._files.gguf.header import MAGIC
from nqk._files.gguf.metadata import Metadata, pack_string
from nqk._files.gguf.tensor_types import type_of
from nqk._files.storage import Storage
from nqk._files.tensors import StoredTensor

_VERSION = 3


def lay_out(
    metadata: Metadata,
    alignment: int,
    tensors: Sequence[StoredTensor],
    targets: Mapping[str, Storage],
    *,
    keep_shapes: bool,
) -> Blueprint:
    """Tensors without a target are copied. ggml drops leading axes of 1, unless `keep_shapes`."""
    parts = [MAGIC, struct.pack("<IQQ", _VERSION, len(tensors), len(metadata))]
    for key, value in metadata.items():
        parts += pack_string(key), struct.pack("<I", value.kind), value.data
    placed, room = [], 0
    for tensor in tensors:
        kind = type_of(targets[tensor.name]) if tensor.name in targets else tensor.type
        shape = tensor.shape if keep_shapes else [*dropwhile(lambda n: n == 1, tensor.shape)] or [1]
        fields = len(shape), *reversed(shape), kind.ggml_number, room
        parts += pack_string(tensor.name), struct.pack(f"<I{len(shape)}QIQ", *fields)
        placed.append((tensor.name, kind.name, room, nbytes := kind.nbytes(tensor.size)))
        room += nbytes + -nbytes % alignment
    head = b"".join(parts)
    head += bytes(-len(head) % alignment)
    slots = {
        name: Slot(LONE_FILE, format, (range(len(head) + offset, len(head) + offset + nbytes),))
        for name, format, offset, nbytes in placed
    }
    return Blueprint({LONE_FILE: (head, room)}, slots=slots)
