"""quantize, with and without the search, and dequantize."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nqk
from tests.support.cases import (
    FLOATS,
    LARGE,
    blocks,
    boundary_blocks,
    each_affine_type,
    finite_floats,
    narrowed,
    peak,
    seeds,
    weights,
)
from tests.support.compare import (
    assert_both_refuse,
    assert_parity,
    assert_parity_or_refusal,
    storable_rows,
)

each_symmetry = pytest.mark.parametrize("symmetric", [False, True])


def assert_round_trip(x, format, **options):
    q = assert_parity("quantize", x, format, **options)
    assert_parity("dequantize", q, dtype=x.dtype)
    return q


def may_overflow(x, scale_dtype):
    """No scale is more than twice the largest weight, so smaller weights are never refused."""
    return peak(x) > float(ml_dtypes.finfo(scale_dtype).max) / 2


def assert_round_trip_unless_huge(x, format, **options):
    may_refuse = may_overflow(x, options["scale_dtype"])
    if q := assert_parity_or_refusal(may_refuse, "quantize", x, format, **options):
        assert_parity("dequantize", q, dtype=x.dtype)


def importance_for(columns, seed=0):
    rng = np.random.default_rng(seed)
    return rng.lognormal(0, 2, columns) * (rng.random(columns) > 0.1)


def split_by_fit(rows, format, **options):
    """The rows whose scale fits its type, and the others."""
    fitting = storable_rows(
        rows, format, lambda x: may_overflow(x, options["scale_dtype"]), **options
    )
    return rows[fitting], rows[~fitting]


@each_affine_type
@each_symmetry
def test_boundary_blocks(dtype, formats, scale_dtype, symmetric):
    options = {"symmetric": symmetric, "scale_dtype": scale_dtype}
    for format, length in zip(formats, [32, 19] * len(formats), strict=False):
        rows, refused = split_by_fit(boundary_blocks(dtype, length), format, **options)
        assert_round_trip(rows, format, block=-1, **options)
        assert_round_trip(rows.T.copy(), format, block=(-1, 1), **options)
        assert_round_trip(rows.ravel(), format, block=length, **options)
        for row in refused:
            assert_both_refuse("quantize", row, format, **options)


@each_affine_type
@given(data=st.data(), symmetric=st.booleans())
def test_any_shape_and_block(dtype, formats, scale_dtype, data, symmetric):
    x, format = data.draw(finite_floats(dtype)), data.draw(st.sampled_from(formats))
    block = data.draw(blocks(x.shape))
    options = {"block": block, "symmetric": symmetric, "scale_dtype": scale_dtype}
    assert_round_trip_unless_huge(x, format, **options)


@pytest.mark.parametrize(
    ("shape", "block"),
    [
        *((LARGE, block) for block in (None, -1, 32, 100, 1, (-1, 1), (32, 1), (128, 128))),
        ((520, 1024), 32),
        ((520, 1024), 128),
        ((2, 270_001), -1),
        ((540_001,), 16),
        ((180_001, 3), (-1, 1)),
        ((67, 90, 3, 31), (-1, 1, -1, -1)),
        ((67, 90, 3, 31), (5, 7, 2, 4)),
    ],
    ids=str,
)
def test_split_among_threads(shape, block):
    assert_round_trip(weights(shape), "uint4", block=block)


@each_affine_type
def test_each_type_split_among_threads(dtype, formats, scale_dtype):
    options = {"block": 64, "symmetric": True, "scale_dtype": scale_dtype}
    assert_round_trip(weights(LARGE, dtype), formats[0], **options)


@pytest.mark.parametrize("block", [None, -1, 32, (-1, 1), (2, 7)], ids=str)
def test_one_extreme_at_each_position(block):
    for position in range(3 * 37):
        x = np.full((3, 37), 0.25, np.float32)
        x.flat[position] = (-1) ** position * 3
        assert_parity("quantize", x, "int8", block=block)


@pytest.mark.parametrize("dtype", FLOATS)
def test_restoring_to_each_type_clamps_or_refuses(dtype):
    refused = 0
    for row in boundary_blocks("float32", 19):
        q = assert_parity("quantize", row, "int4")
        is_past_the_end = peak(row) > float(ml_dtypes.finfo(dtype).max)
        refused += assert_parity_or_refusal(is_past_the_end, "dequantize", q, dtype=dtype) is None
    assert refused or dtype != "float16"


def under_one_scale(codes, scale):
    zero_point = np.zeros(1, codes.dtype)
    return nqk.AffineTensor(codes, np.float32([scale]), zero_point, codes.dtype.name, codes.shape)


def assert_clamps_then_refuses(codes, rising_scales, dtype):
    first, *between, last = (under_one_scale(codes, scale) for scale in rising_scales)
    assert_parity("dequantize", first, dtype=dtype)
    for q in between:
        assert_parity_or_refusal(True, "dequantize", q, dtype=dtype)
    assert_both_refuse("dequantize", last, dtype=dtype)


@pytest.mark.parametrize(
    ("dtype", "code"),
    [*product(["float32", "float16", "bfloat16"], [-128, -3, 2, 7, 127]), ("float16", 1)],
)
def test_on_each_side_of_the_limit_for_clamping(dtype, code):
    limit = float(ml_dtypes.finfo(dtype).max) / (abs(code) - 9 / 16)
    scales = narrowed(limit * (1 + np.arange(-4, 5) * 2.0**-24), "float32")
    assert_clamps_then_refuses(np.int8([code]), scales, dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_step_is_clamped_under_any_scale(dtype):
    assert_parity("dequantize", under_one_scale(np.int8([1]), np.finfo("f4").max), dtype=dtype)


@each_affine_type
@each_symmetry
def test_search_on_boundary_blocks(dtype, formats, scale_dtype, symmetric):
    options = {"symmetric": symmetric, "scale_dtype": scale_dtype}
    for format in (formats[0], formats[-1]):
        rows, _ = split_by_fit(boundary_blocks(dtype, 19), format, **options)
        for importance in (importance_for(19), np.zeros(19), np.full(19, 1e300)):
            assert_parity("quantize", rows, format, block=-1, importance=importance, **options)


@each_affine_type
@given(data=st.data(), symmetric=st.booleans(), seed=seeds)
def test_search_on_any_shape_and_block(dtype, formats, scale_dtype, data, symmetric, seed):
    x = np.atleast_1d(data.draw(finite_floats(dtype)))
    format, block = data.draw(st.sampled_from(formats)), data.draw(blocks(x.shape))
    options = {"block": block, "symmetric": symmetric, "scale_dtype": scale_dtype}
    options["importance"] = importance_for(x.shape[-1], seed)
    assert_parity_or_refusal(may_overflow(x, scale_dtype), "quantize", x, format, **options)


@pytest.mark.parametrize(("block", "symmetric"), [(32, False), ((50, 3), True)], ids=str)
def test_search_split_among_threads(block, symmetric):
    options = {"block": block, "symmetric": symmetric, "importance": importance_for(LARGE[1])}
    assert_parity("quantize", weights(LARGE), "int4", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "format", "scale_dtype"),
    [
        (dtype, ["uint4", "int16"][(i + j) % 2], scale_dtype)
        for i, dtype in enumerate(FLOATS)
        for j, scale_dtype in enumerate(["float32", "float16", "bfloat16"])
    ],
)
def test_every_pair_of_types(dtype, format, scale_dtype):
    rows, _ = split_by_fit(boundary_blocks(dtype, 32), format, scale_dtype=scale_dtype)
    options = {"scale_dtype": scale_dtype}
    assert_round_trip(rows, format, block=32, **options)
    assert_round_trip(rows.T.copy(), format, block=(-1, 1), **options)
    assert_round_trip(rows, format, block=32, importance=importance_for(32), **options)
