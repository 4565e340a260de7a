"""TinyTorch is a course, not a package, so its rules are checked from their statement."""

from functools import partial

import numpy as np
import pytest

from nqk.compat.tinytorch import dequantize_int8, quantize_int8
from tests.reference import Refused, hosts
from tests.support.cases import FLOATS, LARGE, boundary_blocks, peak, weights
from tests.support.compare import assert_same
from tests.support.host_cases import assert_twins


class Tensor:
    """Like TinyTorch's, it holds everything as float32."""

    def __init__(self, data):
        self.data = np.array(data, np.float32)


@pytest.mark.parametrize("dtype", FLOATS)
def test_parity(dtype):
    for x in (weights(LARGE, dtype), *boundary_blocks(dtype, 19)):
        calls = partial(quantize_int8, x), partial(hosts.tinytorch_quantize, x)
        if peak(x) <= np.finfo(np.float32).max:
            assert_twins(*calls)
            continue
        with pytest.raises(ValueError, match="float32's range"):
            calls[0]()
        with pytest.raises(Refused, match="NOT_FINITE"):
            calls[1]()


@pytest.mark.parametrize("dtype", ["int8", "float32", "int64"])
@pytest.mark.parametrize("scale", [0.0117, 1e-47, 3e36])
def test_dequantize_parity(dtype, scale):
    codes = np.random.default_rng(0).integers(-128, 128, LARGE).astype(dtype)
    assert_twins(
        lambda: (dequantize_int8(codes, scale, -43),),
        lambda: (hosts.tinytorch_dequantize(codes, scale, -43),),
    )


@pytest.mark.parametrize("seed", range(12))
def test_the_courses_formulas_in_numpy(seed):
    x = (weights((37, 21), seed=seed) + seed % 3 - 1) * np.float32(10.0 ** (3 * seed - 20))
    low, high = min(float(x.min()), 0), max(float(x.max()), 0)
    codes, scale, zero_point = quantize_int8(Tensor(x))
    assert (scale, zero_point) == ((high - low) / 255, np.rint(-128 - low / scale))
    expected = np.rint(x.astype(float) / scale + zero_point).clip(-128, 127).astype(np.int8)
    assert_same(codes.data, expected.astype(np.float32))
    restored = (expected.astype(float) - zero_point) * scale
    assert_same(dequantize_int8(codes, scale, zero_point).data, restored.astype(np.float32))


def test_the_zero_point_is_added_before_rounding():
    codes, scale, zero_point = quantize_int8([-1, 0.5, 1.5, 254])
    assert (codes.tolist(), scale, zero_point) == ([-128, -126, -126, 127], 1, -127)


@pytest.mark.parametrize("constant", [5, -5, 0.3, 500, 0, -128, 1e-45, -3.4e38])
def test_a_constant_comes_back(constant):
    tensor = Tensor(np.full((2, 3), constant))
    codes, scale, zero_point = quantize_int8(tensor)
    assert (type(codes), type(scale), type(zero_point)) == (Tensor, float, int)
    assert not codes.data.any()
    assert (scale, zero_point) == (abs(tensor.data[0, 0]) or 1, -np.sign(constant))
    restored = dequantize_int8(codes, scale, zero_point)
    assert type(restored) is Tensor
    assert_same(restored.data, tensor.data)


def test_a_class_that_takes_no_array_is_named():
    class Parameter(Tensor):
        def __init__(self, name, data):
            super().__init__(data)

    with pytest.raises(TypeError, match=r"cannot make a Parameter .* pass the tensor's \.data"):
        quantize_int8(Parameter("weight", [1, 2]))


def test_plain_arrays_of_any_layout():
    x = np.arange(-6, 6).reshape(3, 4)
    codes = quantize_int8(x.astype(np.float32))[0]
    assert_same(quantize_int8(x)[0], codes)
    assert_same(quantize_int8(x.astype(">f4").T)[0], codes.T)
    assert dequantize_int8(*quantize_int8(np.float32(0.3))) == np.float32(0.3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(quantize_int8, Tensor([])), "empty"),
        (partial(quantize_int8, Tensor([1, np.nan, 1])), r"NaN at index \(1,\)"),
        (partial(quantize_int8, [0, 1e300]), "float32's range"),
        (partial(dequantize_int8, [1], 0.0, 0), "scale must be positive"),
        (partial(dequantize_int8, [1], np.nan, 0), "scale must be positive"),
        (partial(dequantize_int8, [1], 1.0, 128), "zero point must be"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
