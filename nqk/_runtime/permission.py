"""Whether this process may compile kernels in child processes, and say that it compiles.

Only the command line allows it: a program that imports nqk gets no children and no message.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any


class NotCompiledError(Exception):
    """A kernel is not in the cache, while `only_loads` is set."""


@dataclass
class Permission:
    announce: Callable[[OSError | None], None] | None
    only_loads: bool = False
    children: list[Any] = field(default_factory=list)


current: Permission | None = None


@contextlib.contextmanager
def allowed(announce: Callable[[OSError | None], None] | None) -> Iterator[None]:
    """Let this process compile ahead. No child outlives the block.

    `announce` is called before the first compiling, with the reason if nothing can be cached.
    """
    global current
    current = permission = Permission(announce)
    try:
        yield
    finally:
        current = None
        for children in permission.children:
            children.end()
