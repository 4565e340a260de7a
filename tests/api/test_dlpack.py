"""Inputs that have only DLPack."""

import numpy as np
import pyarrow
import pytest

import nqk
from tests.support.cases import weights
from tests.support.compare import assert_same
from tests.support.dlpack import Exported, OldExported

X = weights((8, 64), "float32")


@pytest.mark.parametrize("kind", [Exported, OldExported])
def test_every_function_takes_them(kind):
    scale, codes = np.ones(64, np.float32), np.arange(64, dtype=np.int8)
    for call in (
        lambda wrap: nqk.round(wrap(X.T)),
        lambda wrap: nqk.cast(wrap(X), "bf16"),
        lambda wrap: nqk.quantize(wrap(X), "q4_0", importance=wrap(scale)),
        lambda wrap: nqk.quantize_linear(
            wrap(codes.astype("i4")), wrap(scale), wrap(codes), axis=0
        ),
        lambda wrap: nqk.dequantize_linear(wrap(codes), wrap(scale), axis=0),
        lambda wrap: nqk.pack_bits(wrap(codes), 8),
        lambda wrap: nqk.gptq(wrap(X), wrap(np.eye(64)), "uint4:32").tensor,
    ):
        assert_same(call(kind), call(np.asarray))


def test_their_memory_is_shared():
    data = np.zeros((2, 18), np.uint8)
    assert np.shares_memory(nqk.BlockTensor(Exported(data), "q4_0").data, data)


def test_another_device_is_named():
    array = Exported(X)
    array.__dlpack_device__ = lambda: (2, 0)
    with pytest.raises(ValueError, match="device type 2; move it to the CPU"):
        nqk.round(array)


def test_an_array_that_dlpack_cannot_describe_is_still_read():
    assert_same(nqk.round(pyarrow.array([1.25, 2.5])), np.array([1.0, 2.0]))
    assert np.isnan(nqk.round(pyarrow.array([1.25, None]))[1])


def test_an_array_of_another_device_that_numpy_can_read():
    array = Exported(X)
    array.__dlpack_device__, array.__array_interface__ = lambda: (8, 0), X.__array_interface__
    assert_same(nqk.round(array), nqk.round(X))


def test_a_symmetric_results_scales_give_its_codes():
    x = np.random.default_rng(0).standard_normal((64, 96), np.float32)
    q = nqk.quantize(x, "int4:32:symmetric", importance=np.ones(96))
    codes = nqk.quantize_linear(x, q.scale, format=f"{q.format}:symmetric", block=q.block)
    assert_same(codes, q.codes)
