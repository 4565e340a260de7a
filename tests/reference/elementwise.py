"""Rounding and casts. `first` is the index of x's first element in a larger tensor."""

import numpy as np

from tests.reference.binding import check, dense, ffi, float_format, lib, pointer, rounding_mode

E8M0 = np.dtype("float8_e8m0fnu")
MINIFLOAT_SPECIALS = {
    "float8_e4m3fn": lib.REF_NAN_AT_TOP,
    "float8_e4m3fnuz": lib.REF_NAN_AT_SIGN_ONLY,
    "float8_e5m2": lib.REF_IEEE,
    "float8_e5m2fnuz": lib.REF_NAN_AT_SIGN_ONLY,
    "float6_e2m3fn": lib.REF_ALL_FINITE,
    "float6_e3m2fn": lib.REF_ALL_FINITE,
    "float4_e2m1fn": lib.REF_ALL_FINITE,
}


def any_float_format(dtype):
    """The C record of a float type that may be a minifloat."""
    record = float_format(dtype)
    record.specials = MINIFLOAT_SPECIALS.get(np.dtype(dtype).name, lib.REF_IEEE)
    return record


def round(x, mode="half_even", *, seed=0, first=0):
    x = dense(x)
    out = np.empty_like(x)
    lib.ref_round(
        float_format(x.dtype), pointer(x), x.size, rounding_mode(mode), seed, first, pointer(out)
    )
    return out


def cast(x, dtype, *, rounding="half_even", saturate=False, seed=0, first=0):
    x = dense(x)
    if x.dtype == E8M0:
        x = np.vectorize(lib.ref_from_exponent, "f")(x.view(np.uint8))
    if np.dtype(dtype) == E8M0:
        convert = np.vectorize(lib.ref_to_exponent, "B")
        with np.errstate(all="ignore"):
            return convert(cast(x, "float64"), rounding_mode(rounding), saturate).view(E8M0)
    out = np.empty(x.shape, dtype)
    source = any_float_format(x.dtype), pointer(x), x.size
    options = rounding_mode(rounding), saturate, seed, first
    check(lib.ref_cast(*source, any_float_format(out.dtype), *options, pointer(out)))
    return out


def round_activations(x, activations):
    x = dense(x, np.float32)
    out = np.empty_like(x)
    block = (256, ffi.NULL) if activations == "q8_k" else (32, float_format(np.dtype("float16")))
    lib.ref_round_activations(pointer(x, "float"), x.size, *block, pointer(out, "float"))
    return out
