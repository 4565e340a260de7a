"""A folder of a model's files, on a disk here. `hub.py` gives the hub's the same methods."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from nqk._errors import CheckpointError
from nqk._model.reading import SourceFile

_HASH = re.compile(r"[0-9a-f]{30}")
"""The hub's cache, git-annex and DVC name a file by its hash, and link to it."""


class Folder:
    """Names are paths within it, with forward slashes."""

    notes: Sequence[str] = ()
    """What the user should know of where its files came from."""
    keeps_downloads = True

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def model_name(self) -> str:
        """On the hub and in its cache, that is `owner/model`. Elsewhere it is the folder's name."""
        place = Path(os.path.realpath(self.path))
        cached = re.search(r"/models--([^/]+)/snapshots/[^/]+$", place.as_posix())
        return cached[1].replace("--", "/") if cached else place.name

    def describe(self, name: str = "") -> str:
        """How a message names the folder, or something in it."""
        return str(self.path / name)

    def advice(self, name: str) -> str:
        """How to choose one of several files or subfolders."""
        return f"name one, such as {self.describe(name)}"

    def entries(self, inner: str = "") -> list[str]:
        """The names in the folder, or in an `inner` one. Those of folders end in a slash."""
        here = self.path / inner
        around = {Path(os.path.realpath(place)) for place in (here, *here.absolute().parents)}
        # A link back to a folder around it would never end, so it counts as a dead one.
        return sorted(
            inner + path.name + "/" * (path.is_dir() and path.resolve() not in around)
            for path in here.iterdir()
        )

    def has(self, name: str) -> bool:
        """Whether there is a plain file of that name."""
        return os.path.isfile(self.path / name)  # noqa: PTH113 (Path's raises on a long name)

    def file(self, name: str) -> SourceFile:
        """The file, wherever it is."""
        return SourceFile.at(self.path / name)

    def stray_link(self, name: str, *, may_leave: bool = True) -> Path | None:
        """Where the name leads, if that is a file of another kind, which may be private.

        A file outside the folder must have the link's name in its own, and counts only `may_leave`.
        """
        top, real = (Path(os.path.realpath(path)) for path in (self.path, self.path / name))
        if real == top / name or _HASH.search(real.name):
            return None
        is_hidden = any(part.startswith(".") for part in {*real.parts} - {*top.parts, ".cache"})
        is_placed = real.is_relative_to(top) or (may_leave and Path(name).stem in real.name)
        is_alike = real.suffix == Path(name).suffix or real.stem == Path(name).stem
        return None if is_placed and is_alike and not is_hidden else real

    def fetch(self, name: str) -> SourceFile:
        """The file, ready to be read. Its content may go into an output."""
        source = self.file(name)
        if real := self.stray_link(name):
            raise CheckpointError(
                f"{source.path} is a link to {real}, which may be private; if it is the model's"
                " own, put a copy in the link's place"
            )
        return source

    def download(self, names: Iterable[str], shards: Iterable[str] = ()) -> bool:
        """Makes the files readable. Returns False if they were never anywhere but here.

        `shards` are further files, of weights, which need not all be here at once.
        """
        return False

    def remote_header(self, name: str) -> Any:
        """The header of a safetensors file that is not here yet, as the hub's client parses it."""
        raise NotImplementedError


def is_within_folder(name: str) -> bool:
    """Whether a relative name stays in its folder. Links are not followed: the hub uses them."""
    spelled = PureWindowsPath(name)
    return not spelled.anchor and ".." not in spelled.parts
