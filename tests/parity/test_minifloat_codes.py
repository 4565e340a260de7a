"""Minifloats as codes under a scale, given or derived."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nqk
from tests.parity.test_quantize import assert_round_trip, importance_for, split_by_fit
from tests.support.cases import (
    FLOATS,
    LARGE,
    MINIFLOATS,
    around_ties,
    blocks,
    boundary_blocks,
    boundary_grid,
    finite_floats,
    narrowed,
    seeds,
    storable,
    weights,
    without_nans,
)
from tests.support.compare import assert_parity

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
            assert assert_parity("quantize_linear", x, scale, zero_point, **options) is not None
        assert_parity("dequantize_linear", boundary_grid(format), scale, zero_point)
    assert_parity("quantize_linear", boundary_grid(dtype), scale, format=format)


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
        assert assert_round_trip(rows, format, block=-1, **options)
        assert assert_round_trip(rows.T.copy(), format, block=(-1, 1), **options)
        for row in refused:
            assert assert_parity("quantize", row, format, **options) is None
    for importance in (importance_for(19), np.zeros(19), np.full(19, 1e300)):
        assert assert_parity("quantize", rows, format, block=-1, importance=importance, **options)


@each_type
@given(data=st.data(), format=st.sampled_from(MINIFLOATS), symmetric=st.booleans(), seed=seeds)
def test_any_shape_and_block(dtype, scale_dtype, data, format, symmetric, seed):
    x = data.draw(finite_floats(dtype))
    block = data.draw(blocks(x.shape))
    options = {"block": block, "symmetric": symmetric, "scale_dtype": scale_dtype}
    assert_round_trip(x, format, **options)
    if x.ndim:
        assert_round_trip(x, format, importance=importance_for(x.shape[-1], seed), **options)


@pytest.mark.parametrize("block", [None, -1, 32, (128, 128)], ids=str)
def test_split_among_threads(block):
    assert assert_round_trip(weights(LARGE), "float8_e4m3fn", block=block)


def test_search_split_among_threads():
    x = weights((37, 1009))
    assert assert_round_trip(x, "float4_e2m1fn", block=16, importance=importance_for(1009))


def restored(codes, scale, dtype):
    zero_point = np.zeros(1, codes.dtype)
    q = nqk.AffineTensor(codes, np.float32([scale]), zero_point, codes.dtype.name, codes.shape)
    return assert_parity("dequantize", q, dtype=dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@each_format
def test_every_code_is_restored_or_refused(format, dtype):
    codes = boundary_grid(format)
    finite = codes[np.isfinite(codes)]
    assert restored(finite, 0.3, dtype) is not None
    restored(codes[~np.isinf(codes)], 0.3, dtype)
    restored(without_nans(codes), 0.3, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@each_format
def test_on_each_side_of_the_limit_for_clamping(format, dtype):
    code = float(ml_dtypes.finfo(format).max)
    limit = float(ml_dtypes.finfo(dtype).max) / (code * 3 / 4)
    scales = narrowed(limit * (1 + np.arange(-4, 5) * 2.0**-24), "float32")
    results = [restored(np.array([-code], format), scale, dtype) for scale in scales]
    assert results[0] is not None
    assert results[-1] is None
