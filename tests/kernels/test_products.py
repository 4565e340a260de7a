"""The products and triangular solves of calibration."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nqk._api.factor import factor_hessian
from nqk._api.products import mirror, pack, product
from tests import reference
from tests.support.block_cases import edge_rows, heavy_tailed
from tests.support.cases import seeds
from tests.support.compare import THREAD_COUNTS, assert_same, threads


def assert_parity(left, right):
    expected = reference.product(left, right)
    for count, order in zip(THREAD_COUNTS, "CFC", strict=True):
        with threads(count):
            operands = (np.asarray(x, order=order) for x in (left, right))
            assert_same(product(*operands), expected)
    return expected


@given(st.integers(0, 70), st.integers(0, 70), st.integers(0, 300), st.integers(-130, 40), seeds)
def test_any_shape_and_magnitude(rows, columns, terms, power, seed):
    x = np.random.default_rng(seed).standard_normal((rows + columns, terms), np.float32)
    assert_parity(np.ldexp(x[:rows], power), x[rows:])


def test_edges():
    assert_parity(edge_rows()[::3], heavy_tailed((5, edge_rows().shape[1])))


def test_split_among_threads():
    left, right = heavy_tailed((131, 260)), heavy_tailed((301, 260))
    exact = left.astype(float) @ right.T
    assert np.linalg.norm(assert_parity(left, right) - exact) < 2**-10 * np.linalg.norm(exact)


def test_the_largest_sum_fits_and_ties_go_to_even():
    x = np.float32([[4095] * 128, [-4095] * 128, [4095, 0.5, 1.5, 2.5] + [0] * 124])
    first = assert_parity(x, x)[0]
    assert first.tolist() == np.float32([128 * 4095**2, -128 * 4095**2, 4095 * 4099]).tolist()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_makes_its_row_nan(value):
    (x := np.ones((3, 200), np.float32))[1, 150] = value
    assert np.isnan(assert_parity(x, x[:1])).ravel().tolist() == [False, True, False]


@pytest.mark.parametrize("size", [5, 64, 203])
def test_a_symmetric_sum_takes_only_its_lower_half(size):
    x, total = heavy_tailed((150, size)), np.ones((size, size), np.float32)
    product(packed := pack(x.T), packed, total, adds=True, only_lower=True)
    assert_same(mirror(total), reference.product(x.T, x.T) + np.float32(1))


def test_shapes_must_fit():
    with pytest.raises(ValueError, match="no product"):
        product(np.ones((2, 3), np.float32), np.ones((2, 4), np.float32))


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("rows", "size"), [(1, 3), (70, 64), (200, 331)])
def test_dividing_by_the_factor(rows, size, is_transposed):
    hessian, x = reference.hessian(heavy_tailed((2 * size, size))), heavy_tailed((rows, size))
    factored = factor_hessian(hessian, 0, run=1)
    order = factored.order
    factor = reference.cholesky(hessian[order][:, order] * np.float32(factored.unit))
    expected = reference.substitute(factor, x[:, order], is_transposed)[:, np.argsort(order)]
    for count in THREAD_COUNTS:
        with threads(count):
            assert_same(factored.divide(x, is_transposed=is_transposed), expected)
