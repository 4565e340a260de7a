"""MX, NVFP4, and casts to and from their powers of two."""

import numpy as np
import pytest

import nqk
from tests.support.cases import LARGE, boundary_grid, weights
from tests.support.compare import assert_both_refuse, assert_parity, assert_same

E8M0, E4M3, FP4 = "float8_e8m0fnu", "float8_e4m3fn", "float4_e2m1fn"
ELEMENTS = E4M3, "float8_e5m2", "float6_e2m3fn", "float6_e3m2fn", FP4
each_level = pytest.mark.parametrize("scale_dtype", [E8M0, E4M3])


def round_trip(x, format=FP4, **options):
    q = assert_parity("quantize", x, format, **options)
    assert np.isfinite(assert_parity("dequantize", q)).all()
    return q


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(("format", "scale_dtype"), [*((f, E8M0) for f in ELEMENTS), (FP4, E4M3)])
def test_boundaries(format, scale_dtype, dtype):
    grid = boundary_grid(dtype)
    with np.errstate(invalid="ignore"):
        grid = grid[np.isfinite(grid)]
    round_trip(grid[: len(grid) // 32 * 32], format, scale_dtype=scale_dtype)
    levels = np.arange(1 << nqk.FORMATS[format].bits - 1, dtype="u1").view(format).astype("f")
    levels = levels[np.isfinite(levels)]
    ties = (levels[:-1] + levels[1:]) / 2
    x = np.zeros((3 * len(ties), 32), np.float32)
    x[:, 1] = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9)])
    x[:, 0], x[:, 2] = levels[-1], -x[:, 1]
    round_trip(x.astype(dtype), format, scale_dtype=scale_dtype)


@each_level
def test_split_among_threads(scale_dtype):
    round_trip(weights((LARGE[0], 1024), "float32"), scale_dtype=scale_dtype)


@each_level
@pytest.mark.parametrize("block", [None, 5, 64, -1, (32, 1), (3, 7)])
def test_any_blocks(scale_dtype, block):
    for shape in ((37, 128), (5, 75), (0, 32)):
        round_trip(weights(shape, "float32"), block=block, scale_dtype=scale_dtype)


@pytest.mark.parametrize("size", [1e-40, 1e-30, 0.002, 1e30])
def test_nvfp4_keeps_a_tensor_of_any_size(size):
    x = (np.random.default_rng(0).standard_normal((16, 256)) * size).astype(np.float32)
    error = nqk.dequantize(round_trip(x, scale_dtype=E4M3), dtype="float64") - x
    assert np.linalg.norm(error) < 0.11 * np.linalg.norm(x.astype(float))


@each_level
def test_refusals(scale_dtype):
    for value in (np.nan, -np.inf, 1e39):
        (x := np.ones((40, 32)))[33, 7] = value
        assert_both_refuse("quantize", x, FP4, scale_dtype=scale_dtype)
    with pytest.raises(ValueError, match="no importance"):
        nqk.quantize(x, FP4, scale_dtype=scale_dtype, importance=np.ones(32))


def test_a_shared_global_scale():
    x = weights((6, 64), "float32")
    whole = nqk.quantize(x, FP4, scale_dtype=E4M3)
    part = round_trip(x[2:], scale_dtype=E4M3, global_scale=whole.global_scale)
    assert_same(nqk.dequantize(part), nqk.dequantize(whole)[2:])
    assert_both_refuse("quantize", 2 * x, FP4, scale_dtype=E4M3, global_scale=whole.global_scale)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rounding", ["half_even", "toward_zero"])
def test_casts_to_powers_of_two(dtype, rounding):
    for saturate in (False, True):
        assert_parity("cast", boundary_grid(dtype), E8M0, rounding=rounding, saturate=saturate)


def test_powers_of_two_as_ml_dtypes_has_them():
    codes = np.arange(256, dtype=np.uint8).view(E8M0)
    assert_same(assert_parity("cast", codes, "float32"), codes.astype(np.float32))
    x = np.outer(codes[1:-1].astype("f"), np.float32([1, 1.49, 1.5, 1.9, -1, 0]))
    assert_same(nqk.cast(x, E8M0), x.astype(E8M0))


def test_too_small_a_global_scale_warns():
    with pytest.warns(nqk.QuantizationWarning, match="too small for x"):
        nqk.quantize(np.full(16, 0.001, np.float32), FP4, scale_dtype=E4M3, global_scale=1)
