"""A folder of a model's files, on a disk here. `hub.py` gives the hub's the same methods."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from nqk._files.reading import SourceFile
from nqk._files.safetensors.header import Shard, read_shard


class Folder:
    """Names are paths within it, with forward slashes."""

    def __init__(self, path: Path, offline_cause: str | None = None) -> None:
        self.path = path
        self.offline_cause = offline_cause
        """Why the hub did not serve, if this holds only what earlier downloads asked for."""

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

    def fetch(self, name: str) -> SourceFile:
        """The file, ready to be read."""
        return self.file(name)

    def download(self, names: Iterable[str]) -> bool:
        """Fetches the files. Returns False if they were never anywhere but here."""
        return False

    def shard(self, name: str) -> Shard:
        """A safetensors file's header, for which no weight is fetched."""
        return read_shard(self.file(name))
