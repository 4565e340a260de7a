import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nqk
from tests.support.cases import NARROW_INTEGERS, blocks, finite_floats, weights
from tests.support.compare import assert_same

each_symmetry = pytest.mark.parametrize("symmetric", [False, True])


def assert_within_half_a_step(library, x, q):
    scale = q.scale.astype(np.float64)
    assert np.isfinite(scale).all() and (scale > 0).all()
    for axis, size in enumerate(q.block):
        scale = scale.take(np.arange(x.shape[axis]) // size, axis)
    exact, restored = x.astype(np.float64), library.dequantize(q).astype(np.float64)
    float_rounding = 2**-22 * (abs(exact) + scale)
    assert (abs(exact - restored) <= scale / 2 + float_rounding).all()
    assert not restored[exact == 0].any()


@given(st.data(), finite_floats("float32"), st.sampled_from(NARROW_INTEGERS), st.booleans())
def test_every_element_is_within_half_a_step(data, x, format, symmetric):
    x = np.clip(x, -1e38, 1e38)
    q = nqk.quantize(x, format, block=data.draw(blocks(x.shape)), symmetric=symmetric)
    assert_within_half_a_step(nqk, x, q)


@pytest.mark.parametrize(
    ("format", "symmetric", "codes"),
    [
        ("int4", True, [-7, 0, 7]),
        ("uint4", True, [1, 8, 15]),
        ("int4", False, [-8, -3, 7]),
        ("uint4", False, [0, 5, 15]),
    ],
)
def test_the_span_of_the_codes(library, format, symmetric, codes):
    x = np.float32([-7, 0, 7] if symmetric else [-5, 0, 10])
    q = library.quantize(x, format, symmetric=symmetric)
    assert (q.codes.tolist(), q.scale.item(), q.zero_point.item()) == (codes, 1, codes[1])


@each_symmetry
@pytest.mark.parametrize("format", ["int8", "uint4"])
@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_an_all_zero_block(library, zero, format, symmetric):
    x = weights((3, 40))
    x[1] = zero
    q = library.quantize(x, format, block=-1, symmetric=symmetric)
    middle = 8 if symmetric and format == "uint4" else 0
    assert (q.scale[1, 0], q.zero_point[1, 0], set(q.codes[1])) == (1, middle, {middle})
    assert_same(library.dequantize(q)[1], np.zeros(40, np.float32))


@each_symmetry
@pytest.mark.parametrize("format", ["int2", "uint4", "int8"])
@pytest.mark.parametrize("importance", [None, np.ones(33)], ids=["plain", "searched"])
def test_a_constant_block_is_restored_exactly(library, format, symmetric, importance):
    x = np.float32([[5], [-5], [0.3], [500], [-128], [1e-20]]).repeat(33, axis=1)
    q = library.quantize(x, format, block=-1, symmetric=symmetric, importance=importance)
    assert_same(q.scale, abs(x[:, :1]))
    assert_same(library.dequantize(q), x, x)


@each_symmetry
@pytest.mark.parametrize(
    ("dtype", "size", "format", "scale_dtype"),
    [
        ("float16", 1e-6, "int8", "float16"),
        ("float16", 1e-6, "uint4", "float16"),
        ("bfloat16", 1e-3, "int4", "float32"),
        ("float32", 1e-44, "int8", "float32"),
        ("float16", 40000, "int8", "float16"),
        ("float32", 3e38, "int8", "float32"),
    ],
)
def test_tiny_and_huge_ranges_survive(library, dtype, size, format, scale_dtype, symmetric):
    x = (np.linspace(-1, 1, 41) * size).astype(dtype)
    q = library.quantize(x, format, symmetric=symmetric, scale_dtype=scale_dtype)
    assert q.codes[0] < q.zero_point < q.codes[-1]
    assert_within_half_a_step(library, x, q)
    assert np.isfinite(library.dequantize(q, dtype=dtype).astype(np.float64)).all()


def test_there_is_no_epsilon_floor(library):
    q = library.quantize(np.array([-1e-3, 1e-3], "bfloat16"), "int4", symmetric=True)
    assert 1.4e-4 < q.scale.item() < 1.45e-4


def test_the_scale_is_rounded_up(library):
    q = library.quantize(np.float16([0, 1]), "uint2", scale_dtype="float16")
    assert q.scale.item() == 0.33349609375  # the nearest to 1/3 is 0.333251953125


@pytest.mark.parametrize(("values", "zero_point"), [([-1, -0.95], 15), ([1, 1.5, 2], 0)])
def test_a_one_signed_block(library, values, zero_point):
    x = np.float32(values)
    q = library.quantize(x, "uint4")
    assert q.zero_point.item() == zero_point
    assert_within_half_a_step(library, x, q)


def test_the_outermost_code_is_clamped_to_the_output_type(library):
    q = library.quantize(np.float16([-65504, 65504]), "int4", symmetric=True, scale_dtype="float16")
    assert abs(library.dequantize(q)).max() > 65504
    assert abs(library.dequantize(q, dtype="float16")).max() == 65504


def test_order_of_operations(library):
    codes = library.quantize_linear(np.float32([0.5, 1.5, 2.5]), np.float32(1), np.uint8(1))
    assert codes.tolist() == [1, 3, 3]
    assert library.quantize_linear(np.float32([2.25]), np.float32(0.3)).tolist() == [7]


def test_saturation_given_the_scale(library):
    x = np.float32([-129, 3e9, np.inf, -np.inf])
    assert_same(
        library.quantize_linear(x, np.float32(1), np.int8(0)), np.int8([-128, 127, 127, -128])
    )


def test_dequantize_linear_overflows_to_infinity(library):
    restored = library.dequantize_linear(np.int8([1, 2, -2]), np.float16(40000))
    assert_same(restored, np.float16([40000, np.inf, -np.inf]))


@pytest.mark.parametrize("shape", [(16, 32), (1, 64), (1, 3, 3, 3), (5,), ()], ids=str)
@pytest.mark.parametrize("axis", [0, 1, 7])
def test_one_element_means_per_tensor(shape, axis):
    x, scale = weights(shape), np.float32(0.01)
    codes = np.asarray(np.clip(np.rint(x / scale) + 3, -128, 127), np.int8)
    restored = np.asarray((codes.astype(np.float32) - np.float32(3)) * scale)
    for scale_shape, zero_shape in [((), ()), ((1,), (1,)), ((), (1,)), ((1,), ())]:
        parameters = np.full(scale_shape, scale), np.full(zero_shape, 3, np.int8)
        assert_same(nqk.quantize_linear(x, *parameters, axis=axis), codes, x)
        assert_same(nqk.dequantize_linear(codes, *parameters, axis=axis), restored, codes)


def test_a_short_last_group_counts(library):
    x = weights((2, 4304))
    q = library.quantize(x, "uint4", block=32)
    assert q.scale.shape == q.zero_point.shape == (2, 135)
    assert_same(q.codes[:, -16:], library.quantize(x[:, -16:], "uint4", block=-1).codes)


def test_odd_counts_pack(library):
    assert library.pack_bits(np.uint8([1, 2, 3]), 4).tobytes() == b"\x21\x03"


def test_widening_first_changes_nothing(library):
    x = weights((40, 100), "bfloat16")
    for options in ({"block": 32}, {"block": (-1, 1)}, {"importance": np.arange(100.0)}):
        direct = library.quantize(x, "int4", **options)
        assert_same(direct, library.quantize(x.astype(np.float32), "int4", **options), x)


@each_symmetry
def test_importance_lowers_the_weighted_error_and_never_raises_it(library, symmetric):
    x, importance = weights((200, 64)), np.random.default_rng(0).lognormal(0, 1.5, 64)

    def row_errors(**search):
        q = library.quantize(x, "int3", block=-1, symmetric=symmetric, **search)
        return (x - library.dequantize(q)).astype(np.float64) ** 2 @ importance

    plain, searched = row_errors(), row_errors(importance=importance)
    assert (searched <= plain * (1 + 1e-12)).all()
    assert searched.sum() < 0.8 * plain.sum()


def test_importance_of_zero_is_as_good_as_none(library):
    x = weights((9, 64))
    plain = library.quantize(x, "uint4", block=32)
    assert_same(library.quantize(x, "uint4", block=32, importance=np.zeros(64)), plain, x)
