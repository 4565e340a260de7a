"""The rules for block formats in docs/numerics.md, and their bad input."""

import dataclasses
import pickle
import re

import numpy as np
import pytest

import nqk
from tests import reference
from tests.api.test_memory_layouts import WRITABLE, each_layout, read_only
from tests.support.block_cases import (
    BLOCK_FORMATS,
    SEARCHED,
    bell,
    each_codebook,
    each_format,
    each_searched_format,
    ignoring_clipping,
    importances,
    random_blocks,
)
from tests.support.compare import THREAD_COUNTS, assert_same, threads

REFUSED = nqk.QuantizationError, reference.Refused
UNSEARCHED = [name for name in BLOCK_FORMATS if name not in SEARCHED]
X = bell((5, 512))


def block(format, *first):
    x = np.zeros(nqk.FORMATS[format].block_size, np.float32)
    x[: len(first)] = first
    return x


def hex_of(library, format, *first):
    return library.quantize(block(format, *first), format).data.tobytes().hex().upper()


def test_first_of_equal_magnitudes_sets_the_sign(library):
    assert hex_of(library, "q4_0", 1, -1) == "00B0808F" + "88" * 14
    assert hex_of(library, "q4_0", -1, 1) == "0030808F" + "88" * 14


def test_ties(library):
    assert hex_of(library, "q8_0", 127, 2.5, -2.5, 0.49999997)[:12] == "003C7F03FD00"
    assert hex_of(library, "q4_0", -8, 2.5, -2.5)[:10] == "003C808B86"
    assert hex_of(library, "q2_0", 1, 0.5, -0.5, 0.49999997, -1)[:10] == "003C4A5455"


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        ("q8_0", "00" * 34),
        ("q4_0", "0080" + "00" * 16),
        ("q4_1", "00" * 20),
        ("q5_0", "0080" + "00" * 20),
        ("q5_1", "00" * 24),
        ("q2_0", "0000" + "55" * 16),
        ("tq1_0", "80" * 48 + "7F" * 4 + "0000"),
        ("tq2_0", "55" * 64 + "0000"),
    ],
    ids=lambda value: value[:5],
)
def test_overflowing_reciprocal(library, format, expected):
    assert hex_of(library, format, 1e-39) == expected


@each_format
@ignoring_clipping
@pytest.mark.parametrize("value", [0, 1e-45, 1e-38, 2e-38, -1e-20])
def test_tiny_values_restore_to_about_zero(library, format, value):
    restored = library.dequantize(library.quantize(block(format, value), format))
    assert abs(restored).max() <= 2 * abs(value)


@each_codebook
@pytest.mark.parametrize("value", [0.02, -1, 3000])
def test_a_constant_block_of_codewords_loses_only_its_scales_rounding(library, format, value):
    restored = library.dequantize(library.quantize(np.full(256, value, np.float32), format))
    assert restored == pytest.approx(value, rel=2e-3)


@each_codebook
def test_weights_of_no_importance_are_still_restored_roughly(format):
    importance = np.where(np.arange(512) % 4, 1e12, 0)
    error = nqk.dequantize(nqk.quantize(X, format, importance=importance)) - X
    assert np.sum(error[:, ::4] ** 2) < 2 * np.sum(X[:, ::4] ** 2)


@pytest.mark.parametrize(
    ("largest", "exponent"),
    [(7.9999995, "80"), (7.999999, "7F"), (8, "80"), (2e-38, "00"), (0, "00"), (3.4e38, "FC")],
)
def test_mxfp4_exponent(library, largest, exponent):
    assert hex_of(library, "mxfp4", largest)[:2] == exponent


@pytest.mark.parametrize(
    ("format", "fits", "too_large"),
    [("q8_0", 8.32e6, 1e7), ("q4_0", 524159, 524160), ("tq2_0", 65519, 65520)],
)
def test_scale_past_float16(library, format, fits, too_large):
    assert np.isfinite(library.dequantize(library.quantize(block(format, fits, 1), format))).all()
    with pytest.raises(REFUSED):
        library.quantize(block(format, too_large, 1), format)


@pytest.mark.parametrize(
    ("format", "value"), [("q4_1", 7e4), ("q5_1", -7e4), ("q2_k", -1e6), ("q4_k", -5e6)]
)
def test_minimum_past_float16(library, format, value):
    with pytest.raises(REFUSED):
        library.quantize(np.full(256, value, np.float32), format)


@pytest.mark.parametrize("format", [name for name in BLOCK_FORMATS if name != "mxfp4"])
@pytest.mark.parametrize("value", [2.0**30, 2.0**31, -3e38])
def test_too_large_a_value_names_its_block(format, value):
    if format == "nvfp4" and value == 2.0**30:
        value += 128
    x, size = bell((40, 1024)), nqk.FORMATS[format].block_size
    x[21, 3 * size + 7] = x[39, 0] = value
    for count in THREAD_COUNTS:
        where = re.escape(f"index (21, {3 * size})")
        with threads(count), pytest.raises(nqk.QuantizationError, match=f"{where}.*{format}"):
            nqk.quantize(x, format)


def test_first_block_at_fault_is_named_whatever_its_fault():
    x = bell((4, 32))
    x[1, 0], x[3, 0] = 1e7, 1e30
    with pytest.raises(nqk.QuantizationError, match=re.escape("index (1, 0)")):
        nqk.quantize(x, "q8_0")


def test_nvfp4_warns_when_its_scales_vanish():
    x = np.random.default_rng(0).standard_normal((64, 1024), np.float32)
    x[:9] = 0
    nqk.quantize(x * np.float32(0.02), "nvfp4")
    x[9, 0] = 100  # The largest weight alone does not show the loss.
    with pytest.warns(nqk.QuantizationWarning, match=r"lose \d\d% of it; .*fp4:16:fp8"):
        nqk.quantize(x * np.float32(0.002), "nvfp4")


def test_nvfp4_warns_when_it_clips():
    assert nqk.dequantize(nqk.quantize(block("nvfp4", 2784), "nvfp4"))[0] == 2688
    with pytest.warns(nqk.QuantizationWarning, match="2785.*2688") as caught:
        q = nqk.quantize(block("nvfp4", -2785), "nvfp4")
    assert nqk.dequantize(q)[0] == -2688
    assert caught[0].filename == __file__


@each_format
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_first_non_finite_value_is_named(format, bad):
    for importance in [None] + [np.ones(512), np.arange(512) // 256] * (format in SEARCHED):
        for index in [(0, 0), (2, 77), (4, 511)]:
            x = X.copy()
            x[index] = x[4, 511] = bad
            with pytest.raises(nqk.QuantizationError, match=re.escape(f"index {index}")):
                nqk.quantize(x, format, importance=importance)


def test_float64_is_rounded_to_float32_first(library):
    x = block("q8_0").astype(np.float64)
    x[:2] = 127, 2.5 - 1e-12
    assert library.quantize(x, "q8_0").data[3] == 3
    x[0] = 1e39
    with pytest.raises(REFUSED):
        library.quantize(x, "q8_0")


@each_searched_format
def test_no_importance_at_all_is_as_good_as_none_given(library, format):
    plain = library.quantize(X, format).data
    assert_same(library.quantize(X, format, importance=np.zeros(512)).data, plain)

    importance, half = importances(512)["uneven"], plain.shape[1] // 2
    weighted = library.quantize(X, format, importance=importance).data
    importance[:256] = 0
    mixed = library.quantize(X, format, importance=importance).data
    assert_same(mixed, np.hstack([plain[:, :half], weighted[:, half:]]))


@each_searched_format
def test_importance_lowers_the_weighted_error(format):
    importance = importances(512)["uneven"]
    results = (nqk.quantize(X, format, importance=given) for given in (None, importance))
    plain, weighted = (np.sum(importance * (nqk.dequantize(q) - X) ** 2) for q in results)
    assert weighted < plain


@pytest.mark.parametrize(
    ("importance", "message"),
    [
        (np.full(512, 2.0**51), "at most"),
        (np.full(512, 1e300), "at most"),
        (-np.ones(512), "negative"),
        (np.full(512, np.nan), "finite"),
        (np.ones(256), r"\(256,\).*\(512,\)"),
    ],
)
def test_bad_importance(importance, message):
    with pytest.raises(ValueError, match=f"importance.*{message}"):
        nqk.quantize(X, "q4_k", importance=importance)


@pytest.mark.parametrize("format", UNSEARCHED)
def test_importance_needs_a_search(format):
    with pytest.raises(ValueError, match=f"{format}.*importance"):
        nqk.quantize(X, format, importance=np.ones(512))


@each_format
@pytest.mark.parametrize(
    ("option", "value"), [("block", 32), ("symmetric", True), ("scale_dtype", "float16")]
)
def test_options_that_the_format_fixes(format, option, value):
    with pytest.raises(ValueError, match=f"{format}.*{option}"):
        nqk.quantize(X, format, **{option: value})


@each_format
@pytest.mark.parametrize("shape", [(), (16,), (256, 257), (0, 5)], ids=str)
def test_rows_must_fill_their_blocks(format, shape):
    size = nqk.FORMATS[format].block_size
    with pytest.raises(ValueError, match=f"{re.escape(str(shape))}.*{format}.* {size} "):
        nqk.quantize(np.ones(shape, np.float32), format)


def test_names():
    assert nqk.quantize(X, "Q4_K").format == "q4_k"
    with pytest.raises(ValueError, match=r"q4k.*q4_k"):
        nqk.quantize(X, "q4k")


@pytest.mark.parametrize("shape", [(0,), (0, 64), (3, 0), (32,), (2, 1, 3, 64)], ids=str)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_shapes(shape, is_weighted):
    x, importance = bell(shape), np.ones(shape[-1]) if is_weighted else None
    q = nqk.quantize(x, "q4_0", importance=importance)
    assert (q.shape, q.nbytes) == (shape, x.size // 32 * 18)
    assert_same(q, reference.quantize(x, "q4_0", importance=importance))
    assert_same(nqk.dequantize(q), reference.dequantize(q))


@each_layout
def test_memory_layouts(lay):
    importance = importances(512)["uneven"]
    q = nqk.quantize(X, "q4_0", importance=importance)
    assert_same(nqk.quantize(lay(X), "q4_0", importance=lay(importance)), q)
    assert_same(nqk.dequantize(nqk.BlockTensor(lay(q.data), "q4_0")), nqk.dequantize(q))


def test_broadcast_input():
    x = np.broadcast_to(X[0], X.shape)
    assert_same(nqk.quantize(x, "q4_0"), nqk.quantize(x.copy(), "q4_0"))


@pytest.mark.parametrize("lay", WRITABLE.values(), ids=WRITABLE)
def test_layouts_of_out(lay):
    q, out = nqk.quantize(X, "q4_0"), lay(np.ones_like(X))
    assert nqk.dequantize(q, out=out) is out
    assert_same(out, nqk.dequantize(q))


def test_bad_out_is_left_alone():
    memory = np.ones_like(X)
    data = memory.reshape(-1).view(np.uint8)[: 5 * 288].reshape(5, 288)
    wrong = np.ones((5, 256), "f4"), np.ones(X.shape, "f2"), read_only(memory), memory
    for out in wrong:
        with pytest.raises(ValueError, match="out"):
            nqk.dequantize(nqk.BlockTensor(data, "q4_0"), out=out)
        assert (out == 1).all()


def test_value_past_a_16_bit_output(library):
    with pytest.raises(REFUSED):
        library.dequantize(library.quantize(block("q8_0", 1e5), "q8_0"), dtype="float16")


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_stored_nan_and_infinity_are_passed_on(library, dtype):
    data = np.ones((2, 34), np.uint8)
    data[:, :2] = np.array([[np.inf], [np.nan]], "<f2").view(np.uint8)
    restored = library.dequantize(nqk.BlockTensor(data, "q8_0"), dtype=dtype)
    assert np.isposinf(restored[0]).all()
    assert np.isnan(restored[1]).all()


def test_block_tensor_is_a_frozen_value():
    q = random_blocks("q4_k", 3)
    assert repr(q) == "BlockTensor(q4_k, shape=(3, 256))"
    assert_same(pickle.loads(pickle.dumps(q)), q)
    with pytest.raises(dataclasses.FrozenInstanceError):
        q.format = "q4_0"


@pytest.mark.parametrize(
    ("data", "format", "error", "message"),
    [
        (np.zeros(143, np.uint8), "q4_k", ValueError, r"\(143,\).*144"),
        (np.zeros((), np.uint8), "q4_k", ValueError, "144"),
        (np.zeros(144, np.float32), "q4_k", TypeError, "float32"),
        (np.zeros(144, np.uint8), "int4", ValueError, "int4.*q4_k"),
    ],
)
def test_block_tensor_checks_what_it_is_given(data, format, error, message):
    with pytest.raises(error, match=message):
        nqk.BlockTensor(data, format)


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    """The input's pages are never written but for its ends, so they take no memory."""
    x = np.zeros((2**23 + 1, 256), np.float16)
    x[0], x[-1] = X[0, :256], X[1, :256]
    q = nqk.quantize(x, "tq1_0")
    assert_same(q.data[[0, -2, -1]], reference.quantize(x[[0, -2, -1]], "tq1_0").data)
    x[-1, 9] = np.nan
    with pytest.raises(nqk.QuantizationError, match=re.escape(f"({2**23}, 9)")):
        nqk.quantize(x, "tq1_0")
