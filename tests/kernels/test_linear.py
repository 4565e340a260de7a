"""quantize_linear and dequantize_linear."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nqk
from tests import reference
from tests.support.cases import (
    LARGE,
    boundary_grid,
    each_affine_type,
    finite_floats,
    narrowed,
    random_bits,
    seeds,
    weights,
    widened,
)
from tests.support.compare import assert_parity, assert_same


def parameters(shape, format, scale_dtype, axis, block_size, seed=0):
    """A scale of either sign and a zero point; per tensor if `axis` is None."""
    rng, row = np.random.default_rng(seed), nqk.FORMATS[format]
    if axis is None:
        shape = ()
    elif block_size:
        shape = list(shape)
        shape[axis] = -(-shape[axis] // block_size)
    else:
        shape = (shape[axis],)
    scale = narrowed(rng.choice([0.25, 1, 0.3, 0.003, -0.5, 7], shape), scale_dtype)
    return scale, np.asarray(rng.integers(row.lowest, row.highest + 1, shape), row.dtype)


def assert_round_trip(x, format, scale, zero_point, **where):
    codes = assert_parity("quantize_linear", x, scale, zero_point, format=format, **where)
    assert_parity("dequantize_linear", codes, scale, zero_point, **where)


@each_affine_type
def test_boundary_grid(dtype, formats, scale_dtype):
    x, info = boundary_grid(dtype), ml_dtypes.finfo(scale_dtype)
    x = x[~np.isnan(widened(x))]
    for turn, scale in enumerate([1, 0.3, -2, info.smallest_subnormal, info.max]):
        format = formats[-turn % len(formats)]
        _, zero_point = parameters((), format, scale_dtype, None, 0, turn)
        assert_round_trip(x, format, np.array(scale, scale_dtype), zero_point)


@pytest.mark.parametrize("format", ["int8", "uint8"])
def test_around_every_tie(format):
    """Multiplying by a reciprocal, where a division is due, goes wrong here."""
    scale = np.random.default_rng(0).lognormal(0, 3, 200).astype(np.float32)
    ties = scale[:, None] * np.arange(-256.5, 257, dtype=np.float32)
    x = np.hstack([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])
    assert_round_trip(x, format, scale, np.full(200, 3, format), axis=0)


@each_affine_type
@given(data=st.data(), seed=seeds)
def test_any_shape_axis_and_block(dtype, formats, scale_dtype, data, seed):
    x, format = data.draw(finite_floats(dtype)), data.draw(st.sampled_from(formats))
    axis = data.draw(st.none() | st.integers(-x.ndim, x.ndim - 1)) if x.ndim else None
    block_size = 0 if axis is None else data.draw(st.just(0) | st.integers(1, 40))
    scale, zero_point = parameters(x.shape, format, scale_dtype, axis, block_size, seed)
    zero_point = zero_point if data.draw(st.booleans()) else None
    assert_round_trip(x, format, scale, zero_point, axis=axis or 0, block_size=block_size)


@pytest.mark.parametrize(("axis", "block_size"), [(None, 0), (0, 0), (1, 0), (0, 32), (1, 32)])
def test_split_among_threads(axis, block_size):
    scale, zero_point = parameters(LARGE, "int8", "float32", axis, block_size)
    x = weights(LARGE) * 100
    assert_round_trip(x, "int8", scale, zero_point, axis=axis or 0, block_size=block_size)


@pytest.mark.parametrize("format", ["int4", "uint4", "int2", "uint2", "int8", "uint8"])
def test_the_zero_point_gives_the_format(format):
    x = np.linspace(-200, 300, 1001, dtype=np.float32)
    scale, zero_point = np.array(0.7, np.float32), np.array(1).astype(format)
    codes = assert_parity("quantize_linear", x, scale, zero_point)
    assert (codes.min(), codes.max()) == (ml_dtypes.iinfo(format).min, ml_dtypes.iinfo(format).max)
    assert_parity("dequantize_linear", codes.astype(format), scale, zero_point)


def test_the_default_format_is_uint8():
    assert_same(nqk.quantize_linear(np.float32([-1, 2, 300]), 1.0), np.uint8([0, 2, 255]))


def test_int32_is_read_as_float32():
    integers, scale = random_bits(1000, np.int32), np.array(1.7e7, np.float32)
    expected = reference.quantize_linear(integers.astype(np.float32), scale, format="int8")
    assert_same(nqk.quantize_linear(integers, scale, format="int8"), expected, integers)
    assert_parity("dequantize_linear", integers, scale)


def test_a_python_scale_takes_the_working_type():
    x = np.float32([2.25, 0.75, 1.05])
    codes = nqk.quantize_linear(x, 0.3)
    assert_same(codes, reference.quantize_linear(x, np.array(0.3)), x)
    assert_same(nqk.dequantize_linear(codes, 0.3), codes * np.float32(0.3))


def test_a_float64_scale_restores_float64():
    assert_parity("dequantize_linear", np.arange(256, dtype=np.uint8), np.array(0.1), np.uint8(9))
