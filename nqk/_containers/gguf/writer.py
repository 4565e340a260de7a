"""Lays out a GGUF output: one file, or shards as llama-gguf-split makes them."""

import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, dropwhile

from nqk._containers.gguf.header import MAGIC
from nqk._containers.gguf.metadata import Metadata, pack_string, split_keys, value_of
from nqk._containers.gguf.tensor_types import type_of
from nqk._errors import OptionError, keyword
from nqk._model.blueprint import LONE_FILE, Blueprint, Slot
from nqk._model.tensors import StoredTensor, StoredType
from nqk._storage import Storage

_VERSION = 3
_USUAL_ALIGNMENT = 32

Shards = Sequence[Sequence[StoredTensor]]


def _stem(name: str) -> str:
    return name[:-5] if name.lower().endswith(".gguf") else name


def shard_pattern(name: str) -> str:
    """A regular expression for the names of the shards of an output of this name."""
    return rf"{re.escape(_stem(name))}-\d{{5}}-of-\d{{5}}\.gguf"


@dataclass(frozen=True)
class Layout:
    metadata: Metadata
    alignment: int
    targets: Mapping[str, Storage]
    """Tensors without a target are copied."""
    keep_shapes: bool
    """Otherwise leading axes of 1 are dropped, as ggml does."""

    def in_one_file(self, tensors: Sequence[StoredTensor]) -> Blueprint:
        self._add_file(blueprint := Blueprint(), LONE_FILE, self.metadata, tensors)
        return blueprint

    def in_shards(self, shards: Shards, name: str) -> Blueprint:
        """The shards are named after `name`, which none of them has."""
        blueprint, total = Blueprint(is_split=True), sum(map(len, shards))
        for number, tensors in enumerate(shards):
            keys = split_keys(number, len(shards), total) if len(shards) > 1 else {}
            file = f"{_stem(name)}-{number + 1:05}-of-{len(shards):05}.gguf"
            self._add_file(blueprint, file, self._metadata_of(number) | keys, tensors)
        return blueprint

    def shards_within(self, limit: int, tensors: Sequence[StoredTensor]) -> Shards:
        """Runs of tensors whose files have `limit` bytes at most. The first may have no tensor."""

        def empty(number: int) -> int:
            metadata = self._metadata_of(number) | split_keys(0, 0, 0)
            return len(self._head(metadata, [])) + self.alignment

        sizes = [len(self._entry(tensor, 0)) + self._room(tensor) for tensor in tensors]
        largest, name = max(zip(sizes, (tensor.name for tensor in tensors), strict=True))
        used, later = empty(0), empty(1)
        if limit < (needed := max(used, later + largest)):
            what = "the metadata" if needed == used else name
            raise OptionError(
                f"{keyword('split_max_size')}: {what} needs a file of {needed:,} bytes; allow at"
                " least that"
            )
        shards: list[list[StoredTensor]] = [[]]
        for tensor, size in zip(tensors, sizes, strict=True):
            if used + size > limit:
                shards.append([])
                used = later
            shards[-1].append(tensor)
            used += size
        return shards

    def _metadata_of(self, shard: int) -> Metadata:
        if shard == 0:
            return self.metadata
        is_usual = self.alignment == _USUAL_ALIGNMENT
        return {} if is_usual else {"general.alignment": value_of(self.alignment)}

    def _type(self, tensor: StoredTensor) -> StoredType:
        return type_of(self.targets[tensor.name]) if tensor.name in self.targets else tensor.type

    def _room(self, tensor: StoredTensor) -> int:
        return (nbytes := self._type(tensor).nbytes(tensor.size)) + -nbytes % self.alignment

    def _entry(self, tensor: StoredTensor, offset: int) -> bytes:
        shortened = [*dropwhile(lambda length: length == 1, tensor.shape)] or [1]
        shape = tensor.shape if self.keep_shapes else shortened
        fields = len(shape), *reversed(shape), self._type(tensor).ggml_number, offset
        return pack_string(tensor.name) + struct.pack(f"<I{len(shape)}QIQ", *fields)

    def _head(self, metadata: Metadata, entries: Sequence[bytes]) -> bytes:
        parts = [MAGIC, struct.pack("<IQQ", _VERSION, len(entries), len(metadata))]
        for key, value in metadata.items():
            parts += pack_string(key), struct.pack("<I", value.kind), value.data
        return b"".join([*parts, *entries])

    def _add_file(
        self, blueprint: Blueprint, file: str, metadata: Metadata, tensors: Sequence[StoredTensor]
    ) -> None:
        *offsets, room = accumulate(map(self._room, tensors), initial=0)
        head = self._head(metadata, list(map(self._entry, tensors, offsets)))
        head += bytes(-len(head) % self.alignment)
        blueprint.files[file] = head, room
        for tensor, offset in zip(tensors, offsets, strict=True):
            kind, start = self._type(tensor), len(head) + offset
            place = range(start, start + kind.nbytes(tensor.size))
            blueprint.slots[tensor.name] = Slot(file, kind.name, (place,))
