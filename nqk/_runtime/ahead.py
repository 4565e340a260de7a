"""Compiling kernels ahead of their use, in several processes at once.

Numba compiles one kernel at a time in a process. So child processes make small calls that need the
same kernels as the real work, and leave those in the cache. See `permission` for when they may.
"""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeAlias

from nqk._runtime import permission
from nqk._runtime.parallel import get_num_threads

if TYPE_CHECKING:
    from nqk._runtime.children import Children

Rehearsal: TypeAlias = Callable[[], object]
"""A small call that can be pickled, such as a `partial` of a module's function."""

_MOST_CHILDREN = 7  # Each takes about 150 MB.


def _must_compile(rehearsal: Rehearsal, granted: permission.Permission) -> bool:
    granted.only_loads = True
    try:
        rehearsal()
    except permission.NotCompiledError:
        return True
    finally:
        granted.only_loads = False
    return False


def _start(rehearsals: Iterable[Rehearsal], *, left_for_us: int) -> "Children | None":
    granted = permission.current
    if granted is None or not (spare := min(get_num_threads() - 1, _MOST_CHILDREN)):
        return None
    from nqk._runtime import cache  # Not before now, since it loads Numba.

    while granted.children:
        granted.children.pop().finish()
    missing = [rehearsal for rehearsal in rehearsals if _must_compile(rehearsal, granted)]
    if len(missing) <= left_for_us or cache.why_unwritable():
        return None
    from nqk._runtime.children import Children

    cache.before_compiling()
    granted.children.append(children := Children(missing))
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
