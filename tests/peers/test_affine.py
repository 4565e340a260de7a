"""Affine quantization and packing against ONNX Runtime, ONNX and NumPy."""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from tests import reference
from tests.support.cases import weights
from tests.support.compare import assert_same

SHAPE = (5, 14, 37)
# (axis, block_size, the scale's shape)
GRANULARITIES = [(1, 0, ()), (0, 0, (5,)), (1, 0, (14,)), (-1, 0, (37,))]
GRANULARITIES += [(0, 2, (3, 14, 37)), (1, 4, (5, 4, 37)), (2, 16, (5, 14, 3))]


def run_onnx(nodes, outputs, **inputs):
    """Evaluate `nodes`; `outputs` maps names to dtypes."""
    results = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)
        for name, dtype in outputs.items()
    ]
    constants = [numpy_helper.from_array(array, name) for name, array in inputs.items()]
    graph = helper.make_graph(nodes, "test", [], results, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {})


@pytest.mark.parametrize(("axis", "block_size", "scale_shape"), GRANULARITIES)
@pytest.mark.parametrize("format", ["int8", "uint8", "int16", "uint16", "int4", "uint4"])
def test_given_parameters_match_onnx_runtime(format, axis, block_size, scale_shape):
    rng, info = np.random.default_rng(0), ml_dtypes.iinfo(format)
    # Sixteenths over eighths give many ties, and some values saturate.
    x = np.float32(np.rint(rng.normal(0, 4 * info.max, SHAPE)) / 16)
    scale = np.asarray(rng.choice([0.125, 0.25, 0.3, 0.7], scale_shape), np.float32)
    zero_point = np.asarray(rng.integers(info.min, info.max + 1, scale_shape)).astype(format)
    where = {"axis": axis, "block_size": block_size}
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["codes"], **where),
        helper.make_node("DequantizeLinear", ["codes", "scale", "zero"], ["restored"], **where),
        helper.make_node("Cast", ["codes"], ["integers"], to=helper.TensorProto.INT32),
    ]
    outputs = {"integers": np.int32, "restored": np.float32}
    integers, restored = run_onnx(nodes, outputs, x=x, scale=scale, zero=zero_point)

    codes = reference.quantize_linear(x, scale, zero_point, **where)
    assert_same(codes.astype(np.int32), integers, x)
    assert_same(reference.dequantize_linear(codes, scale, zero_point, **where), restored, codes)


@pytest.mark.parametrize("values", [[-2, 0.3, 1.5, 5.96875], [1, 2, 3.984375], [-255, -7.5, -3]])
def test_derived_parameters_match_onnx_runtime_where_the_step_is_exact(values):
    x = np.float32(values)
    node = helper.make_node("DynamicQuantizeLinear", ["x"], ["codes", "scale", "zero"])
    outputs = {"codes": np.uint8, "scale": np.float32, "zero": np.uint8}
    codes, scale, zero_point = run_onnx([node], outputs, x=x)
    expected = reference.Affine(codes, scale.reshape(1), zero_point.reshape(1), "uint8", x.shape)
    assert_same(reference.quantize(x, "uint8"), expected, x)


@pytest.mark.parametrize("scale_dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("block", [(5, 14, 37), (1, 1, 8), (2, 14, 1), (3, 4, 5)])
def test_blocks_and_scales_match_numpy_slices(block, scale_dtype):
    x = weights(SHAPE)
    q = reference.quantize(x, "int5", block=block, scale_dtype=scale_dtype)
    for index in np.ndindex(q.scale.shape):
        part = tuple(slice(i * size, (i + 1) * size) for i, size in zip(index, block, strict=True))
        low, high = min(0, float(x[part].min())), max(0, float(x[part].max()))
        scale = q.scale[index]
        below = np.nextafter(scale, scale.dtype.type(0))
        assert float(below) < (high - low) / 31 <= float(scale)
        assert q.zero_point[index] == round(-low / float(scale)) - 16
        codes = np.clip(np.rint(x[part] / np.float32(scale)) + q.zero_point[index], -16, 15)
        assert_same(q.codes[part], codes.astype(np.int8), x[part])


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 5, 6, 7, 8, 16])
def test_packing_matches_numpy(bits):
    codes = np.random.default_rng(bits).integers(0, 1 << bits, 101)
    data = np.packbits(codes[:, None] >> np.arange(bits) & 1, bitorder="little")
    assert_same(reference.pack_bits(codes, bits), data)
    assert np.array_equal(reference.unpack_bits(data, bits, count=101), codes)
    signed = np.where(codes >> bits - 1, codes - (1 << bits), codes)
    assert np.array_equal(reference.unpack_bits(data, bits, count=101, signed=True), signed)


def test_packing_matches_onnx_int4():
    codes = np.arange(-8, 7)
    stored = numpy_helper.from_array(codes.astype(ml_dtypes.int4)).raw_data
    assert reference.pack_bits(codes, 4).tobytes() == stored
