"""Rounding and casts. `first` is the index of x's first element in a larger tensor."""

import numpy as np

from tests.reference.binding import dense, float_format, lib, pointer, rounding_mode


def round(x, mode="half_even", *, seed=0, first=0):
    x = dense(x)
    out = np.empty_like(x)
    lib.ref_round(
        float_format(x.dtype), pointer(x), x.size, rounding_mode(mode), seed, first, pointer(out)
    )
    return out


def cast(x, dtype, *, rounding="half_even", saturate=False, seed=0, first=0):
    x = dense(x)
    out = np.empty(x.shape, dtype)
    source = float_format(x.dtype), pointer(x), x.size
    options = rounding_mode(rounding), saturate, seed, first
    lib.ref_cast(*source, float_format(out.dtype), *options, pointer(out))
    return out
