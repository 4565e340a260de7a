"""Reads the small files beside a checkpoint's weights, and remembers which were read."""

import json
from typing import Any

from nqk._files.errors import CheckpointError
from nqk._files.folders import Folder
from nqk._files.reading import LFS_POINTER, SourceFile, read_json, refuse_lookalike


class SideFiles:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.read: dict[str, SourceFile] = {}

    def _fetch(self, name: str) -> SourceFile:
        return self.read.setdefault(name, self.folder.fetch(name))

    def has(self, name: str) -> bool:
        """A dead link counts, so that reading it says what is wrong."""
        return self.folder.has(name) or (self.folder.path / name).is_symlink()

    def json(self, name: str, kind: type = dict) -> Any:
        """Empty if there is no such file."""
        value = read_json(self._fetch(name)) if self.has(name) else kind()
        if not isinstance(value, kind):
            what = "object" if kind is dict else "array"
            raise CheckpointError(f"{self.folder.describe(name)} does not hold a JSON {what}")
        return value

    def data(self, name: str) -> bytes:
        with (source := self._fetch(name)).open() as file:
            content = file.read()
        if content.startswith(LFS_POINTER):
            refuse_lookalike(source.path, content)
        return content

    def text(self, name: str) -> str:
        content = self.data(name)
        try:
            return content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            raise CheckpointError(
                f"{self.folder.describe(name)} is not {error.encoding.upper()} at byte"
                f" {error.start:,}; save it as UTF-8"
            ) from None
