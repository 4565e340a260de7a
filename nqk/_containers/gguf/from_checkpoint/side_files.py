"""Reads the small files beside a checkpoint's weights, and remembers which were read."""

import json
import re
from dataclasses import dataclass
from typing import Any

from nqk._errors import CheckpointError, damage_error
from nqk._model.folders import Folder
from nqk._model.reading import LFS_POINTER, SourceFile, read_bytes, read_json, refuse_lookalike

_KINDS = {dict: "object", list: "array", str: "string", int: "integer", float: "number"}
_KINDS |= {bool: "boolean", type(None): "null"}


@dataclass(frozen=True)
class Values:
    """The shape of a JSON object whose values all have one shape."""

    shape: Any


def check_shape(value: Any, shape: Any, place: str = "") -> None:
    """Raises ValueError, naming the place, for a JSON value of the wrong type.

    A shape is a type, a tuple of choices, `[shape]` for an array, `Values(shape)`, or a dict of
    fields. A field whose name ends in "?" may be missing or null.
    """
    choices = {
        c if isinstance(c, type) else list if isinstance(c, list) else dict: c
        for c in (shape if isinstance(shape, tuple) else (shape,))
    }
    if (shape := choices.get(type(value))) is None:
        wanted = " or ".join(map(_KINDS.__getitem__, choices))
        where = place.removeprefix(".") or "it"
        raise ValueError(f"{where} does not hold a JSON {wanted}, but {_KINDS[type(value)]}")
    if isinstance(shape, dict):
        for field, inner in shape.items():
            name = field.removesuffix("?")
            if name == field and name not in value:
                raise ValueError(f"{f'{place}.{name}'.removeprefix('.')} is missing")
            if name == field or value.get(name) is not None:
                check_shape(value[name], inner, f"{place}.{name}")
    elif not isinstance(shape, type):
        inner = shape[0] if isinstance(shape, list) else shape.shape
        for key, element in enumerate(value) if isinstance(value, list) else value.items():
            if type(element) is not inner:
                check_shape(element, inner, f"{place}[{key!r:.80}]")


class SideFiles:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.read: dict[str, SourceFile] = {}

    def _fetch(self, name: str) -> SourceFile:
        return self.read.setdefault(name, self.folder.fetch(name))

    def has(self, name: str) -> bool:
        """A dead link counts, so that reading it says what is wrong."""
        return self.folder.has(name) or (self.folder.path / name).is_symlink()

    def error(self, name: str, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.folder.describe(name)} {cause}")

    def damaged(self, name: str, cause: str) -> CheckpointError:
        return damage_error(f"{self.folder.describe(name)} is damaged: {cause}")

    def json(self, name: str, shape: Any = dict) -> Any:
        """Empty if there is no such file. `shape` is as in `check_shape`."""
        if not self.has(name):
            return [] if shape is list else {}
        value = read_json(self._fetch(name))
        try:
            check_shape(value, shape)
        except ValueError as error:
            raise self.damaged(name, str(error)) from None
        return value

    def data(self, name: str) -> bytes:
        content = read_bytes(source := self._fetch(name))
        if content.startswith(LFS_POINTER):
            refuse_lookalike(source.path, content)
        return content

    def text(self, name: str) -> str:
        content = self.data(name)
        try:
            return re.sub("\r\n?", "\n", content.decode(json.detect_encoding(content)))
        except UnicodeDecodeError as error:
            cause = f"is not {error.encoding.upper()} at byte {error.start:,}; save it as UTF-8"
            raise self.error(name, cause) from None
