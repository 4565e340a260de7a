"""Affine quantization and packing."""

from dataclasses import dataclass

import numpy as np

from tests.reference.binding import Layout, check, code_format, dense, float_format, lib, pointer


@dataclass(frozen=True)
class Affine:
    """The fields of nqk.AffineTensor."""

    codes: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray
    format: str
    block: tuple
    group_index: np.ndarray | None = None


def _integers(array):
    return pointer(None if array is None else dense(array, np.int32), "int32_t")


def quantize(x, format, *, block=None, symmetric=False, scale_dtype=None, importance=None):
    x = dense(x)
    layout = Layout(x.shape, block)
    record, code_dtype = code_format(format, symmetric)
    scale = np.empty(layout.grid, scale_dtype or np.float32)
    codes, zero_point = np.empty(x.shape, np.int32), np.empty(layout.grid, np.int32)
    weights = pointer(None if importance is None else dense(importance, np.float64), "double")
    source = float_format(x.dtype), pointer(x), layout.record
    outputs = pointer(scale), _integers(zero_point), _integers(codes)
    check(lib.ref_quantize(*source, record, float_format(scale.dtype), weights, *outputs))
    return Affine(
        codes.astype(code_dtype), scale, zero_point.astype(code_dtype), format, layout.block
    )


def _parameters(layout, scale, zero_point):
    scale = dense(scale).reshape(layout.grid)
    zero_point = np.zeros(layout.grid) if zero_point is None else zero_point
    return float_format(scale.dtype), pointer(scale), _integers(zero_point.reshape(layout.grid))


def _decode(codes, layout, group_index, scale, zero_point, dtype, clamp):
    out = np.empty(codes.shape, dtype)
    source = _integers(codes), layout.record, _integers(group_index)
    parameters = _parameters(layout, scale, zero_point)
    check(lib.ref_affine_decode(*source, *parameters, float_format(out.dtype), clamp, pointer(out)))
    return out


def dequantize(q, *, dtype="float32"):
    layout = Layout(q.codes.shape, q.block)
    return _decode(q.codes, layout, q.group_index, q.scale, q.zero_point, dtype, clamp=True)


def _onnx_layout(shape, scale, axis, block_size):
    if scale.size == 1:
        return Layout(shape, None)
    block = [1 if block_size else -1] * len(shape)
    block[axis] = block_size or 1
    return Layout(shape, tuple(block))


def quantize_linear(x, scale, zero_point=None, *, format=None, axis=1, block_size=0):
    x = dense(x)
    layout = _onnx_layout(x.shape, scale, axis, block_size)
    format = format or ("uint8" if zero_point is None else zero_point.dtype.name)
    record, code_dtype = code_format(format)
    codes = np.empty(x.shape, np.int32)
    source = float_format(x.dtype), pointer(x), layout.record
    parameters = _parameters(layout, scale, zero_point)
    check(lib.ref_affine_encode(*source, record, *parameters, _integers(codes)))
    return codes.astype(code_dtype)


def dequantize_linear(codes, scale, zero_point=None, *, axis=1, block_size=0):
    layout = _onnx_layout(codes.shape, scale, axis, block_size)
    return _decode(codes, layout, None, scale, zero_point, scale.dtype, clamp=False)


def pack_bits(codes, bits):
    data = np.empty(-(-np.size(codes) * bits // 8), np.uint8)
    lib.ref_pack_bits(_integers(codes), np.size(codes), bits, pointer(data, "uint8_t"))
    return data


def unpack_bits(data, bits, *, count, signed=False):
    assert data.size * 8 >= count * bits
    codes = np.empty(count, np.int32)
    lib.ref_unpack_bits(pointer(dense(data), "uint8_t"), count, bits, signed, _integers(codes))
    return codes.astype(code_format(f"{'' if signed else 'u'}int{bits}")[1])
