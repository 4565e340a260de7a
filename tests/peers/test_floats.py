"""Casts and rounding against NumPy, ml_dtypes, gguf and Python's decimal and fractions."""

import decimal
import math
from fractions import Fraction

import gguf
import ml_dtypes
import numpy as np
import pytest

from tests import reference
from tests.reference.binding import lib
from tests.support.cases import FLOATS, boundary_grid, random_bits, widened
from tests.support.compare import assert_same, bits_of


def numbers(dtype):
    x = np.concatenate([boundary_grid(dtype), random_bits(50_000, dtype)])
    return x[~np.isnan(widened(x))]


@pytest.mark.parametrize("target", FLOATS)
@pytest.mark.parametrize("source", FLOATS)
def test_half_even_casts_match_numpy_and_ml_dtypes(source, target):
    x = numbers(source)
    with np.errstate(over="ignore"):
        if (source, target) == ("float64", "bfloat16"):
            x = x[x.astype(np.float32) == x]  # ml_dtypes rounds twice, by way of float32
        expected = widened(x).astype(target)
    assert_same(reference.cast(x, target), expected, x)


def test_bfloat16_matches_gguf_with_its_nans():
    x = np.concatenate([boundary_grid("float32"), random_bits(200_000, "float32")])
    expected = gguf.quants.quantize(x, gguf.GGMLQuantizationType.BF16).view(ml_dtypes.bfloat16)
    assert_same(reference.cast(x, "bfloat16"), expected, x)


def test_nans_keep_the_payload_that_numpy_keeps():
    x = boundary_grid("float64")
    x = x[np.isnan(x)]
    for target, quiet in (("float32", 1 << 22), ("float16", 1 << 9)):
        quieted = (bits_of(x) | np.uint64(1 << 51)).view(np.float64)
        expected = quieted.astype(target)
        assert (bits_of(expected) & quiet).all()
        assert_same(reference.cast(x, target), expected, x)


@pytest.mark.parametrize("target", ["float16", "bfloat16"])
@pytest.mark.parametrize("source", ["float32", "float64"])
def test_every_mode_picks_the_right_neighbour_in_a_table_of_values(source, target):
    every_value = widened(boundary_grid(target))
    table = np.unique(abs(every_value[np.isfinite(every_value)]))
    x = numbers(source)
    x = x[abs(x) < table[-1]]
    magnitude = abs(widened(x))
    at = np.searchsorted(table, magnitude, side="right") - 1
    fraction = (magnitude - table[at]) / (table[at + 1] - table[at])
    draws = np.array([lib.ref_random(7, i) for i in range(x.size)])
    moves_away = {
        "toward_zero": False,
        "half_even": (fraction > 0.5) | ((fraction == 0.5) & (at % 2 == 1)),
        "stochastic": draws < np.floor(fraction * 2**32),
    }
    for mode, away in moves_away.items():
        expected = np.copysign(table[at + away], x).astype(target)
        assert_same(reference.cast(x, target, rounding=mode, seed=7), expected, x, mode)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("mode", "function"),
    [("half_even", np.rint), ("toward_zero", np.trunc), ("floor", np.floor), ("ceil", np.ceil)],
)
def test_rounding_matches_numpy(dtype, mode, function):
    x = numbers(dtype)
    assert_same(reference.round(x, mode), function(widened(x)).astype(dtype), x)


def test_other_ties_match_exact_arithmetic():
    x = boundary_grid("float32")
    x = x[(abs(widened(x)) > 0.2) & (abs(widened(x)) < 2**25)]
    values = x.tolist()
    away = [decimal.Decimal(v).to_integral_value(decimal.ROUND_HALF_UP) for v in values]
    up = [math.floor(Fraction(v) + Fraction(1, 2)) for v in values]
    for mode, expected in (("half_away", away), ("half_up", up)):
        assert_same(reference.round(x, mode), np.copysign(np.float32(expected), x), x, mode)


def test_mixers_give_their_published_values():
    gamma = 0x9E3779B97F4A7C15
    splitmix64_from_zero = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert [lib.ref_mix64(n * gamma % 2**64) for n in (1, 2, 3)] == splitmix64_from_zero
    # MurmurHash3 of no bytes is the finalizer of its seed.
    assert [lib.ref_mix32(seed) for seed in (1, 0xFFFFFFFF)] == [0x514E28B7, 0x81F16F39]
