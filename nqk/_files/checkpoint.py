"""From what the user typed to the list of a checkpoint's tensors."""

import re
from pathlib import Path
from typing import NamedTuple

from nqk._files.errors import CheckpointError
from nqk._files.safetensors_file import read_tensors
from nqk._files.shards import INDEX_SUFFIX, choose_files, read_index
from nqk._files.signatures import PICKLE_SUFFIXES
from nqk._files.tensors import StoredTensor, TypeListener

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".safetensors", ".json", ".gguf", *PICKLE_SUFFIXES)


class Place(NamedTuple):
    path: Path
    is_offline: bool = False
    """The hub did not answer, so the folder holds only what earlier downloads asked for."""

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent


def open_checkpoint(model: str, before_download: TypeListener | None = None) -> list[StoredTensor]:
    """The tensors of a file, an index, a folder or a hub model. Only headers are read."""
    path = locate(model, before_download=before_download).path
    tensors: dict[str, StoredTensor] = {}
    for file in _files_at(path):
        for tensor in _read(file):
            if (other := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise CheckpointError(
                    f"{other.path} and {tensor.path.name} both hold {tensor.name}; name one of them"
                )
    return list(tensors.values())


def locate(
    model: str, *, companions: bool = False, before_download: TypeListener | None = None
) -> Place:
    """A hub model is downloaded first, with its config and tokenizer if `companions`."""
    check_findable(model)
    if Path(model).exists():
        return Place(Path(model))
    from nqk._files.hub import download  # The hub's client is slow to import.

    return Place(*download(model, companions=companions, before=before_download))


def check_findable(model: str) -> None:
    """Refuses what is neither a file, a folder of safetensors nor spelled like a hub name."""
    if model and Path(model).exists():
        _files_at(Path(model))
    elif model.endswith(_FILE_SUFFIXES):
        raise CheckpointError(f"{model}: no such file")
    elif not _HUB_NAME.fullmatch(model):
        raise CheckpointError(
            f"{model!r}: no such file or folder, and not a hub name (owner/model)"
        )


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [path / name for name in choose_files([p.name for p in path.iterdir()], path)]


def _read(path: Path) -> list[StoredTensor]:
    if not path.is_file():
        raise CheckpointError(f"{path} is {'not a plain file' if path.exists() else 'a dead link'}")
    if not path.name.endswith(INDEX_SUFFIX):
        return read_tensors(path)
    tensors = []
    for shard, names in read_index(path).items():
        if not (path.parent / shard).is_file():
            raise CheckpointError(f"{path.parent} is missing the shard {shard}")
        listed = [tensor for tensor in read_tensors(path.parent / shard) if tensor.name in names]
        if absent := names - {tensor.name for tensor in listed}:
            raise CheckpointError(f"{path} puts {min(absent)} in {shard}, which does not hold it")
        tensors += listed
    return tensors
