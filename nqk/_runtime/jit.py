"""How functions are compiled: lazily, without fastmath, and without Numba's allocator."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba import extending

from nqk._runtime.cache import KernelCache

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Without the allocator there is no reference counting, so threads share arrays at no cost.
_OPTIONS = {"error_model": "numpy", "fastmath": False, "_nrt": False, "no_cfunc_wrapper": True}
_HELPER_OPTIONS = {**_OPTIONS, "no_cpython_wrapper": True, "no_rewrites": True}


def kernel(function: _Function) -> _Function:
    """An entry point: called from Python, free of the GIL, and cached on disk."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    dispatcher._cache = KernelCache(f"{function.__module__}.{function.__qualname__}")
    return cast(_Function, dispatcher)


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
    return by_type(lambda *_: function, function)


def subroutine(function: _Function) -> _Function:
    """A helper that is too large to copy into each of its callers."""
    return by_type(lambda *_: function, function, force_inline=False)


def by_type(
    choose: Callable[..., Any], stub: Any = None, *, force_inline: bool = True
) -> Callable[..., Any] | Any:
    """A helper whose body `choose` picks at compile time, given its arguments' Numba types."""
    stub = stub or choose
    options = {**_HELPER_OPTIONS, "forceinline": force_inline}
    extending.overload(stub, jit_options=options, strict=False)(choose)
    return stub
