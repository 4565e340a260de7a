"""Files that must stay as they are while they are read, and those that are not what they seem."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

from nqk._errors import FETCH_AGAIN, NO_SUCH_FILE, CheckpointError, limit_error

LARGEST_JSON = 100_000_000  # the safetensors library's limit on a header
MOST_JSON_VALUES = 5_000_000  # The largest tokenizers have about half as many.
DEEPEST_JSON = 100
LFS_POINTER = b"version https://git-lfs"
_PICKLE_ADVICE = "nqk reads one only if its name ends in .bin, .pt or .pth"

_LOOKALIKES = {
    LFS_POINTER: "is a Git LFS pointer, not the data; run `git lfs pull`",
    rb"PK\x03\x04": f"is a zip archive, such as a PyTorch pickle checkpoint; {_PICKLE_ADVICE}",
    rb"\x80[\x02-\x05]": f"is a pickle checkpoint; {_PICKLE_ADVICE}",
    b"GGUF": "is a GGUF file; nqk reads safetensors",
    b"<!DOCTYPE|<!doctype|<html": "is a web page, not the data; download it again",
}


@dataclass(frozen=True)
class SourceFile:
    """A file as it was when a run first saw it. Workers on other machines check it too."""

    path: Path
    """As the user knows it."""
    size: int
    location: Path | None = None
    """The absolute path, or None while the file is still on the hub."""
    times: tuple[int, int] = (0, 0)
    """Of its last write, and of its last change of any kind, such as a rename."""

    @classmethod
    def at(cls, path: Path) -> Self:
        if not path.is_file():  # Opening a pipe would wait for ever.
            if path.exists():
                raise CheckpointError(f"{path} is not a plain file; name a file in its place")
            if path.is_symlink():
                raise CheckpointError(f"{path} is a dead link; put the file in its place")
            raise CheckpointError(f"{path}: {NO_SUCH_FILE}")
        status = path.stat()
        return cls(path, status.st_size, path.absolute(), _times(status))

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Raises if the file has changed, whether before the block or during it."""
        assert self.location is not None, f"{self.path} was not downloaded"
        with self.location.open("rb") as file:
            self._check_unchanged()
            yield file
            self._check_unchanged()

    def _check_unchanged(self) -> None:
        # By path, since Windows gives an open file another kind of ctime.
        status = Path(str(self.location)).stat()
        if (status.st_size, _times(status)) != (self.size, self.times):
            raise self.changed()

    def changed(self) -> CheckpointError:
        return CheckpointError(
            f"{self.path} was changed, replaced or truncated during the run; run this again"
        )


def _times(status: os.stat_result) -> tuple[int, int]:
    return status.st_mtime_ns, status.st_ctime_ns


def refuse_lookalike(path: Path, head: bytes) -> None:
    """Raises if `head`, the start of a file that did not parse, shows what the file really is."""
    if not head:
        raise CheckpointError(f"{path} is empty; {FETCH_AGAIN}")
    for signature, cause in _LOOKALIKES.items():
        if re.match(signature, head):
            raise CheckpointError(f"{path} {cause}")


def read_bytes(source: SourceFile, limit: int = LARGEST_JSON) -> bytes:
    """The whole file, which may have `limit` bytes."""
    if source.size > limit:
        raise limit_error(f"{source.path} is over the limit of {limit:,} bytes")
    with source.open() as file:
        return file.read()


def read_text_file(path: Path) -> str:
    """A small file of UTF-8 or UTF-16 text, which may be a pipe."""
    with path.open("rb") as file:
        if len(content := file.read(LARGEST_JSON + 1)) > LARGEST_JSON:
            raise limit_error(f"{path} is over the limit of {LARGEST_JSON:,} bytes")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise CheckpointError(
            f"{path} is not UTF-8 or UTF-16 text: {error}; save it as UTF-8"
        ) from None


def read_json(source: SourceFile) -> Any:
    """The file's value. It may be UTF-8 or UTF-16, with or without a byte-order mark."""
    return parse_json(read_bytes(source), source.path)


def check_json_size(content: bytes, path: Path, limit: int = MOST_JSON_VALUES) -> None:
    """Before it is parsed, since a value of two bytes takes dozens in memory."""
    if sum(map(content.count, b",[{")) > limit:
        raise limit_error(f"{path} has over {limit:,} JSON values, the limit")


def parse_json(content: bytes, path: Path) -> Any:
    check_json_size(content, path)
    too_deep = limit_error(f"{path} nests its JSON over {DEEPEST_JSON} deep, the limit")
    try:
        level = [value := json.loads(content)]
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        refuse_lookalike(path, content)
        raise CheckpointError(
            f"{path} is not valid JSON: {error}; mend it, or {FETCH_AGAIN}"
        ) from None
    for _ in range(DEEPEST_JSON + 1):
        nested = [item for item in level if isinstance(item, (dict, list))]
        if not nested:
            return value
        level = [x for item in nested for x in (item.values() if isinstance(item, dict) else item)]
    raise too_deep
