"""The comparator must be able to fail."""

import ctypes

import numpy as np
import pytest

import nqk
from tests import reference
from tests.support.compare import assert_parity, assert_same
from tests.support.guards import POISON, guarded_arrays


def test_names_the_first_failing_input():
    with pytest.raises(AssertionError, match=r"first at \(1,\).*80000000.*input.*BE800000"):
        assert_same(np.float32([1, 0, 0]), np.float32([1, -0.0, 5]), np.float32([1, -0.25, 5]))


def test_sees_another_dtype_with_the_same_bytes():
    with pytest.raises(AssertionError):
        assert_same(np.int8([1]), np.uint8([1]))


def test_sees_a_field_of_a_result():
    x = np.float32([0, 1])
    with pytest.raises(AssertionError, match=r"result\.scale"):
        assert_same(reference.quantize(x, "uint4"), reference.quantize(2 * x, "uint4"))


def test_sees_an_output_that_was_never_written(monkeypatch):
    def lazy_round(x, out=None):
        return np.rint(x) if out is None else out

    monkeypatch.setattr(nqk, "round", lazy_round)
    with pytest.raises(AssertionError, match="with out="):
        assert_parity("round", np.zeros(3))


@pytest.mark.parametrize(("place", "side"), [(-1, "before"), (17, "past")])
def test_guards_see_one_stray_byte(place, side):
    with pytest.raises(AssertionError, match=f"wrote {side} an array of uint8"), guarded_arrays():
        data = nqk.quantize(np.ones(32, np.float32), "mxfp4").data
        ctypes.memset(data.ctypes.data + place, 0, 1)


def test_guards_stand_around_this_parity_test_too():
    data = nqk.quantize(np.ones(32, np.float32), "mxfp4").data
    assert ctypes.string_at(data.ctypes.data + data.nbytes, 8) == bytes([POISON]) * 8


def test_guards_stand_right_behind_aligned_scratch():
    with pytest.raises(AssertionError, match="wrote past an array of float32"), guarded_arrays():
        tiles = nqk.Hessian(3)._tiles
        ctypes.memset(tiles.ctypes.data + tiles.nbytes, 0, 1)
