"""Refuses a run that would fill a disk."""

import errno
import os
import shutil
from pathlib import Path
from typing import NamedTuple

_ADVICE = "make room, or write to another disk"


class Need(NamedTuple):
    place: Path
    """A folder, which need not exist yet."""
    nbytes: int
    purpose: str
    advice: str = ""


def check_disk_space(*needs: Need) -> None:
    """The needs are met at the same time, so those on one disk add up."""
    by_disk: dict[int, list[Need]] = {}
    for need in (need for need in needs if need.nbytes > 0):
        by_disk.setdefault(nearest_folder(need.place).stat().st_dev, []).append(need)
    for own in by_disk.values():
        total, _, free = shutil.disk_usage(nearest_folder(own[0].place))
        # A mounted bucket may give 0 for all its figures.
        if total and free < (needed := sum(need.nbytes for need in own)):
            parts = ", ".join(f"{need.nbytes:,} for {need.purpose}" for need in own)
            what = f"({parts})" if own[1:] else f"for {own[0].purpose}"
            cause = f"the run needs {needed:,} bytes {what}, and this disk has {free:,} free"
            advice = [need.advice for need in own if need.advice] or [_ADVICE]
            raise OSError(errno.ENOSPC, "; ".join([cause, *advice]), str(own[0].place))


def nearest_folder(path: Path) -> Path:
    """The path, or the innermost folder around it that exists."""
    real = Path(os.path.realpath(path))
    return next((place for place in (real, *real.parents) if os.path.isdir(place)), real)  # noqa: PTH112
