"""The search behind `importance`: its estimates never change the winner, which is never worse."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nqk
from nqk._api import scale_search
from tests.support.cases import narrowed, seeds, weights
from tests.support.compare import assert_parity

LARGEST = float(np.finfo(np.float32).max)


def uneven(columns, seed=0):
    return np.random.default_rng(seed).lognormal(0, 2, columns)


@pytest.mark.parametrize("format", ["int2", "uint4", "int8"])
@pytest.mark.parametrize("block", [3, 32, 100])
def test_many_blocks_some_of_them_close_calls(format, block):
    assert_parity("quantize", weights((256, 1000)), format, block=block, importance=uneven(1000))


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("size", [1, 2.0**-39, 2.0**-45, 2.0**35, 2.0**45])
def test_few_distinct_values_give_ties_between_candidates(size, symmetric):
    x = (np.random.default_rng(0).integers(-20, 21, (400, 24)) * size).astype(np.float32)
    for importance in (np.ones(24), np.logspace(-45, 0, 24), np.full(24, 1e-200)):
        options = {"block": 4, "symmetric": symmetric, "importance": importance}
        assert_parity("quantize", x, "int3", **options)


@pytest.mark.parametrize(
    ("shape", "block"),
    [((70, 1009), None), ((66_001, 3), (-1, 1)), ((9, 61, 7, 50), (5, 50, 7, 45))],
    ids=str,
)
@pytest.mark.parametrize("symmetric", [False, True])
def test_large_blocks_whose_sums_threads_share(shape, block, symmetric):
    options = {"block": block, "symmetric": symmetric, "importance": uneven(shape[-1])}
    assert_parity("quantize", weights(shape), "int4", **options)


@pytest.mark.parametrize("importance", [0, 1e305])
def test_large_blocks_in_doubt_or_constant(importance):
    x = 1000 * weights((2, 70_000))
    x[1] = 3
    assert_parity("quantize", x, "int4", block=-1, importance=np.full(70_000, importance))


def test_the_order_of_a_large_sum_can_decide():
    """After the first term, the contract's order drops each later one. A sum in parts would not."""
    x, importance = weights(100_000), np.full(100_000, 2.0**-56)
    x[:2], importance[:2] = (2, 0.001), (0, 1e4)
    assert_parity("quantize", x, "int4", importance=importance)


def test_one_large_block_is_shared_among_threads(monkeypatch):
    ranges, sum_pieces = [], scale_search.sum_pieces
    monkeypatch.setattr(scale_search, "sum_pieces", lambda *a: (ranges.append(a), sum_pieces(*a)))
    assert_parity("quantize", weights((300, 1000)), "int4", importance=uneven(1000))
    assert any(arguments[-2] > 0 for arguments in ranges)


def weighted_errors(x, q, importance):
    restored = nqk.dequantize(q)
    return np.array([math.fsum(row) for row in (x - restored).astype(np.float64) ** 2 * importance])


@given(
    seed=seeds,
    size=st.sampled_from([LARGEST, LARGEST / 2]) | st.integers(-149, 127).map(lambda e: 2.0**e),
    format=st.sampled_from(["int2", "uint3", "int4", "int8", "int16", "float4_e2m1fn"]),
    columns=st.integers(2, 40),
    symmetric=st.booleans(),
)
def test_a_search_is_never_worse_than_none(seed, size, format, columns, symmetric):
    rng = np.random.default_rng(seed)
    x, importance = narrowed(rng.normal(0, size, (300, columns)), "float32"), uneven(columns, seed)
    plain, searched = (
        weighted_errors(
            x, nqk.quantize(x, format, block=-1, symmetric=symmetric, importance=given), importance
        )
        for given in (None, importance)
    )
    assert (searched <= plain * (1 + 2**-45)).all()  # the search's own sums are rounded
