"""A model in one GGUF file, or split over several."""

import re
from dataclasses import dataclass
from pathlib import Path

from nqk._files.errors import CheckpointError
from nqk._files.gguf.header import MOST_ENTRIES, Header, read_header
from nqk._files.gguf.metadata import Metadata, first_integer
from nqk._files.tensors import StoredTensor

_SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")
_LAYER = re.compile(r"blk\.([0-9]{1,9})")


@dataclass(frozen=True)
class Model:
    metadata: Metadata
    """Without the keys that describe the split."""
    alignment: int
    tensors: list[StoredTensor]
    """In llama.cpp's order: by layer, then by name."""
    files: list[Path]


def layer_of(name: str) -> int:
    """-1 for a tensor outside the layers."""
    return int(match[1]) if (match := _LAYER.match(name)) else -1


def open_model(path: Path) -> Model:
    """Only headers are read. Of a split model, `path` is the first file."""
    first = read_header(path)
    files = _split_files(path, first)
    tensors: dict[str, StoredTensor] = {}
    for number, file in enumerate(files):
        header = read_header(file) if number else first
        if number and first_integer(header.metadata, "split.no") != number:
            raise CheckpointError(f"{file} is not shard {number + 1} of a model, as its name says")
        for tensor in header.tensors:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise CheckpointError(f"{file} holds a second tensor named {tensor.name}")
        if len(tensors) > MOST_ENTRIES:
            raise CheckpointError(f"{path} has over {MOST_ENTRIES:,} tensors, the limit")
    expected = first_integer(first.metadata, "split.tensors.count")
    if len(files) > 1 and expected not in (None, len(tensors)):
        raise CheckpointError(
            f"{path} promises {expected} tensors, and its shards hold {len(tensors)}"
        )
    return Model(
        {key: value for key, value in first.metadata.items() if key not in _SPLIT_KEYS},
        first.alignment,
        sorted(tensors.values(), key=lambda tensor: (layer_of(tensor.name), tensor.name)),
        files,
    )


def _split_files(path: Path, header: Header) -> list[Path]:
    count = first_integer(header.metadata, "split.count") or 1
    if count <= 1:
        return [path]
    ending = f"-00001-of-{count:05}.gguf"
    if number := first_integer(header.metadata, "split.no"):
        raise CheckpointError(
            f"{path} is shard {number + 1} of {count}; name the first, which ends in {ending}"
        )
    if not path.name.endswith(ending):
        raise CheckpointError(
            f"{path} is the first of {count} shards, so its name must end in {ending}"
        )
    files = []
    for number in range(1, count + 1):
        name = f"{path.name.removesuffix(ending)}-{number:05}-of-{count:05}.gguf"
        if not (file := path.with_name(name)).is_file():
            raise CheckpointError(f"{path.parent} is missing the shard {name}")
        files.append(file)
    return files
