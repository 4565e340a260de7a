import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nqk
from tests.support.cases import LARGE, seeds, shapes
from tests.support.compare import assert_parity, assert_same, threads

WIDTHS = (1, 2, 3, 4, 5, 6, 7, 8, 16)


def assert_round_trip(shape, bits, signed, seed=0, dtype=None):
    lowest = -(1 << bits - 1) if signed else 0
    codes = np.random.default_rng(seed).integers(lowest, lowest + (1 << bits), shape)
    codes = np.asarray(codes, dtype or f"{'i' if signed else 'u'}{1 if bits <= 8 else 2}")
    data = assert_parity("pack_bits", codes, bits)
    unpacked = assert_parity("unpack_bits", data, bits, count=codes.size, signed=signed)
    assert np.array_equal(unpacked, codes.ravel())


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("bits", WIDTHS)
def test_every_short_length(bits, signed):
    for length in range(70):
        assert_round_trip(length, bits, signed, seed=length)


@given(shapes, st.sampled_from(WIDTHS), st.booleans(), seeds, st.sampled_from([None, "i4", "i8"]))
def test_any_shape_and_integer_type(shape, bits, signed, seed, dtype):
    assert_round_trip(shape, bits, signed, seed, dtype)


@pytest.mark.parametrize("bits", WIDTHS)
def test_split_among_threads(bits):
    assert_round_trip(LARGE, bits, signed=bits % 2 == 1)


@pytest.mark.parametrize("bits", [1, 4, 16])
def test_booleans(bits):
    mask = np.random.default_rng(0).random((7, 30)) < 0.5
    expected = assert_parity("pack_bits", mask.T.astype(np.uint8), bits)
    for codes in mask.T, mask.T.tolist(), (mask.T * np.uint8(2)).view(bool):
        assert_same(nqk.pack_bits(codes, bits), expected)


@given(st.integers(1, 8), st.sampled_from(["i1", "u1"]), st.data())
def test_just_the_codes_that_fit_are_taken(bits, dtype, data):
    half, codes = 1 << bits - 1, np.zeros(130, dtype)
    edges = st.sampled_from([-half - 1, -half, -1, half - 1, half, 2 * half - 1, 2 * half])
    for _ in range(2):
        codes[data.draw(st.integers(0, 129))] = np.array(data.draw(edges)).astype(dtype)
    low, high = int(codes.min()), int(codes.max())
    if -half <= low and high < (half if low < 0 else 2 * half):
        assert_parity("pack_bits", codes, bits)
    else:
        with pytest.raises(ValueError, match=f"int{bits} holds"):
            nqk.pack_bits(codes, bits)


def test_signs_are_judged_across_threads():
    codes = np.zeros(LARGE, np.int8)
    codes[0, 0], codes[-1, -1] = -1, 8
    with threads(2), pytest.raises(ValueError, match=r"8 at index \(522, 1008\)"):
        nqk.pack_bits(codes, 4)
