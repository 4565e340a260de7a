"""A model in one GGUF file, or split over several."""

import re
from collections.abc import Iterable
from pathlib import Path

from nqk._containers.gguf.header import MOST_ENTRIES, Header, read_header
from nqk._containers.gguf.metadata import first_integer, first_string, split_keys
from nqk._errors import CheckpointError, damage_error, limit_error
from nqk._model.reading import SourceFile
from nqk._model.tensors import Model, StoredTensor

_SPLIT_KEYS = split_keys(0, 0, 0).keys()
_LAYER = re.compile(r"blk\.([0-9]{1,9})")


def layer_of(name: str) -> int:
    """The number in a name such as blk.3.attn_q.weight, or -1 for a tensor outside the layers."""
    return int(match[1]) if (match := _LAYER.match(name)) else -1


def in_file_order(tensors: Iterable[StoredTensor]) -> list[StoredTensor]:
    """llama.cpp's order: by layer, then by name."""
    return sorted(tensors, key=lambda tensor: (layer_of(tensor.name), tensor.name))


class GgufModel(Model):
    is_searched_for_damage = True
    projector: "GgufModel | None" = None
    """A checkpoint's image or audio encoder, which goes into an mmproj file."""
    without_projector = ""
    """Why a checkpoint that has such an encoder gets no such file."""

    def __init__(self, path: Path) -> None:
        """Reads the headers. For a split model, `path` is the first shard."""
        first = read_header(start := SourceFile.at(path))
        self.path, self.alignment = path, first.alignment
        self.files = [start, *map(SourceFile.at, _split_files(path, first)[1:])]
        self.metadata = {k: value for k, value in first.metadata.items() if k not in _SPLIT_KEYS}
        self.architecture = first_string(self.metadata, "general.architecture") or ""
        tensors: dict[str, StoredTensor] = {}
        for number, file in enumerate(self.files):
            header = read_header(file) if number else first
            if number and first_integer(header.metadata, "split.no") != number:
                raise damage_error(
                    f"{file.path} is not shard {number + 1} of a model, as its name says"
                )
            for tensor in header.tensors:
                if tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise CheckpointError(
                        f"{file.path} holds a second tensor named {tensor.name}; use the shards of"
                        " one model"
                    )
            if len(tensors) > MOST_ENTRIES:
                raise limit_error(f"{path} has over {MOST_ENTRIES:,} tensors, the limit")
        expected = first_integer(first.metadata, "split.tensors.count")
        if len(self.files) > 1 and expected not in (None, len(tensors)):
            raise CheckpointError(
                f"{path} promises {expected} tensors, and its shards hold {len(tensors)}; use the"
                " shards of one model"
            )
        self.tensors = in_file_order(tensors.values())

    def downloaded(self, copies: Iterable[str] | None = ()) -> "GgufModel":
        return self

    def settings(self) -> object:
        return self.metadata

    def setting(self, key: str) -> int | None:
        """A whole number from the architecture's own metadata, such as its block_count."""
        return first_integer(self.metadata, f"{self.architecture}.{key}")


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
            raise damage_error(f"{path.parent} is missing the shard {name}")
        files.append(file)
    return files
