"""Compiling kernels ahead of their use, in several processes at once.

Numba compiles one kernel at a time in a process. So child processes make small calls that need the
same kernels as the real work, and leave those in the cache. Only the command line allows it: a
program that imports nqk gets no children and no message.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from nqk._runtime.parallel import get_num_threads

if TYPE_CHECKING:
    from nqk._runtime.children import Children

Rehearsal: TypeAlias = Callable[[], object]
"""A small call that can be pickled, such as a `partial` of a module's function."""

_MOST_CHILDREN = 7  # Each takes about 150 MB.


class _NotCompiledError(Exception):
    pass


@dataclass
class _Permission:
    announce: Callable[[OSError | None], None] | None
    only_loads: bool = False
    children: list["Children"] = field(default_factory=list)


_permission: _Permission | None = None


@contextlib.contextmanager
def allowed(announce: Callable[[OSError | None], None] | None) -> Iterator[None]:
    """Let this process compile ahead. No child outlives the block.

    `announce` is called before the first compiling, with the reason if nothing can be cached.
    """
    global _permission
    _permission = permission = _Permission(announce)
    try:
        yield
    finally:
        _permission = None
        for children in permission.children:
            children.end()


def _why_not_cached() -> OSError | None:
    from nqk._runtime import cache  # Not before now, since it loads Numba.

    try:
        cache.writable_folder()
    except OSError as error:
        return error
    return None


def before_compiling() -> None:
    """The cache calls this when it lacks a kernel."""
    permission = _permission
    if permission and permission.only_loads:
        raise _NotCompiledError
    if permission and permission.announce:
        announce, permission.announce = permission.announce, None
        announce(_why_not_cached())


def _must_compile(rehearsal: Rehearsal, permission: _Permission) -> bool:
    permission.only_loads = True
    try:
        rehearsal()
    except _NotCompiledError:
        return True
    finally:
        permission.only_loads = False
    return False


def _start(rehearsals: Iterable[Rehearsal], *, left_for_us: int) -> "Children | None":
    permission = _permission
    if permission is None or not (spare := min(get_num_threads() - 1, _MOST_CHILDREN)):
        return None
    while permission.children:
        permission.children.pop().finish()
    missing = [rehearsal for rehearsal in rehearsals if _must_compile(rehearsal, permission)]
    if len(missing) <= left_for_us or _why_not_cached():
        return None
    from nqk._runtime.children import Children

    before_compiling()
    permission.children.append(children := Children(missing))
    children.start(min(spare, len(missing) - left_for_us))
    return children


def compile_meanwhile(rehearsals: Iterable[Rehearsal]) -> None:
    """Let children compile while this process waits for something else."""
    _start(rehearsals, left_for_us=0)


def compile_together(
    rehearsals: Iterable[Rehearsal], progress: Callable[[int, int], None] = lambda *_: None
) -> None:
    """Share the compiling with children, if that would help. Put the slowest rehearsals first."""
    if children := _start(rehearsals, left_for_us=1):
        children.finish(progress)
