"""Where output may go: never over the source, and over anything else only when forced."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from itertools import combinations
from pathlib import Path

from nqk._containers.safetensors.names import is_companion, is_litter, is_written_name
from nqk._errors import CheckpointError, OptionError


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
    paths = [destination.with_name(name) for name in shards] or [destination]
    target, *_ = [_check_one(path, sources, force=force, names=names) for path in paths]
    if names is None and not force:
        for old in earlier_files(destination, sources, is_split=bool(shards)):
            raise CheckpointError(f"{old} exists; pass --force (force=True) to replace it")
    return destination.parent.resolve() / destination.name if shards else target


def earlier_files(destination: Path, sources: Collection[Path], *, is_split: bool) -> list[Path]:
    """What another run for this destination left, whole or in shards. No source is among them."""
    is_onnx = destination.suffix.lower() == ".onnx" and destination.exists()
    own = [destination.name, *[f"{destination.name}.data"] * is_onnx]
    shard = re.compile(_shard_pattern(destination))
    is_gguf = is_split or destination.suffix.lower() == ".gguf"
    beside = destination.parent.glob("*.gguf") if is_gguf else ()
    shards = (path for path in beside if shard.fullmatch(path.name))
    found = [*(destination.parent / name for name in own), *sorted(shards)]
    return [
        path for path in found if path.is_file() and not any(_same(path, one) for one in sources)
    ]


def _shard_pattern(destination: Path) -> str:
    stem = re.sub(r"(?i)\.gguf$", "", destination.name)
    return rf"{re.escape(stem)}-\d{{5}}-of-\d{{5}}\.gguf"


def check_apart(destination: Path, others: Sequence[Path]) -> None:
    """Refuses two of a run's paths that are one file, or of which one lies in the other.

    The destination stands for its shards and its calibration's folder too.
    """
    real = {path: Path(os.path.realpath(path)) for path in (destination, *others)}
    for one, other in combinations((destination, *others), 2):
        first, second = real[one], real[other]
        if first.is_relative_to(second) or second.is_relative_to(first) or _same(first, second):
            raise OptionError(f"{other} is named twice; give each file its own name")
    store = rf"{re.escape(real[destination].name[:40])}\.\w{{12}}\.calibration"
    taken = re.compile(f"{_shard_pattern(destination)}|{store}")
    homes = Path(os.path.realpath(destination.parent)), real[destination].parent
    for path in others:
        places = Path(os.path.realpath(path.parent), path.name), real[path], *real[path].parents
        if any(place.parent in homes and taken.fullmatch(place.name) for place in places):
            raise OptionError(f"{path} has a name that {destination} may need; give it another")


def check_sources(destination: Path, sources: Iterable[Path]) -> None:
    """Refuses a path that is one of the sources, lies inside one or holds one."""
    target = Path(os.path.realpath(destination))
    around = {_identity(place) for place in (target, *target.parents)} - {None}
    holds = cache(lambda folder: _is_within(folder.resolve(), target))  # Sources share folders.
    for source in sources:
        real = Path(os.path.realpath(source))
        if _identity(real) in around:
            relation = "is" if _same(target, real) else "lies inside"
            raise CheckpointError(f"{destination} {relation} the source, {source}; write elsewhere")
        # A link to the source is as much a part of it as the file that it points to.
        if holds(real.parent) or holds(source.absolute().parent):
            raise CheckpointError(f"{destination} holds the source, {source}; write elsewhere")


def _check_one(
    destination: Path,
    sources: Collection[Path],
    *,
    force: bool,
    names: Collection[str] | None = None,
) -> Path:
    check_sources(destination, sources)
    folder, target = names is not None, Path(os.path.realpath(destination))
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


def _identity(path: Path) -> object:
    """It sees through hard links, bind mounts and letter case. None if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return None
    # Some of Windows' network disks give every file the number 0.
    return (status.st_dev, status.st_ino) if status.st_ino else path


def _same(one: Path, other: Path) -> bool:
    return (identity := _identity(one)) is not None and identity == _identity(other)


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
        if is_file and (is_litter(name) or name == ".gitattributes"):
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
