"""Indices past 2^31 and 2^32. Inputs are mostly untouched zero pages, which take no memory."""

import os

import numpy as np
import pytest

import nqk
from tests import reference
from tests.support.cases import weights
from tests.support.compare import assert_same

pytestmark = pytest.mark.slow

ROWS, COLUMNS = 2**19 + 3, 4096
TAIL = weights((6, COLUMNS), "bfloat16")  # three rows on each side of element 2^31


def needs_gigabytes(count):
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return pytest.mark.skipif(memory < count * 2**30, reason=f"needs {count} GB of memory")


@pytest.fixture
def huge():
    x = np.zeros((ROWS, COLUMNS), np.uint16).view("bfloat16")
    x[-6:] = TAIL
    return x


@needs_gigabytes(6)
def test_cast(huge):
    assert_same(nqk.cast(huge, "float16")[-6:].copy(), reference.cast(TAIL, "float16"), TAIL)


@needs_gigabytes(6)
@pytest.mark.parametrize("block", [None, 128, (-1, 1)], ids=str)
def test_quantize_and_pack(huge, block):
    q = nqk.quantize(huge, "uint4", block=block)
    expected = reference.quantize(TAIL, "uint4", block=block)
    assert_same(q.codes[-6:].copy(), expected.codes, TAIL)
    assert_same(q.scale[-6:].copy(), expected.scale)
    assert (q.codes[0] == q.zero_point[0, : COLUMNS if block == (-1, 1) else 1]).all()
    packed = reference.pack_bits(expected.codes, 4)
    assert_same(nqk.pack_bits(q.codes, 4)[-packed.size :].copy(), packed)


@needs_gigabytes(8)
@pytest.mark.parametrize(
    ("format", "importance"),
    [("q4_0", None), ("q5_1", None), ("q4_0", np.linspace(1, 2, COLUMNS))],
    ids=["streamed", "on its side", "with importance"],
)
def test_block_formats(huge, format, importance):
    q = nqk.quantize(huge, format, importance=importance)
    expected = reference.quantize(TAIL, format, importance=importance)
    assert_same(q.data[-6:].copy(), expected.data)
    restored = nqk.dequantize(q, dtype="bfloat16")[-6:].copy()
    assert_same(restored, reference.dequantize(expected, dtype="bfloat16"))


@needs_gigabytes(6)
def test_dequantize_linear():
    codes, scale = np.zeros(2**31 + 100, np.uint8), np.float16(0.3)
    codes[-200:] = np.arange(200)
    tail = nqk.dequantize_linear(codes, scale)[-200:].copy()
    assert_same(tail, reference.dequantize_linear(codes[-200:], scale))


@needs_gigabytes(6)
def test_the_index_of_a_nan(huge):
    huge[-1, 7] = np.nan
    with pytest.raises(nqk.QuantizationError, match=rf"\({ROWS - 1}, 7\)"):
        nqk.quantize(huge, "uint4", block=128)


@needs_gigabytes(12)
def test_stochastic_rounding_takes_a_new_key_at_2_to_the_32():
    x, halves = np.zeros(2**32 + 1001, np.float16), np.full(2000, 0.5, np.float16)
    x[-2000:] = halves
    tail = nqk.round(x, "stochastic", seed=9, out=x)[-2000:].copy()
    assert_same(tail, reference.round(halves, "stochastic", seed=9, first=x.size - 2000))
