"""Poison in and around every array that nqk allocates for a kernel to write.

A stray store would otherwise land unseen in the allocator's slack, and an element that is never
written could inherit the right answer from an earlier call.
"""

import importlib
import math
import pkgutil
import weakref
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest

import nqk._api

GUARD_BYTES = 512  # the widest store: 64 lanes of float64
POISON = 0xA5
_GUARD = bytes([POISON]) * GUARD_BYTES
_DROP_INS = [f"nqk.compat._{n}" for n in ("coremltools.quantizers", "keras.solver", "tinytorch")]


class _GuardedNumPy:
    """Stands in for the `numpy` module."""

    def __init__(self):
        self.checks, self.breaches = [], []

    def __getattr__(self, name):
        return getattr(np, name)

    def empty(self, shape, dtype=float):
        shape = tuple(map(int, np.atleast_1d(shape)))
        size = math.prod(shape) * np.dtype(dtype).itemsize
        memory = bytearray([POISON]) * (size + 2 * GUARD_BYTES)
        owner = np.frombuffer(memory, np.uint8)  # every view keeps this alive
        self.checks.append(weakref.finalize(owner, self._check, memory, shape, dtype))
        return owner[GUARD_BYTES:-GUARD_BYTES].view(dtype).reshape(shape)

    def empty_like(self, array):
        return self.empty(array.shape, array.dtype)

    def full(self, shape, value, dtype):
        array = self.empty(shape, dtype)
        array[...] = value
        return array

    def zeros(self, shape, dtype=float):
        return self.full(shape, 0, dtype)

    def exact_floats(self, *shape):
        """For `aligned_floats`, whose spare room would hide a stray store."""
        return self.zeros(shape, np.float32)

    def _check(self, memory, shape, dtype):
        for side, guard in (("before", memory[:GUARD_BYTES]), ("past", memory[-GUARD_BYTES:])):
            if guard != _GUARD:
                self.breaches.append(f"{side} an array of {np.dtype(dtype)} with shape {shape}")


@cache
def _api_modules():
    found = pkgutil.walk_packages(nqk._api.__path__, "nqk._api.")
    return [*map(importlib.import_module, [*(module.name for module in found), *_DROP_INS])]


@contextmanager
def guarded_arrays():
    """On leaving, fails if anything wrote just outside an array that nqk allocated meanwhile."""
    numpy = _GuardedNumPy()
    with pytest.MonkeyPatch.context() as patches:
        for module in _api_modules():
            for name, guarded in (("np", numpy), ("aligned_floats", numpy.exact_floats)):
                if hasattr(module, name):
                    patches.setattr(module, name, guarded)
        yield
    for check in numpy.checks:
        check()
    assert not numpy.breaches, f"a kernel wrote {', and '.join(numpy.breaches)}"
