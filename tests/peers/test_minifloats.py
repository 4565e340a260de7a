"""The reference's minifloats against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

from tests import reference
from tests.support.cases import (
    FLOATS,
    MINIFLOATS,
    around_ties,
    boundary_grid,
    storable,
    weights,
    widened,
    without_nans,
)
from tests.support.compare import assert_same

each_format = pytest.mark.parametrize("format", MINIFLOATS)


def clipped(x, format):
    largest = np.float32(ml_dtypes.finfo(format).max)
    return np.clip(x, -largest, largest)


@each_format
@pytest.mark.parametrize("source", FLOATS + MINIFLOATS)
def test_narrowing(source, format):
    x = boundary_grid(source)
    if source in FLOATS:
        x = np.concatenate([x, around_ties(format, source)])
    x = storable(x, format)
    with np.errstate(all="ignore"):
        if source == "float64":  # ml_dtypes may round twice, by way of float32
            x = x[(x.astype(np.float32) == x) | np.isnan(x)]
        # The casts that it has between its own types go through float32 too.
        wide = x.astype(np.float32) if source in MINIFLOATS else x
        plain, saturated = wide.astype(format), clipped(widened(x), format).astype(format)
    assert_same(reference.cast(x, format), plain, x)
    assert_same(reference.cast(x, format, saturate=True), saturated, x)


@each_format
@pytest.mark.parametrize("target", FLOATS)
def test_widening_every_code(target, format):
    codes = boundary_grid(format)
    assert_same(reference.cast(codes, target), codes.astype(target), codes)


@each_format
def test_scaled_codes(format):
    x = weights((40, 64))
    q = reference.quantize(x, format, block=-1)
    step = widened(abs(x).max(axis=1, keepdims=True)) / float(ml_dtypes.finfo(format).max)
    assert ((np.nextafter(q.scale, 0) < step) & (step <= q.scale)).all()
    assert_same(q.codes, (x / q.scale).astype(format), x)
    assert_same(q.zero_point, np.zeros((40, 1), format))
    assert_same(reference.dequantize(q), q.codes.astype(np.float32) * q.scale, q.codes)


@each_format
def test_given_scales(format):
    x, scale = without_nans(boundary_grid("float32")), np.array(0.3, np.float32)
    with np.errstate(all="ignore"):
        for saturate, quotient in ((False, x / scale), (True, clipped(x / scale, format))):
            codes = reference.quantize_linear(x, scale, format=format, saturate=saturate)
            assert_same(codes, quotient.astype(format), x)
