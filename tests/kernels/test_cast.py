import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cases import (
    CAST_MODES,
    FLOATS,
    LARGE,
    MINIFLOATS,
    SEED_OF_A_ZERO_WORD,
    any_floats,
    boundary_grid,
    is_storable,
    random_bits,
    seeds,
)
from tests.support.compare import assert_both_refuse, assert_parity
from tests.support.exhaustive import assert_every_cast


@pytest.mark.parametrize("rounding", CAST_MODES)
@pytest.mark.parametrize("target", FLOATS)
@pytest.mark.parametrize("source", FLOATS)
def test_boundary_grid(source, target, rounding):
    x = boundary_grid(source)
    for saturate in (False, True):
        assert_parity("cast", x, target, rounding=rounding, saturate=saturate, seed=5)


@given(
    st.sampled_from(FLOATS).flatmap(any_floats),
    st.sampled_from(FLOATS) | st.sampled_from(MINIFLOATS),
    st.sampled_from(CAST_MODES),
    st.booleans(),
    seeds,
)
def test_any_bits(x, target, rounding, saturate, seed):
    check = assert_parity if is_storable(x, target) else assert_both_refuse
    check("cast", x, target, rounding=rounding, saturate=saturate, seed=seed)


@pytest.mark.parametrize("rounding", ["half_even", "stochastic"])
@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("float32", "bfloat16"),
        ("float32", "float16"),
        ("float64", "float32"),
        ("bfloat16", "float16"),
    ],
)
def test_split_among_threads(source, target, rounding):
    assert_parity("cast", random_bits(LARGE, source), target, rounding=rounding, seed=2**63)


@pytest.mark.parametrize(("value", "expected"), [(1, 1), (1 + 2**-23, 1 + 2**-7)])
def test_the_least_random_word_moves_only_an_inexact_value(value, expected):
    options = {"rounding": "stochastic", "seed": SEED_OF_A_ZERO_WORD}
    assert assert_parity("cast", np.float32([value]), "bfloat16", **options) == [expected]


@pytest.mark.slow
@pytest.mark.parametrize("quarter", range(4))
@pytest.mark.parametrize("target", ["bfloat16", "float16"])
def test_every_float32(target, quarter):
    assert_every_cast(quarter << 30, quarter + 1 << 30, target)
