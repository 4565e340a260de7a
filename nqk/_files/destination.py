"""Where output may go: never over the source, and over anything else only when forced."""

import os
from collections.abc import Iterable
from pathlib import Path

from nqk._files.companions import is_companion
from nqk._files.errors import CheckpointError
from nqk._files.shards import is_written_name

_DESKTOP_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")


def check_destination(
    destination: Path, sources: Iterable[Path], *, force: bool, folder: bool = False
) -> Path:
    """The path to write, with links followed. `sources` are all the files and folders read."""
    target = Path(os.path.realpath(destination))
    for source in sources:
        real = Path(os.path.realpath(source))
        if _is_within(target, real):
            relation = "is" if _same(target, real) else "lies inside"
            raise CheckpointError(f"{destination} {relation} the source, {source}; write elsewhere")
        # A link to the source is as much a part of it as the file that it points to.
        if _is_within(real, target) or _is_within(source.absolute().parent.resolve(), target):
            raise CheckpointError(f"{destination} holds the source, {source}; write elsewhere")
    if not os.path.lexists(target):
        return target
    if not (target.is_dir() if folder else target.is_file()):
        kind = "folder" if folder else "plain file"
        raise CheckpointError(f"{destination} exists, and is not a {kind} as the output will be")
    if folder:
        _check_replaceable(destination, target)
    if not force:
        raise CheckpointError(f"{destination} exists; pass --force (force=True) to replace it")
    return target


def is_spelled_as_folder(name: str) -> bool:
    """A Path forgets the slash at its end."""
    return name.endswith(("/", os.sep))


def _same(one: Path, other: Path) -> bool:
    """By identity, which sees through hard links, bind mounts and letter case."""
    try:
        first, second = one.stat(), other.stat()
    except OSError:
        return False
    if not first.st_ino:  # Some of Windows' network disks give every file this identity.
        return one == other
    return os.path.samestat(first, second)


def _is_within(inner: Path, outer: Path) -> bool:
    return any(_same(place, outer) for place in (inner, *inner.parents))


def _is_litter(path: Path) -> bool:
    """On a foreign disk, macOS keeps each file's attributes in a twin whose name starts "._"."""
    return path.name in _DESKTOP_LITTER or (path.name.startswith("._") and path.is_file())


def _check_replaceable(destination: Path, target: Path) -> None:
    """A folder is replaced whole, so a slip of the keys must not cost a folder of other work."""
    if _same(target, Path.cwd()):
        raise CheckpointError(f"{destination} is the current folder; name a new folder")
    entries = sorted(entry for entry in target.iterdir() if not _is_litter(entry))
    others = [e.name for e in entries if not (is_written_name(e.name) or is_companion(e.name))]
    if inner := [entry.name for entry in entries if entry.is_dir()]:
        cause = f"the folder {inner[0]}"
    elif entries and not any(entry.suffix == ".safetensors" for entry in entries):
        cause = "files, but no checkpoint"
    elif others:
        cause = f"{others[0]}, which is not a file that nqk writes"
    else:
        return
    raise CheckpointError(
        f"{destination} exists and holds {cause}, so not even --force replaces it;"
        " name a new folder"
    )
