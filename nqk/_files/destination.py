"""Where output may go: never over the source, and over anything else only when forced."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from nqk._files.errors import CheckpointError
from nqk._files.safetensors.names import is_companion, is_litter, is_written_name


def check_destination(
    destination: Path,
    sources: Collection[Path],
    *,
    force: bool,
    names: Collection[str] | None = None,
    shards: Sequence[str] = (),
) -> Path:
    """The path to write, with links followed.

    `sources` are all the files and folders that are read. `names` are those of the files that a
    folder will hold, or None for a file. `shards` are the names of files to write in its place.
    """
    if shards:
        for name in shards:
            check_destination(destination.with_name(name), sources, force=force)
        return destination.parent.resolve() / destination.name
    folder = names is not None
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
    if names is not None:
        _check_replaceable(destination, target, names)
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


def _check_replaceable(destination: Path, target: Path, names: Collection[str]) -> None:
    """A folder is replaced whole, so a slip of the keys must not cost a folder of other work."""
    if _same(target, Path.cwd()):
        raise CheckpointError(f"{destination} is the current folder; name a new folder")
    expected = {*names, *(parent.as_posix() for name in names for parent in Path(name).parents)}
    has_files = has_weights = False
    for entry in target.rglob("*"):
        name, is_file = entry.relative_to(target).as_posix(), not entry.is_dir()
        if is_file and is_litter(name):
            continue
        if not (name in expected or (is_file and (is_written_name(name) or is_companion(name)))):
            cause = (
                f"{name}, which is not a file that nqk writes" if is_file else f"the folder {name}"
            )
            break
        has_files, has_weights = True, has_weights or entry.suffix == ".safetensors"
    else:
        if has_weights or not has_files:
            return
        cause = "files, but no checkpoint"
    raise CheckpointError(
        f"{destination} exists and holds {cause}, so not even --force replaces it;"
        " name a new folder"
    )
