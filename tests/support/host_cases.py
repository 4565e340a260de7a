"""The comparator for the coremltools, Keras and TinyTorch drop-ins."""

import numpy as np

from tests.support.compare import THREAD_COUNTS, accepted, assert_same, threads
from tests.support.guards import guarded_arrays


def assert_all_same(actual, expected):
    __tracebackhide__ = True
    for i, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert type(ours) is type(theirs), f"result {i}"
        assert_same(ours, theirs, label=f"result {i}")
        if isinstance(theirs, np.ndarray):
            assert ours.dtype.metadata == theirs.dtype.metadata, f"result {i}"


def assert_twins(ours, twin):
    """Two calls that return tuples agree in bytes at each thread count. Neither may refuse."""
    __tracebackhide__ = True
    expected = accepted(twin)
    results = []  # kept alive, so that no run inherits the memory of a right answer
    for count in THREAD_COUNTS:
        with threads(count), guarded_arrays():
            results.append(ours())
        assert_all_same(results[-1], expected)
