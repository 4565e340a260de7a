"""Reads a binary file's fields, and never past its end or past a limit."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NoReturn

from nqk._errors import FETCH_AGAIN, CheckpointError, damage_error, limit_error
from nqk._model.reading import SourceFile

LONGEST_NAME = 65_535
_LENGTH_BYTES = 8


def to_text(data: bytes) -> str:
    """Decodes UTF-8 so that `to_bytes` restores even invalid bytes."""
    return data.decode("utf-8", "surrogateescape")


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


class Cursor:
    def __init__(self, source: SourceFile, file: BinaryIO, limit: int | None) -> None:
        self.source, self.path, self.size = source, source.path, source.size
        self._file, self.position = file, 0
        self._end = self.size if limit is None else min(self.size, limit)

    def refuse(self, cause: str) -> NoReturn:
        raise damage_error(f"{self.path} has a damaged header: {cause}")

    def require(self, nbytes: int, what: str) -> None:
        """Checked before any loop or allocation that a count from the file would size."""
        if self.position + nbytes > self.size:
            raise CheckpointError(
                f"{self.path} is truncated or damaged: its {self.size:,} bytes cannot hold {what};"
                f" {FETCH_AGAIN}"
            )
        if self.position + nbytes > self._end:
            raise limit_error(f"{self.path} has a header of over {self._end:,} bytes, the limit")

    def peek(self, nbytes: int) -> bytes:
        data = self._file.read(nbytes)
        self._file.seek(self.position)
        return data

    def take(self, nbytes: int, what: str) -> bytes:
        self.require(nbytes, what)
        data = self._file.read(nbytes)
        if len(data) != nbytes:
            raise self.source.changed()
        self.position += nbytes
        return data

    def skip(self, nbytes: int, what: str) -> None:
        self.require(nbytes, what)
        self.position = self._file.seek(self.position + nbytes)

    def taken_since(self, start: int) -> bytes:
        nbytes, self.position = self.position - start, self._file.seek(start)
        return self.take(nbytes, "its header")

    def fields(self, layout: str, what: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}"), what))

    def name(self, length_code: str, what: str) -> str:
        (length,) = self.fields(length_code, what)
        self.require(length, what)
        if length > LONGEST_NAME:
            self.refuse(f"{what} is {length:,} bytes long, and the limit is {LONGEST_NAME:,}")
        return to_text(self.take(length, what))

    def skip_strings(self, count: int, what: str) -> None:
        """The one hot loop: a vocabulary has hundreds of thousands."""
        self.require(count * _LENGTH_BYTES, what)
        read, position, end = self._file.read, self.position, self._end
        for _ in range(count):
            length = int.from_bytes(read(_LENGTH_BYTES), "little")
            position += _LENGTH_BYTES + length
            if position > end:
                break
            read(length)
        self.skip(position - self.position, what)


@contextmanager
def open_cursor(source: SourceFile, limit: int | None = None) -> Iterator[Cursor]:
    with source.open() as file:
        yield Cursor(source, file, limit)
