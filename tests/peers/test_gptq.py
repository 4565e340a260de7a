"""GPTQ's parts against LAPACK, BLAS and math.fsum. tests/api/ holds the paper's algorithm."""

import math

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from tests import reference
from tests.reference.binding import lib
from tests.support.cases import activations, hessian_of
from tests.support.compare import assert_same


def test_hessian_matches_blas_where_no_sum_rounds():
    x = np.rint(8 * activations(50, 23)).astype(np.float64)
    assert_same(reference.hessian(x), (x.T @ x + 0).astype(np.float32))


def test_factor_is_lapacks_of_the_reversed_matrix():
    matrix = hessian_of(70)
    expected = np.linalg.cholesky(matrix[::-1, ::-1].astype(np.float64))[::-1, ::-1]
    assert abs(reference.cholesky(matrix) - expected).max() < 1e-5 * expected.max()


@given(st.lists(st.floats(-1e300, 1e300)))
@example([1, 2.0**-53, 2.0**-200])
@example([1, 2.0**-53])
@example([1e300, 5e-324, -1e300])
def test_exact_sum_matches_fsum(terms):
    assert lib.ref_exact_sum_or_zero(terms, len(terms)) == max(0, math.fsum(terms))
