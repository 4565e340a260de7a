"""The files that go with a checkpoint's weights, and those that are left behind.

People publish the output, so a file goes only if a loader or the model's card needs it.
"""

import os
import posixpath
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from nqk._containers.safetensors import names
from nqk._containers.safetensors.names import base_of
from nqk._containers.safetensors.needed import code_files, model_folders, pictures
from nqk._model.folders import Folder
from nqk._model.reading import LFS_POINTER, SourceFile, refuse_lookalike

_SPARE = "as other copies of the weights, or a trainer's state"
_UNNEEDED = "since no loader or model card needs them"
_DEAD = "as dead links"
_STRAY = "as links that lead out of the folder, or to a file of another kind"
_ORPHAN = "since the source lacks the adapter's weights"
_IN_TOKENIZER = ("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model")
"""Beside a tokenizer.json, a model loads without these."""
_MOST_ALIKE, _MOST_NAMED = 20, 200


@dataclass
class Companions:
    files: dict[str, SourceFile] = field(default_factory=dict)
    left_out: dict[str, list[str]] = field(default_factory=dict)
    """Names, by the reason. A folder that gives nothing is one name."""

    @property
    def names(self) -> list[str]:
        """Every companion file's name, for a message."""
        return _compact([*self.files, *(name for left in self.left_out.values() for name in left)])

    def notes(self) -> Iterator[str]:
        """Says what an output with these files lacks."""
        for reason, left in self.left_out.items():
            yield f"Left out, {reason}: {', '.join(_compact(left))}."
        if weights := list(filter(names.is_weights, self.files)):
            yield f"Copied unchanged: {', '.join(weights)}."


def _compact(found: Iterable[str]) -> list[str]:
    """Many files of one kind in one folder become a pattern and a count."""
    kinds: dict[str, list[str]] = {}
    for name in sorted(found):
        ending = "/" if name.endswith("/") else PurePosixPath(name).suffix
        pattern = posixpath.join(posixpath.dirname(name.removesuffix("/")), f"*{ending}")
        kinds.setdefault(pattern, []).append(name)
    listed = []
    for pattern, alike in kinds.items():
        listed += [f"{pattern} ({len(alike):,})"] if len(alike) > _MOST_ALIKE else alike
    more = [f"and {len(listed) - _MOST_NAMED:,} more"] * (len(listed) > _MOST_NAMED)
    return sorted(listed)[:_MOST_NAMED] + more


def find_companions(
    folder: Folder,
    own: Collection[str],
    parts: Collection[str],
    named: str | None,
    destination: str | None,
    *,
    card: bool = True,
) -> Companions:
    """Sorts all files but the checkpoint's `own`. `parts` and `named` are as in `Checkpoint`.

    Without `card`, only what loaders need goes.
    """
    found = Companions()
    if named and not any(map(folder.has, (names.CONFIG, names.ADAPTER_CONFIG))):
        return found  # A lone file's neighbours are not its own, unless a config says so.
    skipped = destination and os.path.realpath(destination)
    inners = {*model_folders(folder, parts), *names.LOADERS_FOLDERS}
    walked = _walk(folder, {f"{inner}_" for inner in inners})
    present = [name for inner, entries in walked if inner in inners for name in entries]
    for_loaders = set(filter(names.is_for_loaders, present))
    for_loaders |= code_files(folder, present)
    for_card = {*filter(names.is_for_card, present), *pictures(folder)} if card else set()
    wanted = for_loaders | for_card

    def reason_to_leave(name: str, inner: str, neighbours: list[str]) -> str | None:
        if names.is_weights(name) and names.is_spare(name, neighbours, beside_model=inner in parts):
            return _SPARE
        if name not in wanted:
            return _UNNEEDED
        is_repeated = base_of(name) in _IN_TOKENIZER and folder.has(f"{inner}tokenizer.json")
        if is_repeated or name not in for_loaders:
            is_stray = folder.stray_link(name, may_leave=is_repeated)
            return _DEAD if not folder.has(name) else _STRAY if is_stray else None
        if base_of(name) == names.ADAPTER_CONFIG:
            has_weights = any(base_of(n).startswith(names.ADAPTER_STEM) for n in neighbours)
            return None if has_weights else _ORPHAN
        return None

    for inner, neighbours in _walk(folder, wanted, skipped):
        for name in (name for name in neighbours if name not in own):
            if reason := reason_to_leave(name, inner, neighbours):
                found.left_out.setdefault(reason, []).append(name)
            else:
                found.files[name] = _checked(folder, name, is_vital=name in for_loaders)
    return found


def _walk(
    folder: Folder, wanted: Collection[str], skipped: str | None = None
) -> Iterator[tuple[str, list[str]]]:
    """Each folder on the way to the wanted files, with those entries that lead to no other."""
    ways = {f"{parent}/" for name in wanted for parent in PurePosixPath(name).parents}
    for inner in (waiting := [""]):
        entries = [n for n in folder.entries(inner) if os.path.realpath(folder.path / n) != skipped]
        waiting += [name for name in entries if name in ways]
        yield inner, [name for name in entries if name not in ways]


def _checked(folder: Folder, name: str, *, is_vital: bool) -> SourceFile:
    """Refuses a stray link or a Git LFS pointer in the place of a file that a loader reads."""
    if (source := folder.file(name)).location and is_vital:
        with folder.fetch(name).open() as file:
            if (head := file.read(64)).startswith(LFS_POINTER):
                refuse_lookalike(source.path, head)
    return source
