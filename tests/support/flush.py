"""Make the calling thread flush subnormals to zero, as a library built with -ffast-math does."""

import ctypes
import platform
import sys
from contextlib import contextmanager

import numpy as np
import pytest

_MXCSR_BITS, _FPCR_BITS = 0x8040, 1 << 24
# Which 32-bit word of C's `fenv_t` is the control register, and the bits to set in it.
_SWITCH = {
    ("linux", "x86_64"): (7, _MXCSR_BITS),
    ("linux", "aarch64"): (0, _FPCR_BITS),
    ("darwin", "x86_64"): (1, _MXCSR_BITS),
    ("darwin", "arm64"): (2, _FPCR_BITS),
}.get((sys.platform, platform.machine()))
_SUBNORMAL = np.array([1], np.uint32).view(np.float32)


def is_flushing():
    return not (_SUBNORMAL * np.float32(2)).view(np.uint32).any()


def _set_flushing(on):
    (word, bits), environment = _SWITCH, (ctypes.c_uint32 * 16)()
    libm = ctypes.CDLL("libm.so.6" if platform.libc_ver()[0] == "glibc" else None)
    libm.fegetenv(environment)
    environment[word] = environment[word] & ~bits | bits * on
    libm.fesetenv(environment)


@contextmanager
def flushed_subnormals():
    if not _SWITCH:
        pytest.skip("no known way to flush subnormals here")
    _set_flushing(True)
    try:
        assert is_flushing()
        yield
        assert is_flushing(), "the caller's setting was not put back"
    finally:
        _set_flushing(False)
