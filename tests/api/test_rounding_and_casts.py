import ml_dtypes
import numpy as np
import pytest

import nqk
from tests.support.cases import MODES, from_bits
from tests.support.compare import assert_same, bits_of


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("half_even", [2, -2, 0, -0.0, 0, -0.0]),
        ("half_away", [3, -3, 0, -0.0, 1, -1]),
        ("half_up", [3, -2, 0, -0.0, 1, -0.0]),
        ("toward_zero", [2, -2, 0, -0.0, 0, -0.0]),
        ("floor", [2, -3, 0, -1, 0, -1]),
        ("ceil", [3, -2, 1, -0.0, 1, -0.0]),
    ],
)
def test_ties_are_exact(library, mode, expected):
    x = np.float32([2.5, -2.5, 0.49999997, -0.49999997, 0.5, -0.5])
    assert_same(library.round(x, mode), np.float32(expected), x)


@pytest.mark.parametrize("mode", MODES)
def test_rounding_keeps_integers_and_infinities_and_quiets_nan(library, mode):
    x = np.float32([0, -0.0, 8388609, -16777215, 3e38, np.inf, -np.inf])
    assert_same(library.round(x, mode), x, x)
    nans = from_bits([0x7F800001, 0xFFA10000], "float32")
    assert bits_of(library.round(nans, mode)).tolist() == [0x7FC00001, 0xFFE10000]


@pytest.mark.parametrize(
    "pairs",
    [
        {0x3F808000: 0x3F80, 0x3F818000: 0x3F82, 0x7F7FFFFF: 0x7F80},
        {0x7F800001: 0x7FC0, 0xFFA10000: 0xFFE1, 0x7FFFFFFF: 0x7FFF},
        {0x00010000: 0x0001, 0x007FFFFF: 0x0080, 0x80000001: 0x8000},
    ],
    ids=["nearest even", "NaN", "subnormals"],
)
def test_bfloat16(library, pairs):
    x = from_bits(list(pairs), "float32")
    assert_same(library.cast(x, "bfloat16"), from_bits(list(pairs.values()), "bfloat16"), x)


def test_only_casts_that_move_bits_leave_a_signalling_nan(library):
    signalling = from_bits([0x7C01], "float16")
    assert bits_of(library.cast(signalling, "float32")) == 0x7F802000
    assert bits_of(library.cast(signalling, "float16")) == 0x7E01
    assert bits_of(library.cast(signalling, "float64")) == 0x7FF8040000000000


def test_float64_rounds_once(library):
    assert bits_of(library.cast(np.array([1.003906251]), "bfloat16")) == 0x3F81
    assert bits_of(library.cast(np.array([1 + 2**-11 + 2**-30]), "float16")) == 0x3C01


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [65504, np.inf, -np.inf, np.inf]),
        ({"rounding": "toward_zero"}, [65504, 65504, -65504, np.inf]),
        ({"saturate": True}, [65504, 65504, -65504, 65504]),
    ],
    ids=str,
)
def test_overflow_is_the_callers_choice(library, options, expected):
    x = np.float32([65519, 65520, -1e9, np.inf])
    assert_same(library.cast(x, "float16", **options), np.float16(expected), x)


@pytest.mark.parametrize("fraction", [0.001, 0.25, 0.5, 0.9])
def test_stochastic_rounding_is_unbiased(library, fraction):
    count = 200_000
    five_deviations = 5 * (fraction * (1 - fraction) / count) ** 0.5
    rounded = library.round(np.full(count, -2 - fraction, np.float32), "stochastic", seed=1)
    x = np.full(count, 1 + fraction / 128, np.float32)
    cast = library.cast(x, "bfloat16", rounding="stochastic", seed=2).astype(np.float64)
    for moved in (-2 - rounded, (cast - 1) * 128):
        assert set(np.unique(moved)) == {0, 1}
        assert abs(moved.mean() - fraction) < five_deviations


def test_draws_are_unrelated_across_neighbours_and_seeds(library):
    halves = np.full(100_000, 0.5, np.float32)
    first, second = (library.round(halves, "stochastic", seed=seed) for seed in (0, 1))
    for a, b in [(first, second), (first[1:], first[:-1]), (first[1:], second[:-1])]:
        assert abs((a == b).mean() - 0.5) < 0.01


def test_no_seed_draws_a_new_one():
    halves = np.full(200, 0.5, np.float32)
    assert not np.array_equal(nqk.round(halves, "stochastic"), nqk.round(halves, "stochastic"))


@pytest.mark.parametrize(
    "spelling", ["bfloat16", "BFloat16", ml_dtypes.bfloat16, np.dtype("bfloat16")], ids=repr
)
def test_a_type_is_a_name_or_a_dtype(spelling):
    assert_same(nqk.cast(np.float32([1.5]), spelling), from_bits([0x3FC0], "bfloat16"))


def test_lists_and_scalars_are_float64():
    assert_same(nqk.round([[1, 2.5], [3.5, 2**40 + 0.75]]), np.array([[1.0, 2], [4, 2**40 + 1]]))
    assert_same(nqk.round([1, 2]), np.array([1.0, 2]))
    assert_same(np.asarray(nqk.round(2.5)), np.array(2.0))
