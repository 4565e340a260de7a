import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cases import LARGE, seeds, shapes
from tests.support.compare import assert_parity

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
