"""Lays out a safetensors output. The library's own writer needs all of a file in memory."""

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from nqk._containers.safetensors import compressed
from nqk._containers.safetensors.header import LENGTH_BYTES, TYPE_OF_DTYPE, Entry, Shard
from nqk._containers.safetensors.model import Checkpoint, Config
from nqk._containers.safetensors.names import (
    CONFIG,
    INDEX_SUFFIX,
    LOADERS_STEMS,
    base_of,
    is_companion,
    is_litter,
    is_written_name,
)
from nqk._errors import USE_THE_ORIGINAL, CheckpointError
from nqk._model.blueprint import LONE_FILE, Blueprint, Slot
from nqk._model.reading import SourceFile
from nqk._model.tensors import StoredTensor
from nqk._storage import Storage

_ALIGNMENT = 8

Targets = Mapping[str, Storage]
"""How each tensor is to be stored, by its name. Those that are absent are copied."""


def lay_out_file(model: Checkpoint, targets: Targets) -> Blueprint:
    """All the tensors in one file."""
    blueprint, first = Blueprint(), next(s for s in model.shards[""].values() if s.tensors)
    _add_shard(blueprint, LONE_FILE, Shard(first.file, model.tensors, first.metadata), targets)
    return blueprint


def lay_out_folder(
    model: Checkpoint,
    targets: Targets,
    configs: Mapping[str, Config],
    companions: Mapping[str, SourceFile],
) -> Blueprint:
    """A shard for each of the source's, each part's index and new config, and the companions."""
    blueprint = Blueprint()
    for part, found in model.shards.items():
        shards = [shard for shard in found.values() if shard.tensors]
        source_name = base_of(next(iter(found)))
        stem = part + next((s for s in LOADERS_STEMS if source_name.startswith(s)), "model")
        places: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            name = f"{stem}{f'-{number:05}-of-{len(shards):05}' if shards[1:] else ''}.safetensors"
            for tensor in _add_shard(blueprint, name, shard, targets, part):
                if places.setdefault(tensor, base_of(name)) != base_of(name):
                    raise _clash(tensor)
        if shards[1:]:
            total = sum(blueprint.slots[tensor.name].nbytes for tensor in model.tensors_of(part))
            index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(places.items()))}
            blueprint.files[stem + INDEX_SUFFIX] = _json_file(index)
        if part in configs:
            blueprint.files[part + CONFIG] = config_file(configs[part])
    blueprint.copies = {
        name: companions[name] for name in companions if name not in blueprint.files
    }
    blueprint.reason_not_to_replace = partial(
        reason_not_to_replace, blueprint.names or (), ".safetensors"
    )
    return blueprint


def reason_not_to_replace(names: Collection[str], suffix: str, folder: Path) -> str | None:
    """A folder is replaced whole, so a slip of the keys must not cost a folder of other work."""
    expected = {*names, *(parent.as_posix() for name in names for parent in Path(name).parents)}
    has_files = has_weights = False
    for entry in folder.rglob("*"):
        name, is_file = entry.relative_to(folder).as_posix(), not entry.is_dir()
        if is_file and (is_litter(name) or name == ".gitattributes"):
            continue
        is_own = (is_written_name(name) and suffix in name) or is_companion(name)
        if not (name in expected or (is_file and is_own)):
            return (
                f"{name}, which is not a file that nqk writes" if is_file else f"the folder {name}"
            )
        has_files, has_weights = True, has_weights or entry.suffix == suffix
    return "files, but no checkpoint" if has_files and not has_weights else None


def config_file(config: Config) -> tuple[bytes, int]:
    """A config.json without the local path that transformers once saved, and sets on loading."""
    is_local = re.match(r"[/~.\\]|\w:", str(config.get("_name_or_path")))
    return _json_file({k: v for k, v in config.items() if not (is_local and k == "_name_or_path")})


def _json_file(content: object) -> tuple[bytes, int]:
    return f"{json.dumps(content, indent=2)}\n".encode(), 0


def _clash(name: str) -> CheckpointError:
    return CheckpointError(
        f"the model already has a tensor {name}; if it is quantized, {USE_THE_ORIGINAL}"
    )


def _entries(tensor: StoredTensor, name: str, storage: Storage | None) -> Iterator[Entry]:
    if storage is None:
        yield Entry(name, tensor.type, tensor.shape)
    elif storage.is_cast:
        yield Entry(name, TYPE_OF_DTYPE[storage.format.name], tensor.shape)
    else:
        yield from compressed.entries(name, tensor.shape, storage)


def _add_shard(
    blueprint: Blueprint, file: str, shard: Shard, targets: Targets, part: str = ""
) -> list[str]:
    """Returns the names in the new file's header."""
    entries = {
        t.name: list(_entries(t, t.name.removeprefix(part), targets.get(t.name)))
        for t in shard.tensors
    }
    # transformers refuses metadata that names no framework.
    metadata = {"format": "pt", **shard.metadata}
    head, ranges = make_header([entry for some in entries.values() for entry in some], metadata)
    blueprint.files[file] = head, sum(map(len, ranges.values()))
    for tensor in shard.tensors:
        own = tuple(ranges[entry.name] for entry in entries[tensor.name])
        storage = targets.get(tensor.name)
        if storage is None or storage.is_cast:
            slot = Slot(file, str(storage or tensor.type.label), own)
        else:
            slot = Slot(file, str(storage), own, partial(compressed.split, tensor.shape, storage))
        blueprint.slots[tensor.name] = slot
    return list(ranges)


def make_header(
    entries: Sequence[Entry], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, range]]:
    """A file's first bytes, and where in the file each tensor lies."""
    header: dict[str, Any] = {"__metadata__": dict(sorted(metadata.items()))}
    offsets, end = {}, 0
    # The widest elements come first, so that every tensor is aligned with no gaps.
    for entry in sorted(entries, key=lambda e: -(e.nbytes // (math.prod(e.shape) or 1))):
        if entry.name in offsets:
            raise _clash(entry.name)
        offsets[entry.name] = span = end, end + entry.nbytes
        header[entry.name] = {"dtype": entry.type.name, "shape": entry.shape, "data_offsets": span}
        end += entry.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    head = len(text).to_bytes(LENGTH_BYTES, "little") + text
    return head, {name: range(len(head) + a, len(head) + b) for name, (a, b) in offsets.items()}
