"""The files that go with a checkpoint's weights, and those that are left behind."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from nqk._files.folders import Folder
from nqk._files.reading import LFS_POINTER, SourceFile, read_json, refuse_lookalike
from nqk._files.safetensors import names
from nqk._files.safetensors.names import base_of

_SPARE = "as other copies of the weights, or a trainer's state"
_HIDDEN = "as the own files of a tool or a desktop"
_DEAD = "as dead links"
_ORPHAN = "since the source lacks the adapter's weights"
_UNKNOWN = "since the source is a file and not its folder"
_ADDITION = re.compile("lora|embed|adapter", re.IGNORECASE)


@dataclass
class Companions:
    files: dict[str, SourceFile] = field(default_factory=dict)
    left_out: dict[str, list[str]] = field(default_factory=dict)
    """Names, by the reason."""
    offline_cause: str | None = None

    @property
    def names(self) -> list[str]:
        return sorted([*self.files, *(name for left in self.left_out.values() for name in left)])

    def notes(self) -> Iterator[str]:
        """Says what an output with these files lacks, or may lack."""
        for reason, left in self.left_out.items():
            yield f"Left out, {reason}: {', '.join(left)}."
        if weights := list(filter(names.is_weights, self.files)):
            yield f"Copied unchanged: {', '.join(weights)}."
        if self.offline_cause:
            advice = " It has no tokenizer; if the model has one, run this again online."
            yield (
                f"The hub did not answer ({self.offline_cause}), so of the model's other files the"
                f" output has only those in its cache: {', '.join(self.files) or 'none'}."
                f"{'' if any(names.is_vocabulary(base_of(n)) for n in self.files) else advice}"
            )


def find_companions(
    folder: Folder,
    own: Collection[str],
    parts: Collection[str],
    named: str | None,
    destination: str | None,
) -> Companions:
    """Sorts all files but the checkpoint's `own`. `parts` and `named` are as in `Checkpoint`."""
    found = Companions(offline_cause=folder.offline_cause)
    if named and not any(map(folder.has, (names.CONFIG, names.ADAPTER_CONFIG))):
        return found  # A lone file's neighbours are not its own, unless a config says so.
    modules = _module_folders(folder) if named else set()
    skipped = destination and os.path.realpath(destination)

    def reason_to_leave(name: str, inner: str, neighbours: list[str]) -> str | None:
        is_folder = name.endswith("/")
        if names.is_litter(name) or (is_folder and base_of(name).startswith((".", "__pycache__"))):
            return _HIDDEN
        if names.is_weights(name):
            is_whole_pipeline = not inner and "" not in parts and not _ADDITION.search(name)
            if is_whole_pipeline or names.is_spare(name, neighbours, beside_model=inner in parts):
                return _SPARE
        is_vital = names.is_weights(name) or base_of(name) == names.CONFIG
        if not (is_folder or folder.has(name) or (is_vital and not named)):
            return _DEAD
        has_adapter = any(base_of(other).startswith(names.ADAPTER_STEM) for other in neighbours)
        if base_of(name) == names.ADAPTER_CONFIG and not has_adapter:
            return _ORPHAN
        is_known = inner or names.is_companion(name) or name in modules
        return None if is_known or not named else _UNKNOWN

    def sort(inner: str) -> None:
        for name in (neighbours := folder.entries(inner)):
            if name in own or os.path.realpath(folder.path / name) == skipped:
                continue
            if reason := reason_to_leave(name, inner, neighbours):
                found.left_out.setdefault(reason, []).append(name)
            elif name.endswith("/"):
                sort(name)
            else:
                found.files[name] = _checked(folder.file(name), name)

    sort("")
    return found


def _module_folders(folder: Folder) -> set[str]:
    """The subfolders that a sentence model's list of modules names."""
    listed = folder.has(names.SENTENCE_MODULES) and read_json(folder.fetch(names.SENTENCE_MODULES))
    modules = listed if isinstance(listed, list) else []
    return {f"{module.get('path')}/" for module in modules if isinstance(module, dict)}


def _checked(source: SourceFile, name: str) -> SourceFile:
    """Refuses a Git LFS pointer in the place of a file that a loader reads."""
    is_needed = names.is_companion(base_of(name)) or names.is_weights(name)
    if source.location and is_needed:
        with source.open() as file:
            if (head := file.read(64)).startswith(LFS_POINTER):
                refuse_lookalike(source.path, head)
    return source
