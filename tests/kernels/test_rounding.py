import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cases import (
    FLOATS,
    LARGE,
    MODES,
    SEED_OF_A_ZERO_WORD,
    any_floats,
    boundary_grid,
    seeds,
    weights,
)
from tests.support.compare import assert_parity


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_boundary_grid(dtype, mode):
    assert_parity("round", boundary_grid(dtype), mode, seed=11)


@given(st.sampled_from(FLOATS).flatmap(any_floats), st.sampled_from(MODES), seeds)
def test_any_bits(x, mode, seed):
    assert_parity("round", x, mode, seed=seed)


@pytest.mark.parametrize("mode", ["half_even", "stochastic"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_split_among_threads(dtype, mode):
    assert_parity("round", (weights(LARGE) * 100).astype(dtype), mode, seed=2**64 - 1)


def test_every_short_length():
    for length in range(70):
        assert_parity("round", np.linspace(-9, 9, length, dtype=np.float32), "stochastic", seed=0)


@pytest.mark.parametrize(("value", "expected"), [(0, 0), (3, 3), (2**-33, 0), (2**-32, 1)])
def test_the_least_random_word_takes_the_least_chance_in_float32(value, expected):
    result = assert_parity("round", np.float32([value]), "stochastic", seed=SEED_OF_A_ZERO_WORD)
    assert result == [expected]
