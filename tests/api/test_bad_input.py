"""Bad input gets an error that names the cause, and nothing is written."""

import dataclasses
import re

import numpy as np
import pytest

import nqk
from tests.support.cases import LARGE, activations, each_affine_type, weights
from tests.support.compare import THREAD_COUNTS, assert_same, threads

X = weights((4, 8))
CODES = np.ones((4, 8), np.int8)
EYE = np.eye(8)
each_non_finite = pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])


def names_index(*index):
    return pytest.raises(nqk.QuantizationError, match=re.escape(str(index)))


def spoiled(x, bad, *indices):
    x = x.copy()
    for index in indices:
        x[index] = bad
    return x


@each_non_finite
@each_affine_type
@pytest.mark.parametrize("block", [None, -1, 16, (-1, 1), (2, 3)], ids=str)
def test_quantize_names_the_first_non_finite_value(dtype, formats, scale_dtype, block, bad):
    x = spoiled(weights((5, 37), dtype), bad, (2, 35), (3, 0))
    for options in ({}, {"symmetric": True}, {"importance": np.ones(37)}):
        with names_index(2, 35):
            nqk.quantize(x, formats[0], block=block, scale_dtype=scale_dtype, **options)


@pytest.mark.parametrize("count", THREAD_COUNTS)
def test_the_first_index_does_not_depend_on_threads(count):
    x = spoiled(weights(LARGE), np.nan, (200, 1000), (300, 0), (522, 1008))
    with threads(count):
        for block in (None, 32, (-1, 1)):
            with names_index(200, 1000):
                nqk.quantize(x, "int8", block=block)
        with names_index(200, 1000):
            nqk.quantize_linear(x, 1.0)


def test_an_index_is_in_the_callers_own_axes():
    with names_index(5, 2):
        nqk.quantize(spoiled(X, np.nan, (2, 5), (0, 6)).T, "int8")


def test_quantize_linear_names_the_nan_and_not_an_earlier_infinity():
    with names_index(2, 5):
        nqk.quantize_linear(spoiled(spoiled(X, np.inf, (0, 0)), np.nan, (2, 5)), 1.0)


@each_non_finite
@pytest.mark.parametrize("block", [-1, 4])
def test_gptq_names_the_first_non_finite_value(bad, block):
    with names_index(2, 5):
        nqk.gptq(spoiled(X, bad, (2, 5), (3, 0)), EYE, "int4", block=block)
    for indices in ([(2, 5), (5, 2)], [(2, 5)], [(5, 2)], [(3, 3)]):
        with names_index(*indices[0]):
            nqk.gptq(X, spoiled(EYE, bad, *indices), "int4", block=block)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30, 1e300])
def test_a_failed_add_changes_nothing(bad):
    x, hessian = activations(3000, 8), nqk.Hessian(8)
    hessian.add(x)
    before = hessian.matrix.copy()
    with pytest.raises(nqk.QuantizationError) as caught:
        hessian.add(spoiled(x.astype(np.float64), bad, (2900, 5)))
    assert ("would overflow" if np.isfinite(bad) else "(2900, 5)") in str(caught.value)
    with pytest.raises(ValueError, match=r"shape \(8, 7\); this Hessian needs \(\.\.\., 8\)"):
        hessian.add(x[:8, :7])
    assert_same(hessian.matrix, before)
    assert hessian.samples == 3000


def test_data_that_does_not_fit_a_type_names_the_type():
    huge = np.float32([[0, 1, 1e7, 2]])
    with pytest.raises(nqk.QuantizationError, match="float16"):
        nqk.quantize(huge, "int4", scale_dtype="float16")
    with pytest.raises(nqk.QuantizationError, match="float16"):
        nqk.gptq(huge, np.eye(4), "int4", block=2, scale_dtype="float16")
    with pytest.raises(nqk.QuantizationError, match="float16"):
        nqk.dequantize(nqk.quantize(huge, "int4"), dtype="float16")
    with pytest.raises(nqk.QuantizationError, match="bfloat16"):
        nqk.quantize([-1.7e308, 1.7e308], "int16", scale_dtype="bfloat16")
    with pytest.raises(nqk.QuantizationError, match="float32"):
        nqk.gptq([[1e300, 1]], np.eye(2), "int4")


# (function, arguments, options, what the message must hold)
BAD_VALUES = [
    ("round", (X, "nearest"), {}, ["nearest", "half_even"]),
    ("round", (X, "stochastic"), {"seed": -1}, ["seed", "-1"]),
    ("round", (X, "stochastic"), {"seed": 2**64}, ["seed", str(2**64)]),
    ("round", (X,), {"out": X.tolist()}, ["out", "list"]),
    ("cast", (X, "bfloat61"), {}, ["bfloat61", "bfloat16"]),
    ("cast", (X, "int8"), {}, ["int8", "float16"]),
    ("cast", (X, "float16"), {"rounding": "floor"}, ["floor", "toward_zero"]),
    ("quantize", (X, "unit4"), {}, ["unit4", "uint4"]),
    ("quantize", (X, "int9"), {}, ["int9", "int8"]),
    ("quantize", (X, "float32"), {}, ["float32", "int8"]),
    ("quantize", (X, "int4"), {"block": 0}, ["block", "0"]),
    ("quantize", (X, "int4"), {"block": -2}, ["block", "-2"]),
    ("quantize", (X, "int4"), {"block": (1, 0)}, ["block", "0"]),
    ("quantize", (X, "int4"), {"block": (1, 2, 3)}, ["(1, 2, 3)", "(4, 8)"]),
    ("quantize", (X, "int4"), {"scale_dtype": "int8"}, ["int8", "float16"]),
    ("quantize", (X, "int4"), {"importance": np.ones(5)}, ["importance", "5", "8"]),
    *(
        ("quantize", (X, "int4"), {"importance": spoiled(np.ones(8), bad, 3)}, ["importance"])
        for bad in (-1, np.nan, np.inf)
    ),
    *(
        (function, (data, *parameters), options, words)
        for function, data in (("quantize_linear", X), ("dequantize_linear", CODES))
        for parameters, options, words in [
            *(((bad,), {}, ["scale", str(bad)]) for bad in (0.0, np.nan, np.inf)),
            ((spoiled(np.ones(8, np.float32), 0, 6),), {}, ["scale", "6"]),
            ((1e-60,), {}, ["scale"]),
            ((1e60,), {}, ["scale"]),
            ((np.ones(5, np.float32),), {}, ["(5,)", "(8,)"]),
            ((np.ones(8, np.float32),), {"axis": 2}, ["axis", "2"]),
            ((np.ones(8, np.float32), np.zeros(3, np.int8)), {}, ["(3,)", "(8,)"]),
            ((np.ones((4, 2), np.float32),), {"block_size": 3}, ["(4, 2)", "(4, 3)"]),
            ((np.ones((4, 2), np.float32),), {"block_size": -4}, ["block_size", "-4"]),
        ]
    ),
    ("quantize_linear", (X, 1.0, np.uint8(16)), {"format": "uint4"}, ["16", "15"]),
    ("quantize_linear", (X, 1.0, np.int8(-9)), {"format": "int4"}, ["-9", "-8"]),
    ("pack_bits", (CODES, 9), {}, ["9", "16"]),
    ("pack_bits", (CODES, 0), {}, ["0", "16"]),
    ("pack_bits", (np.uint8([1, 16]), 4), {}, ["16", "15"]),
    ("pack_bits", (np.int8([-9, 1]), 4), {}, ["-9", "-8"]),
    ("pack_bits", (np.int8([-1, 15]), 4), {}, ["15", "7"]),
    ("pack_bits", (np.int64([2**32 + 1]), 4), {}, [str(2**32 + 1)]),
    ("unpack_bits", (np.uint8([1, 2]), 4), {"count": 5}, ["5", "2"]),
    ("unpack_bits", (np.uint8([1, 2]), 4), {"count": -1}, ["count", "-1"]),
    ("Hessian", (-1,), {}, ["columns", "-1"]),
    ("gptq", (X[0], EYE, "int4"), {}, ["(8,)"]),
    ("gptq", (X, np.eye(7), "int4"), {}, ["7", "8"]),
    ("gptq", (X, np.ones((8, 7)), "int4"), {}, ["(8, 7)", "(8, 8)"]),
    ("gptq", (X, np.triu(np.ones((8, 8))), "int4"), {}, ["symmetric"]),
    ("gptq", (X, EYE, "int4"), {"block": (2, 4)}, ["static_groups"]),
    *(("gptq", (X, EYE, "int4"), {"damp": bad}, ["damp"]) for bad in (-0.1, np.nan, np.inf)),
]


@pytest.mark.parametrize(
    ("function", "args", "options", "words"),
    BAD_VALUES,
    ids=[" ".join([row[0], *row[3]]) for row in BAD_VALUES],
)
def test_a_bad_argument_says_what_was_passed_and_what_would_fit(function, args, options, words):
    with pytest.raises(ValueError) as caught:
        getattr(nqk, function)(*args, **options)
    assert all(word in str(caught.value) for word in words), caught.value


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("scale", np.ones((4, 1), np.float32)),
        ("scale", np.zeros((4, 2), np.float32)),
        ("scale", np.full((4, 2), np.nan, np.float32)),
        ("zero_point", np.zeros((4, 1), np.int8)),
        ("zero_point", np.full((4, 2), 8, np.int8)),
        ("block", (1, 2)),
        ("group_index", np.zeros(7, np.int32)),
        ("group_index", np.full(8, 2, np.int32)),
        ("group_index", np.full(8, -1, np.int32)),
    ],
)
def test_a_tensor_whose_fields_do_not_fit(field, value):
    q = nqk.quantize(X, "int4", block=4)
    with pytest.raises(ValueError, match=field):
        nqk.dequantize(dataclasses.replace(q, **{field: value}))


@pytest.mark.parametrize("dtype", ["int64", "uint8", "bool", "complex64", "object"])
@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda x: nqk.round(x), id="round"),
        pytest.param(lambda x: nqk.cast(x, "float16"), id="cast"),
        pytest.param(lambda x: nqk.quantize(x, "int8"), id="quantize"),
        pytest.param(lambda x: nqk.quantize_linear(x, 1.0), id="quantize_linear"),
        pytest.param(lambda x: nqk.Hessian(8).add(x), id="add"),
        pytest.param(lambda x: nqk.gptq(x, EYE, "int8"), id="weight"),
        pytest.param(lambda x: nqk.gptq(X, x, "int8"), id="hessian"),
    ],
)
def test_arrays_that_are_not_floats(call, dtype):
    with pytest.raises(TypeError, match=dtype):
        call(EYE.astype(dtype))


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda: nqk.pack_bits(X, 4), id="float codes"),
        pytest.param(lambda: nqk.dequantize_linear(X, 1.0), id="float codes to restore"),
        pytest.param(lambda: nqk.dequantize(CODES), id="bare codes"),
        pytest.param(lambda: nqk.quantize(X, "int4", block=2.5), id="fractional block"),
        pytest.param(lambda: nqk.round(X, "stochastic", seed=1.5), id="fractional seed"),
        pytest.param(lambda: nqk.round([1j]), id="a complex list"),
        pytest.param(lambda: nqk.round(None), id="None"),
    ],
)
def test_arguments_of_the_wrong_kind(call):
    with pytest.raises(TypeError):
        call()
