"""Keeps an output as private as the files that it is made from."""

import os
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_OWNER, _GROUP, _OTHERS = 0o700, 0o070, 0o007


def permitted(origins: Iterable[Path], group: int | None = None, *, exact: bool = False) -> int:
    """The mode bits that a file of that `group` may have, if it is made from `origins`.

    Whoever cannot read every origin gets none. If `exact`, no bit that an origin lacks is given.
    """
    bits = 0o777
    for origin in origins if os.name == "posix" else ():
        try:
            status = origin.stat()
        except OSError:  # It is on the hub, or is an earlier output that does not exist.
            continue
        mode, is_file = status.st_mode, stat.S_ISREG(status.st_mode)
        if not (is_file or stat.S_ISDIR(mode)):  # A pipe's mode says nothing of its content.
            continue
        # To the origin, another group's members are others. Its own may be too, under an ACL.
        if group not in (None, status.st_gid) or _has_acl(origin):
            mode &= ~_GROUP | (mode & _OTHERS) << 3
        needed = 0o444 if is_file else 0o111
        bits &= _OWNER | sum(who for who in (_GROUP, _OTHERS) if mode & who & needed)
        if exact:
            # A cache makes the files behind its links read-only, for its own safety.
            bits &= mode | (0o600 if origin.is_symlink() else 0o400) | _OWNER * (not is_file)
    return bits


def _has_acl(path: Path) -> bool:
    """Whether it has an access control list, which makes the mode's group bits a mask."""
    with suppress(OSError):
        return sys.platform == "linux" and "system.posix_acl_access" in os.listxattr(path)
    return False


def restrict(
    path: Path, origins: Iterable[Path], *, exact: bool = False, mode: int | None = None
) -> None:
    """Takes from the path's mode, or from `mode`, all that is not `permitted`."""
    status = path.stat()
    bits = permitted(origins, status.st_gid, exact=exact)
    wanted = (mode or status.st_mode) & (bits | ~0o777)
    if wanted != status.st_mode:
        with suppress(OSError):  # Some disks, such as FAT's, have one mode for all their files.
            path.chmod(stat.S_IMODE(wanted))
