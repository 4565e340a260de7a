"""Numba's dispatcher, which Python calls, and its compiled code as bytes."""

import pickle
from collections.abc import Callable
from typing import Any

import numba
from numba.core import (
    compiler,
    serialize,
)

from nqk._runtime import interrupts
from nqk._runtime.internals.compiler import KernelCompiler


def new_kernel(function: Callable[..., Any]) -> Any:
    dispatcher = numba.njit(
        nogil=True,
        fastmath=False,
        error_model="numpy",
        _nrt=False,  # no reference counting, so threads share arrays at no cost
        pipeline_class=KernelCompiler,
    )(function)
    dispatcher.compile = interrupts.deferred()(dispatcher.compile)
    return dispatcher


def use_cache(dispatcher: Any, load: Callable[..., Any], save: Callable[..., None]) -> None:
    """`load(signature)` gives a kernel's bytes or None, and `save(signature, bytes)` keeps them."""
    dispatcher._cache = _Cache(load, save)


class _Cache:
    """The part of Numba's cache interface that a dispatcher calls."""

    cache_path = None

    def __init__(self, load: Callable[..., Any], save: Callable[..., None]) -> None:
        self._load, self._save = load, save

    def load_overload(self, signature: object, target_context: Any) -> Any:
        payload = self._load(signature)
        return payload and compiler.CompileResult._rebuild(target_context, *pickle.loads(payload))

    def save_overload(self, signature: object, result: Any) -> None:
        if not result.library.has_dynamic_globals:  # or it holds addresses from this process
            self._save(signature, serialize.dumps(result._reduce()))

    def flush(self) -> None:
        """Nothing to forget: a file's name changes with its sources."""
