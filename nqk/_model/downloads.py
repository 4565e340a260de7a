"""The folder that takes the place of the hub's cache, in a run that keeps no download."""

import os
import secrets
import shutil
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from nqk._errors import OptionError, keyword
from nqk._model.disk_space import nearest_folder
from nqk._model.output import before_termination, remove_whole
from nqk._model.request import Request

_FOLDER: ContextVar[Path | None] = ContextVar("downloads", default=None)


def claim_folder() -> Path | None:
    """Where a hub model that is opened now keeps its files. None means the cache."""
    if folder := _FOLDER.get():
        folder.mkdir(0o700, exist_ok=True)
    return folder


class Downloads:
    """The folder lies on the output's disk. Without `shard_by_shard` there is none."""

    def __init__(self, request: Request) -> None:
        self._request, self._folder = request, None
        if not request.shard_by_shard:
            return
        for name, is_given, cause in (
            ("calibrate", request.is_calibrated, "which it runs many times"),
            ("executor", request.executor is not None, "since workers read all of its shards"),
        ):
            if is_given:
                raise OptionError(
                    f"{keyword(name)} needs the whole model on the disk, {cause}; leave out that"
                    f" or {keyword('shard_by_shard')}"
                )
        real = Path(os.path.realpath(request.destination))
        name = f"{real.name[:40]}.{secrets.token_hex(4)}.download"
        self._folder = nearest_folder(real.parent) / name
        # For a run that is planned and never started.
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)

    @contextmanager
    def planning(self) -> Iterator[None]:
        """Every hub model that the block opens uses the folder, such as an adapter's base."""
        with self._in_use(is_needed_after=True):
            yield
        if self._folder and not self._folder.exists():
            raise OptionError(
                f"{keyword('shard_by_shard')} applies only to a hub name, and this model is here"
            )

    @contextmanager
    def running(self) -> Iterator[None]:
        """Removes the folder, however the block ends."""
        with self._in_use(is_needed_after=False):
            if self._folder and not self._request.dry_run:
                self._request.report_stage("Downloading", 0, 1)
            yield

    @contextmanager
    def _in_use(self, *, is_needed_after: bool) -> Iterator[None]:
        if (folder := self._folder) is None:
            yield
            return
        token, is_kept = _FOLDER.set(folder), False
        with before_termination(lambda: remove_whole(folder)):
            try:
                yield
                is_kept = is_needed_after
            finally:
                _FOLDER.reset(token)
                if not is_kept:
                    remove_whole(folder)
