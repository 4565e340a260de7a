"""Minifloats as codes under a scale, given or derived."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.test_quantize import (
    assert_clamps_then_refuses,
    assert_round_trip,
    assert_round_trip_unless_huge,
    importance_for,
    split_by_fit,
    under_one_scale,
)
from tests.support.cases import (
    FLOATS,
    LARGE,
    MINIFLOATS,
    around_ties,
    blocks,
    boundary_blocks,
    boundary_grid,
    finite_floats,
    is_storable,
    narrowed,
    seeds,
    storable,
    weights,
    without_nans,
)
from tests.support.compare import assert_both_refuse, assert_parity

each_format = pytest.mark.parametrize("format", MINIFLOATS)
# Each pair compiles its own kernels, which then serve every format.
each_type = pytest.mark.parametrize(
    ("dtype", "scale_dtype"),
    [
        ("float32", "float32"),
        ("bfloat16", "float16"),
        pytest.param("float16", "bfloat16", marks=pytest.mark.slow),
        pytest.param("float64", "float32", marks=pytest.mark.slow),
    ],
)


@each_type
@each_format
def test_given_scales_on_the_boundary_grid(format, dtype, scale_dtype):
    x, info = storable(boundary_grid(dtype), format), ml_dtypes.finfo(scale_dtype)
    for turn, size in enumerate([1, -2, 0.3, info.smallest_subnormal, info.max]):
        scale, zero_point = np.array(size, scale_dtype), [None, np.zeros((), format)][turn % 2]
        for saturate in (False, True):
            options = {"format": format, "saturate": saturate}
            assert_parity("quantize_linear", x, scale, zero_point, **options)
        assert_parity("dequantize_linear", boundary_grid(format), scale, zero_point)
    if not is_storable(boundary_grid(dtype), format):
        assert_both_refuse("quantize_linear", boundary_grid(dtype), scale, format=format)


@each_format
def test_around_every_tie(format):
    """Multiplying by a reciprocal, where a division is due, goes wrong here."""
    scale = np.random.default_rng(0).lognormal(0, 3, 50).astype(np.float32)
    x = scale[:, None] * around_ties(format, "float32")
    assert_parity("quantize_linear", x, scale, np.zeros(50, format), axis=0, saturate=False)


@pytest.mark.parametrize(
    ("axis", "block_size", "scale_shape"),
    [(0, 0, (523,)), (1, 0, (1009,)), (0, 32, (17, 1009)), (1, 32, (523, 32))],
)
def test_given_scales_split_among_threads(axis, block_size, scale_shape):
    scale, where = abs(weights(scale_shape, seed=1)), {"axis": axis, "block_size": block_size}
    codes = assert_parity("quantize_linear", weights(LARGE), scale, format="float8_e4m3fn", **where)
    assert_parity("dequantize_linear", codes, scale, **where)


@each_type
@each_format
def test_boundary_blocks(format, dtype, scale_dtype):
    options = {"scale_dtype": scale_dtype}
    for length in (32, 19):
        rows, refused = split_by_fit(boundary_blocks(dtype, length), format, **options)
        assert_round_trip(rows, format, block=-1, **options)
        assert_round_trip(rows.T.copy(), format, block=(-1, 1), **options)
        for row in refused:
            assert_both_refuse("quantize", row, format, **options)
    for importance in (importance_for(19), np.zeros(19), np.full(19, 1e300)):
        assert_parity("quantize", rows, format, block=-1, importance=importance, **options)


@each_type
@given(data=st.data(), format=st.sampled_from(MINIFLOATS), symmetric=st.booleans(), seed=seeds)
def test_any_shape_and_block(dtype, scale_dtype, data, format, symmetric, seed):
    x = data.draw(finite_floats(dtype))
    block = data.draw(blocks(x.shape))
    options = {"block": block, "symmetric": symmetric, "scale_dtype": scale_dtype}
    assert_round_trip_unless_huge(x, format, **options)
    if x.ndim:
        importance = importance_for(x.shape[-1], seed)
        assert_round_trip_unless_huge(x, format, importance=importance, **options)


@pytest.mark.parametrize("block", [None, -1, 32, (128, 128)], ids=str)
def test_split_among_threads(block):
    assert_round_trip(weights(LARGE), "float8_e4m3fn", block=block)


def test_search_split_among_threads():
    x = weights((37, 1009))
    assert_round_trip(x, "float4_e2m1fn", block=16, importance=importance_for(1009))


@pytest.mark.parametrize("dtype", FLOATS)
@each_format
def test_every_code_but_an_infinity_is_restored(format, dtype):
    codes = boundary_grid(format)
    assert_parity("dequantize", under_one_scale(codes[~np.isinf(codes)], 0.3), dtype=dtype)
    check = assert_both_refuse if np.isinf(codes).any() else assert_parity
    check("dequantize", under_one_scale(without_nans(codes), 0.3), dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@each_format
def test_on_each_side_of_the_limit_for_clamping(format, dtype):
    code = float(ml_dtypes.finfo(format).max)
    limit = float(ml_dtypes.finfo(dtype).max) / (code * 3 / 4)
    scales = narrowed(limit * (1 + np.arange(-4, 5) * 2.0**-24), "float32")
    assert_clamps_then_refuses(np.array([-code], format), scales, dtype)
