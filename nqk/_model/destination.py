"""Where output may go: never over the source, and over anything else only when forced."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from itertools import combinations
from pathlib import Path

from nqk._errors import CheckpointError, OptionError, keyword
from nqk._model.blueprint import Blueprint


def check_destination(
    destination: Path, sources: Collection[Path], blueprint: Blueprint | None = None, *, force: bool
) -> Path:
    """Returns the path to write, with links followed.

    `sources` are all the files and folders that are read. With no blueprint, the output is a file.
    """
    shards = blueprint.shards if blueprint else []
    for path in [destination.with_name(name) for name in shards] or [destination]:
        check_sources(path, sources)
        if os.path.lexists(target := Path(os.path.realpath(path))):
            _check_replaceable(path, target, blueprint, force=force)
    for old in () if force else earlier_files(destination, sources, blueprint):
        raise _exists(old)
    return destination.parent.resolve() / destination.name if shards else target


def _exists(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} exists; pass {keyword('force', True)} to replace it")


def earlier_files(
    destination: Path, sources: Collection[Path], blueprint: Blueprint | None
) -> list[Path]:
    """What another run for this destination left, whole or in shards. No source is among them."""
    pattern = blueprint and blueprint.siblings
    beside = (
        [p for p in destination.parent.glob("*") if re.fullmatch(pattern, p.name)]
        if pattern
        else []
    )
    found = (path for path in (destination, *sorted(beside)) if path.is_file())
    return [path for path in found if not any(_same(path, source) for source in sources)]


def check_apart(destination: Path, others: Sequence[Path], siblings: str) -> None:
    """Refuses two of a run's outputs that are one file, or of which one lies in the other.

    `siblings` matches the names beside the destination that it may need, such as its shards'.
    """
    real = {path: Path(os.path.realpath(path)) for path in (destination, *others)}
    for one, other in combinations((destination, *others), 2):
        first, second = real[one], real[other]
        if first.is_relative_to(second) or second.is_relative_to(first) or _same(first, second):
            raise OptionError(f"{other} is named twice; give each file its own name")
    homes = Path(os.path.realpath(destination.parent)), real[destination].parent
    for path in others:
        places = Path(os.path.realpath(path.parent), path.name), real[path], *real[path].parents
        if any(p.name and p.parent in homes and re.fullmatch(siblings, p.name) for p in places):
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


def _check_replaceable(
    path: Path, target: Path, blueprint: Blueprint | None, *, force: bool
) -> None:
    is_folder = blueprint is not None and blueprint.names is not None
    if not (target.is_dir() if is_folder else target.is_file()):
        kind = "folder" if is_folder else "plain file"
        raise CheckpointError(
            f"{path} exists, and is not a {kind} as the output will be; choose another name"
        )
    if _same(target, Path.cwd()):
        raise CheckpointError(f"{path} is the current folder; name a new folder")
    if is_folder and blueprint and (cause := blueprint.reason_not_to_replace(target)):
        raise CheckpointError(
            f"{path} exists and holds {cause}, so not even {keyword('force')} replaces it;"
            " name a new folder"
        )
    if not force:
        raise _exists(path)


def _identity(path: Path) -> object:
    """Identifies a file across hard links, bind mounts and letter case. None if it is absent."""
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
