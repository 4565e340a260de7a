import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nqk._api.activations import round_activations
from tests import reference
from tests.support.block_cases import edge_rows, heavy_tailed
from tests.support.cases import boundary_grid, seeds
from tests.support.compare import THREAD_COUNTS, assert_same, threads

SIZES = {"q8_0": 32, "q8_1": 32, "q8_k": 256}


def assert_parity(x, activations):
    expected = reference.round_activations(x, activations)
    for count in THREAD_COUNTS:
        with threads(count):
            assert_same(round_activations(x, activations), expected, x)
    return expected


@pytest.mark.parametrize("activations", SIZES)
def test_edges(activations):
    grid = boundary_grid("float32")
    assert_parity(grid[: grid.size // 256 * 256].reshape(-1, 256), activations)
    assert_parity(edge_rows(), activations)


@given(st.sampled_from(list(SIZES)), st.integers(0, 40), st.integers(-150, 124), seeds)
def test_any_count_of_blocks_and_any_magnitude(activations, blocks, power, seed):
    x = np.random.default_rng(seed).standard_normal((blocks, SIZES[activations]), np.float32)
    assert_parity(np.ldexp(x, power), activations)


@pytest.mark.parametrize("activations", ["q8_0", "q8_k"])
def test_split_among_threads(activations):
    assert_parity(heavy_tailed((1031, 768)), activations)


@pytest.mark.parametrize("activations", SIZES)
def test_ties_go_to_even_and_an_outlier_coarsens_only_its_block(activations):
    x = np.zeros(512, np.float32)
    x[:5] = 127, 0.5, 1.5, -2.5, 0.4
    x[256:258] = 127 / 64, 1 / 64
    result = assert_parity(x, activations)
    assert result[[0, 1, 2, 3, 4, 256, 257]].tolist() == [127, 0, 2, -2, 0, 127 / 64, 1 / 64]


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_value_that_is_not_finite_makes_its_block_nan(value):
    (x := np.ones(96, np.float32))[40] = value
    assert np.isnan(assert_parity(x, "q8_0")).tolist() == [32 <= i < 64 for i in range(96)]


def test_bfloat16_is_a_cast():
    assert round_activations(np.float32([1 + 2**-8, 1 + 2**-7]), "bfloat16").tolist() == [
        1,
        1 + 2**-7,
    ]


def test_a_row_must_fill_its_blocks():
    with pytest.raises(ValueError, match="multiple of 256"):
        round_activations(np.ones((8, 32), np.float32), "q8_k")
