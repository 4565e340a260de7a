"""The one comparator: equal bytes, with poisoned outputs and the first failing input named."""

import dataclasses
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

import nqk
from tests import reference
from tests.support.answers import ask_reference
from tests.support.guards import GUARD_BYTES, POISON, guarded_arrays

THREAD_COUNTS = (1, 2, 3)


@contextmanager
def threads(count):
    before = nqk.get_num_threads()
    nqk.set_num_threads(count)
    try:
        yield
    finally:
        nqk.set_num_threads(before)


def bits_of(array):
    array = np.asarray(array)
    return array.view(f"u{array.itemsize}")


def _describe(array, index):
    with np.errstate(invalid="ignore"):
        return f"{array[index]!r} (bits {int(bits_of(array)[index]):0{2 * array.itemsize}X})"


def assert_same(actual, expected, source=None, label="result"):
    """Arrays must have equal dtype, shape and bytes. Results are compared field by field."""
    __tracebackhide__ = True
    if dataclasses.is_dataclass(expected):
        # Codes come last, because a wrong scale explains them.
        for name in sorted((f.name for f in dataclasses.fields(expected)), key="codes".__eq__):
            assert_same(getattr(actual, name), getattr(expected, name), source, f"{label}.{name}")
        return
    if not isinstance(expected, np.ndarray):
        assert actual == expected, f"{label} is {actual!r}, not {expected!r}"
        return

    assert isinstance(actual, np.ndarray), f"{label} is a {type(actual).__name__}"
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
    wrong = bits_of(actual) != bits_of(expected)
    if wrong.any():
        index = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
        message = (
            f"{label} differs in {wrong.sum()} of {wrong.size} elements, first at {index}: "
            f"{_describe(actual, index)}, not {_describe(expected, index)}"
        )
        if np.shape(source) == expected.shape and source is not None:
            message += f", for the input {_describe(np.asarray(source), index)}"
        raise AssertionError(message)


def _arrays_in(result):
    if dataclasses.is_dataclass(result):
        for field in dataclasses.fields(result):
            yield from _arrays_in(getattr(result, field.name))
    elif isinstance(result, np.ndarray):
        yield result


def _assert_fills_out(call, expected, source, label):
    memory = np.full(expected.nbytes + 2 * GUARD_BYTES, POISON, np.uint8)
    out = memory[GUARD_BYTES:-GUARD_BYTES].view(expected.dtype).reshape(expected.shape)
    bits_of(out)[...] = ~bits_of(expected)
    assert call(out=out) is out
    assert_same(out, expected, source, label)
    guards = np.concatenate([memory[:GUARD_BYTES], memory[-GUARD_BYTES:]])
    assert (guards == POISON).all(), f"{label} wrote outside `out`"


_TAKES_OUT = {"round", "cast", "dequantize", "quantize_linear", "dequantize_linear"}


def accepted(call):
    """The result of a call of the reference. A refusal would leave nothing to compare."""
    __tracebackhide__ = True
    try:
        return call()
    except reference.Refused as refusal:
        raise AssertionError(f"the reference refused ({refusal}), which was not expected") from None


def refuses(name, *args, **options):
    """Whether the reference does."""
    try:
        getattr(reference, name)(*args, **options)
    except reference.Refused:
        return True
    return False


def storable_rows(rows, format, may_refuse=lambda _: True, **options):
    """A mask without the rows that the reference refuses, where the rule `may_refuse` lets it."""
    return ~np.array([may_refuse(x) and refuses("quantize", x, format, **options) for x in rows])


def assert_parity(name, *args, **options):
    """nqk's function `name` must give the reference's bytes. Neither may refuse.

    It runs at each thread count, between guard bytes, and must leave its inputs alone.
    Returns nqk's result.
    """
    __tracebackhide__ = True
    expected = accepted(partial(ask_reference, name, *args, **options))
    call = partial(getattr(nqk, name), *args, **options)
    inputs = [array for arg in (*args, *options.values()) for array in _arrays_in(arg)]
    before = [array.tobytes() for array in inputs]
    results = []  # kept alive, so that no run inherits the memory of a right answer
    with guarded_arrays():
        for count in THREAD_COUNTS:
            label = f"{name} at {count} threads"
            with threads(count):
                results.append(call())
                assert_same(results[-1], expected, inputs[0], label)
                if name in _TAKES_OUT:
                    _assert_fills_out(call, expected, inputs[0], f"{label} with out=")
    assert [array.tobytes() for array in inputs] == before, f"{name} wrote to an input"
    return results[0]


def assert_both_refuse(name, *args, **options):
    __tracebackhide__ = True
    assert refuses(name, *args, **options), "the reference did not refuse"
    with guarded_arrays(), pytest.raises(nqk.QuantizationError):
        getattr(nqk, name)(*args, **options)


def assert_parity_or_refusal(may_refuse, name, *args, **options):
    """`assert_parity`, but if the test's rule `may_refuse` holds, both may refuse, giving None."""
    __tracebackhide__ = True
    is_refused = may_refuse and refuses(name, *args, **options)
    return (assert_both_refuse if is_refused else assert_parity)(name, *args, **options)
