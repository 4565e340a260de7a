"""Casts to, from and among the minifloats."""

import numpy as np
import pytest

from tests.support.cases import (
    CAST_MODES,
    FLOATS,
    LARGE,
    MINIFLOATS,
    around_ties,
    boundary_grid,
    is_storable,
    storable,
    weights,
)
from tests.support.compare import assert_both_refuse, assert_parity
from tests.support.exhaustive import assert_every_cast


def assert_every_option(x, target):
    for rounding in CAST_MODES:
        for saturate in (False, True):
            options = {"rounding": rounding, "saturate": saturate, "seed": 5}
            assert_parity("cast", x, target, **options)


@pytest.mark.parametrize("target", MINIFLOATS)
@pytest.mark.parametrize("source", FLOATS)
def test_boundary_grid(source, target):
    x = np.concatenate([boundary_grid(source), around_ties(target, source)])
    assert_every_option(storable(x, target), target)
    if not is_storable(x, target):
        assert_both_refuse("cast", x, target)


@pytest.mark.parametrize("target", FLOATS + MINIFLOATS)
@pytest.mark.parametrize("source", MINIFLOATS)
def test_every_code(source, target):
    x = np.tile(boundary_grid(source), 9)[3:]  # each code in several lanes, with several draws
    assert_every_option(storable(x, target), target)
    if not is_storable(x, target):
        assert_both_refuse("cast", x, target)


@pytest.mark.parametrize("rounding", ["half_even", "stochastic"])
@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("float32", "float8_e4m3fn"),
        ("bfloat16", "float6_e2m3fn"),
        ("float8_e5m2", "float4_e2m1fn"),
        ("float8_e4m3fnuz", "float32"),
    ],
)
def test_split_among_threads(source, target, rounding):
    x = (weights(LARGE) * 20).astype(source)
    assert_parity("cast", x, target, rounding=rounding, seed=2**63)


@pytest.mark.slow
@pytest.mark.parametrize("target", MINIFLOATS)
def test_every_positive_float32_from_below_the_least_code_to_past_the_largest(target):
    assert_every_cast(*np.float32([2.0**-19, 2.0**17]).view(np.uint32).tolist(), target)
