"""`nqk.scalar`, in loops that a user would write."""

import re

import numba
import numpy as np
import pytest

import nqk
from nqk import scalar
from nqk._runtime import target
from nqk._runtime.internals import settings
from tests import reference
from tests.support.cases import CAST_MODES, MINIFLOATS, MODES, boundary_grid
from tests.support.compare import assert_same, bits_of

SEED = 2**64 - 5
# One minifloat for each kind of special codes.
NARROW = "bfloat16", "float16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float4_e2m1fn"
# Each option that could change a result if it reached the steps.
HOSTILE = {"fastmath": True, "error_model": "python"}


def assert_vectorized(loop):
    """Packed instructions on wide registers, in a loop of LLVM's making that calls no step."""
    if settings.checks_bounds() or not target.HAS_AVX2:
        return
    (signature,) = loop.signatures
    assert "vector.body" in loop.inspect_llvm(signature)
    code = loop.inspect_asm(signature)
    assert re.search(
        r"\bv(?:p(?:s[rl]l|add|or|and)|round|rndscale|cvt|div|mul)\w+\s.*%[yz]mm", code
    )
    assert not re.search(r"call.*nqk", code)


def check(step, x, expected, **options):
    """`step(value, index)` must give `expected` in a vectorized loop, and in Python."""
    inner = numba.njit(inline="always")(step)

    @numba.njit(**HOSTILE | options)
    def loop(x, out):
        for i in range(len(x)):
            out[i] = inner(x[i], i)

    loop(x, out := np.empty_like(expected))
    assert_same(out, expected, x)
    assert_vectorized(loop)
    some = np.arange(0, len(x), len(x) // 200 + 1)
    assert_same(np.array([step(x[i], i) for i in some], out.dtype), expected[some], x[some])


@pytest.mark.parametrize(
    ("dtype", "mode"), [*(("float32", mode) for mode in MODES), ("float64", "half_away")]
)
def test_rounding(dtype, mode):
    x = boundary_grid(dtype)
    expected = reference.round(x, mode, seed=SEED)
    check(lambda value, i: scalar.round(value, mode, seed=SEED, index=i), x, expected)


@pytest.mark.parametrize(
    ("dtype", "name", "rounding", "saturate"),
    [
        *(("float32", name, "half_even", name == "float8_e5m2") for name in NARROW),
        *(("float32", "bfloat16", rounding, False) for rounding in CAST_MODES[1:]),
        ("float32", "float16", "half_even", True),
        ("float32", "float8_e4m3fn", "stochastic", True),
        ("float64", "float16", "half_even", False),
    ],
)
def test_narrowing(dtype, name, rounding, saturate):
    x, narrow = boundary_grid(dtype), getattr(scalar, f"to_{name}")
    is_codeless = np.isnan(x) & (nqk.FORMATS[name].bits < 8)
    options = {"rounding": rounding, "saturate": saturate, "seed": SEED}
    codes = bits_of(reference.cast(np.where(is_codeless, 0, x), name, **options))
    codes[is_codeless] = 255

    def step(value, i):
        return narrow(value, rounding=rounding, saturate=saturate, seed=SEED, index=i)

    check(step, x, codes)


@pytest.mark.parametrize("name", NARROW)
def test_widening(name):
    x, widen = boundary_grid(name), getattr(scalar, f"from_{name}")
    check(lambda bits, _: widen(bits), bits_of(x), reference.cast(x, "float32"))


@pytest.mark.parametrize(("dtype", "format"), [("float32", "int4"), ("float64", "uint16")])
def test_affine_steps(dtype, format):
    row, scale = nqk.FORMATS[format], np.dtype(dtype).type(0.37)
    ties = (np.arange(-3000, 3000, dtype=dtype) + 0.5) * scale  # A reciprocal would move some.
    x = np.concatenate([np.nextafter(ties, 0), ties, boundary_grid(dtype)])
    zero = np.array(3, row.dtype)
    codes = nqk.quantize_linear(np.where(np.isnan(x), -np.inf, x), scale, zero, format=format)
    check(lambda value, _: scalar.quantize_linear(value, scale, 3, format), x, codes)
    values = nqk.dequantize_linear(codes, scale, zero)
    check(lambda code, _: scalar.dequantize_linear(code, scale, 3), codes, values)


def test_fastmath_around_a_step_fuses_and_cancels_nothing_in_it():
    @numba.njit(**HOSTILE)
    def loop(x, scale, codes, errors):
        for i in range(len(x)):
            codes[i] = scalar.quantize_linear(x[i], scale, 0, "int16:symmetric")
            errors[i] = x[i] - scalar.dequantize_linear(codes[i], scale)

    x = (np.arange(-33000, 33000, dtype="f") + 0.5) * (scale := np.float32(0.37))
    loop(x, scale, codes := np.empty(len(x), np.int16), errors := np.empty_like(x))
    assert_same(codes, np.clip(np.rint(x / scale), -32767, 32767).astype(np.int16))
    assert_same(errors, x - codes * scale)
    assert_vectorized(loop)
    loop(x, np.float32(0), codes, errors)
    assert (codes[0], codes[-1]) == (-32767, 32767)


@pytest.mark.parametrize("name", MINIFLOATS)
def test_each_minifloat_has_its_own_steps(name):
    widen, narrow, row = (
        getattr(scalar, f"from_{name}"),
        getattr(scalar, f"to_{name}"),
        nqk.FORMATS[name],
    )
    assert widen(narrow(1e9, rounding="toward_zero")) == row.largest


def test_the_types_of_arguments():
    def steps(whole, wide, saturate):
        return (
            scalar.to_bfloat16(whole),
            scalar.to_bfloat16(wide),
            scalar.to_float16(whole, saturate=saturate),
            scalar.quantize_linear(np.float32(0.35), 0.1),
            scalar.from_float16(np.int16(-16384)),
            scalar.to_bfloat16(1.001, rounding="stochastic", seed=7, index=whole << 20) >> 1,
        )

    # Through float32, the first two would round twice, and go down.
    arguments = 2**24 + 2**16 + 1, 1 + 2.0**-8 + 2.0**-40, True
    expected = 0x4B81, 0x3F81, 0x7BFF, 4, -2.0, 0x3F80 >> 1
    assert numba.njit(steps)(*arguments) == steps(*arguments) == expected


def test_an_index_past_32_bits():
    x, first = np.full(64, 0.5, np.float32), 2**32 - 30
    rounded = [scalar.round(x[i], "stochastic", seed=1, index=first + i) for i in range(64)]
    assert_same(np.array(rounded), reference.round(x, "stochastic", seed=1, first=first))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x, name: scalar.to_bfloat16(x), "x must be a single float or integer"),
        (lambda x, name: scalar.from_bfloat16(x[0]), "bits must be a whole number"),
        (lambda x, name: scalar.round(x[0], "stochastic", seed=1), "needs a seed, and an index"),
        (lambda x, name: scalar.to_float16(x[0], rounding="ceil"), "unknown rounding mode 'ceil'"),
        (lambda x, name: scalar.quantize_linear(x[0], 1.0, 0, "nf4"), "nf4 cannot be the format"),
        (lambda x, name: scalar.quantize_linear(x[0], 1.0, 0, "int4:32"), "has no block"),
        (lambda x, name: scalar.round(x[0], name), "must be a string that is a constant"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(numba.TypingError, match=cause):
        numba.njit(call)(np.ones(2), "floor")
    with pytest.raises((TypeError, ValueError), match=cause):
        call(np.ones(2), 1)
