"""Removing the caches that nothing has used for a month.

Each release of nqk or Numba, and each kind of CPU, has a folder of its own under one root. Only age
decides, so those in use never evict one another. A kernel that vanishes is just compiled again.
"""

import contextlib
import functools
import os
import re
import time
from pathlib import Path

_KEPT_SECONDS = 30 * 24 * 3600
_FOLDER = re.compile(r"kernels-[0-9a-f]{16}")
_FILE = re.compile(r".+-[0-9a-f]{16}\.bin|[0-9a-f]{16}\.draft")


@functools.cache
def note_use(folder: Path) -> None:
    """Mark `folder` as in use, and prune its neighbours. It acts once in a process."""
    with contextlib.suppress(OSError):  # a cache that is only read
        os.utime(folder)
    with contextlib.suppress(OSError):
        for neighbour in folder.parent.iterdir():
            if neighbour != folder and _FOLDER.fullmatch(neighbour.name):
                with contextlib.suppress(OSError):  # another user's, or another process was first
                    _remove_if_unused(neighbour)


def _remove_if_unused(folder: Path) -> None:
    oldest_kept = time.time() - _KEPT_SECONDS
    # A junction on Windows is no symlink, but it too resolves to another place.
    is_link = folder.resolve() != folder.parent.resolve() / folder.name
    if folder.stat().st_mtime > oldest_kept or is_link:
        return
    files = [path for path in folder.iterdir() if _FILE.fullmatch(path.name)]
    # A user who may only read the folder leaves no other trace.
    if any(file.stat().st_atime > oldest_kept for file in files):
        return
    for file in files:
        file.unlink(missing_ok=True)
    folder.rmdir()  # This fails if it holds anything else.
