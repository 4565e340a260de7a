"""The comparator must be able to fail."""

import ctypes

import numpy as np
import pytest

import nqk
from tests import reference
from tests.support import answers
from tests.support.compare import (
    assert_both_refuse,
    assert_parity,
    assert_parity_or_refusal,
    assert_same,
)
from tests.support.exhaustive import assert_every_cast
from tests.support.guards import POISON, guarded_arrays
from tests.support.host_cases import assert_twins

ONES, NAN = np.ones(32, np.float32), np.full(32, np.nan, np.float32)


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


@pytest.mark.parametrize(
    "check",
    [
        lambda: assert_parity("quantize", NAN, "mxfp4"),
        lambda: assert_parity_or_refusal(False, "quantize", NAN, "mxfp4"),
        lambda: assert_twins(
            lambda: nqk.quantize(NAN, "mxfp4"), lambda: reference.quantize(NAN, "mxfp4")
        ),
    ],
    ids=["plain", "against the rule", "twins"],
)
def test_a_refusal_by_both_fails_unless_it_is_expected(check):
    assert_both_refuse("quantize", NAN, "mxfp4")
    with pytest.raises(AssertionError, match="the reference refused"):
        check()


def test_an_expected_refusal_must_come_from_both(monkeypatch):
    with pytest.raises(AssertionError, match="did not refuse"):
        assert_both_refuse("quantize", ONES, "mxfp4")
    monkeypatch.setattr(nqk, "quantize", lambda *_: None)
    with pytest.raises(pytest.fail.Exception, match="DID NOT RAISE"):
        assert_parity_or_refusal(True, "quantize", NAN, "mxfp4")


def test_bytes_are_compared_where_a_refusal_is_only_allowed(monkeypatch):
    monkeypatch.setattr(nqk, "round", np.ceil)
    with pytest.raises(AssertionError, match="differs"):
        assert_parity_or_refusal(True, "round", ONES / 4)


@pytest.mark.parametrize("start", [0x3F800000, 0x7FC00000], ids=["numbers", "NaNs"])
@pytest.mark.parametrize("place", [0, 12345, 0x8000, 0x8001, (1 << 19) - 1])
def test_one_wrong_cast_among_a_million_is_seen(monkeypatch, start, place):
    def faulty(x, dtype, out, cast=nqk.cast):
        cast(x, dtype, out=out).view(np.uint16)[place] ^= x.view(np.uint32)[0] > start

    monkeypatch.setattr(nqk, "cast", faulty)
    with pytest.raises(AssertionError, match=f"input .*{start + (1 << 19) + place:X}"):
        assert_every_cast(start, start + (1 << 20), "bfloat16")


def test_a_kept_answer_serves_only_the_same_question(monkeypatch, tmp_path):
    asked, round = [], reference.round
    monkeypatch.setenv("NQK_TEST_ANSWERS", str(tmp_path))
    monkeypatch.setattr(answers, "WORTH_KEEPING", 0)
    monkeypatch.setattr(reference, "round", lambda *a, **k: asked.append(1) or round(*a, **k))
    for _ in range(2):
        for x, mode in [(ONES / 4, "ceil"), (ONES / 4, "floor"), (ONES * 2.5, "floor")]:
            assert_parity("round", x, mode=mode)
        assert len(asked) == 3
    monkeypatch.setattr(nqk, "round", lambda x, mode: x)
    with pytest.raises(AssertionError, match="differs"):
        assert_parity("round", ONES / 4, mode="ceil")


@pytest.mark.parametrize(("place", "side"), [(-1, "before"), (17, "past")])
def test_guards_see_one_stray_byte(place, side):
    with pytest.raises(AssertionError, match=f"wrote {side} an array of uint8"), guarded_arrays():
        data = nqk.quantize(np.ones(32, np.float32), "mxfp4").data
        ctypes.memset(data.ctypes.data + place, 0, 1)


def overrunning(quantize):
    """`quantize`, with a stray store past its result."""

    def call(*arguments):
        q = quantize(*arguments)
        end = q.data.ctypes.data + q.data.nbytes
        assert ctypes.string_at(end, 1) == bytes([POISON]), "there is no guard to write on"
        ctypes.memset(end, 0, 1)
        return q

    return call


def test_the_comparator_brings_its_own_guards(monkeypatch):
    monkeypatch.setattr(nqk, "quantize", overrunning(nqk.quantize))
    with pytest.raises(AssertionError, match="wrote past an array"):
        assert_parity("quantize", ONES, "mxfp4")
    with pytest.raises(AssertionError, match="wrote past an array"):
        assert_twins(
            lambda: (nqk.quantize(ONES, "mxfp4").data,),
            lambda: (reference.quantize(ONES, "mxfp4").data,),
        )


def test_the_fixture_sets_guards(guard_bytes):
    data = nqk.quantize(np.ones(32, np.float32), "mxfp4").data
    assert ctypes.string_at(data.ctypes.data + data.nbytes, 8) == bytes([POISON]) * 8


def test_guards_stand_right_behind_aligned_scratch():
    with pytest.raises(AssertionError, match="wrote past an array of float32"), guarded_arrays():
        tiles = nqk.Hessian(3)._tiles
        ctypes.memset(tiles.ctypes.data + tiles.nbytes, 0, 1)
