"""How functions are compiled: lazily, without fastmath, and without Numba's allocator."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

from nqk._runtime import cache, internals
from nqk._runtime import scalars as scalars  # It teaches the compiler.
from nqk._runtime.internals import settings

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """An entry point: called from Python, free of the GIL, and cached on disk."""
    if settings.only_interprets():
        return cast(_Function, _refuse_to_interpret)
    dispatcher = uncached(function)
    name = f"{function.__module__}.{function.__qualname__}"
    load, save = functools.partial(cache.load, name), functools.partial(cache.save, name)
    internals.use_cache(dispatcher, load, save)
    return cast(_Function, dispatcher)


def uncached(function: Callable[..., Any]) -> Any:
    """A kernel that is always compiled, as it must be for its code to be inspected."""
    return internals.new_kernel(function)


def _refuse_to_interpret(*_: object) -> NoReturn:
    raise RuntimeError("nqk's kernels exist only as compiled code; unset NUMBA_DISABLE_JIT")


def specialized(factory: _Function) -> _Function:
    """Make `factory`, which returns a closure over its arguments, return a kernel for them."""

    @functools.cache
    def build(*constants: object) -> Any:
        function = factory(*constants)
        # The name keys the cache, and keeps two closures' symbols apart in one process.
        digest = hashlib.sha256(repr(constants).encode()).hexdigest()[:8]
        function.__qualname__ = f"{factory.__name__}_{digest}"
        return kernel(function)

    return cast(_Function, build)


def inline(function: _Function) -> _Function:
    """A helper that LLVM always inlines, so that its constant arguments fold away."""
    return _helper(function, lambda *_: function, force_inline=True)


def subroutine(function: _Function) -> _Function:
    """A helper that is too large to copy into each of its callers."""
    return _helper(function, lambda *_: function, force_inline=False)


def by_type(choose: Callable[..., Any]) -> Callable[..., Any]:
    """An inlined helper whose body `choose` picks at compile time, from its arguments' types."""
    return _helper(choose, choose, force_inline=True)


def _helper(name: _Function, choose: Callable[..., Any], *, force_inline: bool) -> _Function:
    internals.define_helper(name, choose, force_inline=force_inline)
    return name
