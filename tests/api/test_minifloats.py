"""What docs/numerics.md states of minifloats, as known values."""

import pickle

import numpy as np
import pytest

import nqk
from tests.support.cases import MINIFLOATS, from_bits, weights
from tests.support.compare import assert_same, bits_of

# The largest value, then the codes of +infinity and -infinity without `saturate`, and of each NaN.
TABLE = {
    "float8_e4m3fn": (448, [0x7F, 0xFF], [0x7F, 0xFF]),
    "float8_e4m3fnuz": (240, [0x80, 0x80], [0x80, 0x80]),
    "float8_e5m2": (57344, [0x7C, 0xFC], [0x7E, 0xFE]),
    "float8_e5m2fnuz": (57344, [0x80, 0x80], [0x80, 0x80]),
    "float6_e2m3fn": (7.5, [0x1F, 0x3F], None),
    "float6_e3m2fn": (28, [0x1F, 0x3F], None),
    "float4_e2m1fn": (6, [0x7, 0xF], None),
}
each_format = pytest.mark.parametrize("format", MINIFLOATS)


@each_format
def test_past_the_largest_value(format):
    largest, overflow, _ = TABLE[format]
    finite, infinite = np.float32([1e9, -1e9]), np.float32([np.inf, -np.inf])
    for x in (finite, infinite):
        assert bits_of(nqk.cast(x, format)).tolist() == overflow
        assert nqk.cast(x, format, saturate=True).tolist() == [largest, -largest]
    assert nqk.cast(finite, format, rounding="toward_zero").tolist() == [largest, -largest]
    assert bits_of(nqk.cast(infinite, format, rounding="toward_zero")).tolist() == overflow


@each_format
def test_nan_is_kept_or_refused_by_index(format):
    x, codes = from_bits([0, 0x7F800001, 0xFFFFFFFF], "float32"), TABLE[format][2]
    for call in (
        lambda: nqk.cast(x, format, saturate=True),
        lambda: nqk.quantize_linear(x, -2.0, format=format),
    ):
        if codes:
            assert bits_of(call())[1:].tolist() == codes
        else:
            with pytest.raises(nqk.QuantizationError, match=rf"NaN at index \(1,\).*{format}"):
                call()
    with pytest.raises(nqk.QuantizationError, match=r"NaN at index \(1,\)"):
        nqk.quantize(x, format)


@each_format
def test_negative_zero(format):
    x, sign = np.float32([-0.0, -1e-30]), 1 << nqk.FORMATS[format].bits - 1
    kept = [0, 0] if format.endswith("uz") else [sign, sign]
    assert bits_of(nqk.cast(x, format)).tolist() == kept
    assert bits_of(nqk.quantize_linear(x, 1.0, format=format)).tolist() == kept
    with_zero_point = bits_of(nqk.quantize_linear(x, 1.0, np.zeros((), format))).tolist()
    assert with_zero_point == (kept if format.startswith("float8") else [0, sign])


@each_format
def test_a_zero_point_must_be_zero(format):
    zero_point = np.array([0, 1], format)
    with pytest.raises(ValueError, match=r"zero_point is 1.* at index \(1,\)"):
        nqk.quantize_linear(np.float32([[1, 2]]), [1.0, 2.0], zero_point)
    with pytest.raises(ValueError, match=r"zero_point is 1.* at index \(1,\)"):
        nqk.dequantize_linear(np.ones((1, 2), format), [1.0, 2.0], zero_point)


@each_format
def test_zero_constant_and_full_range_blocks(format):
    largest = TABLE[format][0]
    x = np.float32([[0, 0], [-0.3, -0.3], [largest / 2, -4 * largest]])
    q = nqk.quantize(x, format, block=-1)
    assert_same(q.scale, np.float32([[1], [0.3], [4]]))
    assert_same(q.zero_point, np.zeros((3, 1), format))
    assert q.codes[:, 1].tolist() == [0, -1, -largest]
    assert_same(nqk.dequantize(q)[:, 1], x[:, 1])


@each_format
def test_a_result_pickles_and_counts_packed_bits(format):
    q = nqk.quantize(weights((4, 64)), format, block=32)
    assert q.nbytes == 256 * nqk.FORMATS[format].bits // 8 + 8 * 4
    assert_same(pickle.loads(pickle.dumps(q)), q)


def test_codes_pack_as_their_bits():
    assert nqk.pack_bits(np.array([0.5, -6, 1], "float4_e2m1fn"), 4).tolist() == [0xF1, 0x02]


def test_spare_high_bits_are_not_read():
    assert nqk.cast(from_bits([0x12, 0xFA], "float4_e2m1fn"), "float32").tolist() == [1, -1]
