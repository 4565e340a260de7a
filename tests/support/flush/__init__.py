"""Make the calling thread flush subnormals to zero."""

from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from tests.reference.build import load

_, _library = load(Path(__file__).parent)
_SUBNORMAL = np.array([1], np.uint32).view(np.float32)


def is_flushing():
    return not (_SUBNORMAL * np.float32(2)).view(np.uint32).any()


@contextmanager
def flushed_subnormals():
    if not _library.set_flushing(True):
        pytest.skip("no known way to flush subnormals on this CPU")
    try:
        assert is_flushing()
        yield
        assert is_flushing(), "the caller's setting was not put back"
    finally:
        _library.set_flushing(False)
