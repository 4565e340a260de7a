"""Shards that stay on the hub, with at most one of them on the disk at a time."""

import io
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from nqk._model.disk_space import Need, check_disk_space
from nqk._model.reading import SourceFile

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class RemoteShard(SourceFile):
    """It can be read at any time, so its `location` is set, though a file is there only at times.

    The first shard to be opened is downloaded. While another is on the disk, each read is a
    request. That serves a tensor with parts in several shards, and the rows that a size samples.
    """

    folder: Path
    """Holds the one shard that is here. All of a run's shards share it."""
    read_range: Callable[[int, int], bytes] = field(compare=False, repr=False)
    """Takes the first byte's position, and the number of bytes."""
    download: Callable[[], object] = field(compare=False, repr=False)
    requested: dict[int, int] = field(default_factory=dict, compare=False, repr=False)
    """The length of each range that was read from the hub, by its position."""
    owner: int = field(default_factory=os.getpid, compare=False, repr=False)
    """The process that removes the folder. Another, such as a converter's, downloads nothing."""

    @property
    def is_here(self) -> bool:
        return Path(str(self.location)).is_file()

    def bring(self) -> None:
        """Downloads it in the place of the shard that is here, unless most of it has been read."""
        if self.is_here or 2 * sum(self.requested.values()) > self.size:
            return
        with suppress(FileNotFoundError):
            shutil.rmtree(self.folder)
        # Some sources read weights while they are planned, before the run's own check.
        check_disk_space(Need(self.folder.parents[1], self.size, "one shard"))
        self.download()
        if Path(str(self.location)).stat().st_size != self.size:
            raise self.changed()

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        if os.getpid() == self.owner and not self.folder.exists():
            self.bring()
        with (
            Path(str(self.location)).open("rb") if self.is_here else cast(BinaryIO, _Ranges(self))
        ) as file:
            yield file


class _Ranges(io.RawIOBase):
    def __init__(self, shard: RemoteShard) -> None:
        self._shard, self._position = shard, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = (0, self._position, self._shard.size)[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        if (count := min(len(view), self._shard.size - self._position)) <= 0:
            return 0
        view[:count] = self._shard.read_range(self._position, count)
        self._shard.requested[self._position] = count
        self._position += count
        return count


def in_turn(items: Iterable[T], file_of: Callable[[T], SourceFile]) -> Iterator[T]:
    """Yields the items, each while its shard is here. Those that need no download come first."""
    waiting: dict[RemoteShard, list[T]] = {}
    for item in items:
        if isinstance(file := file_of(item), RemoteShard):
            waiting.setdefault(file, []).append(item)
        else:
            yield item
    for shard in sorted(waiting, key=lambda shard: (not shard.is_here, shard.path)):
        shard.bring()
        yield from waiting[shard]
