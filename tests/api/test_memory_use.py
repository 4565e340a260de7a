"""Peak memory: the output plus 5%, and for GPTQ the output plus two Hessians."""

import tracemalloc

import numpy as np
import pytest

import nqk
from tests.support.cases import hessian_of, weights
from tests.support.compare import threads

SIDE = 2048


@pytest.fixture(scope="module")
def inputs():
    x = np.tile(weights((64, SIDE)), (SIDE // 64, 1))
    return {"float32": x, "bfloat16": x.astype("bfloat16")}


def traced(call):
    """(result, peak bytes) of a second call, because the first may compile."""
    with threads(2):
        call()
        tracemalloc.start()
        try:
            return call(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


def size_of(result):
    if isinstance(result, np.ndarray):
        return result.nbytes
    return result.codes.nbytes + result.scale.nbytes + result.zero_point.nbytes


def assert_lean(call):
    result, peak = traced(call)
    assert size_of(result) <= peak <= 1.05 * size_of(result)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rounding_and_casts(inputs, dtype):
    assert_lean(lambda: nqk.round(inputs[dtype]))
    assert_lean(lambda: nqk.cast(inputs[dtype], "float16"))


@pytest.mark.parametrize("block", [None, -1, 32, (-1, 1), (32, 1), (128, 128)], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_quantize_and_dequantize(inputs, dtype, block):
    assert_lean(lambda: nqk.quantize(inputs[dtype], "uint4", block=block))
    q = nqk.quantize(inputs[dtype], "uint4", block=block)
    assert_lean(lambda: nqk.dequantize(q, dtype=dtype))


@pytest.mark.parametrize("block", [None, 32, (-1, 1)], ids=str)
def test_search(inputs, block):
    x, importance = inputs["bfloat16"], np.ones(SIDE)
    assert_lean(lambda: nqk.quantize(x, "int4", block=block, symmetric=True, importance=importance))


@pytest.mark.parametrize(("shape", "block_size"), [((), 0), ((SIDE,), 0), ((SIDE, 64), 32)])
def test_given_parameters(inputs, shape, block_size):
    x, parameters = inputs["float32"], (np.ones(shape, np.float32), np.ones(shape, np.int8))
    assert_lean(lambda: nqk.quantize_linear(x, *parameters, block_size=block_size))
    codes = np.ones(x.shape, np.int8)
    assert_lean(lambda: nqk.dequantize_linear(codes, *parameters, block_size=block_size))


def test_out_saves_the_output(inputs):
    out = np.empty((SIDE, SIDE), "bfloat16")
    assert traced(lambda: nqk.cast(inputs["float32"], "bfloat16", out=out))[1] < 0.05 * out.nbytes


@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gptq(inputs, dtype, act_order):
    weight, hessian = inputs[dtype].reshape(-1, 1024), hessian_of(1024, samples=256)
    result, peak = traced(lambda: nqk.gptq(weight, hessian, "int4", block=128, act_order=act_order))
    assert size_of(result.tensor) <= peak <= size_of(result.tensor) + 2 * hessian.nbytes
