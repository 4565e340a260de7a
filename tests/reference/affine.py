"""Affine quantization and packing."""

from dataclasses import dataclass

import numpy as np

from tests.reference.binding import (
    NF4,
    Layout,
    check,
    code_format,
    dense,
    ffi,
    float_format,
    lib,
    pointer,
)
from tests.reference.elementwise import E8M0, MINIFLOAT_SPECIALS, any_float_format, cast

_MINIFLOATS = {name: any_float_format(name) for name in MINIFLOAT_SPECIALS}


@dataclass(frozen=True)
class Affine:
    """The fields of nqk.AffineTensor."""

    codes: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray
    format: str
    block: tuple
    group_index: np.ndarray | None = None
    global_scale: float | None = None


def _code_format(name, symmetric=False, *, saturate=True, has_zero_point=False):
    if name not in _MINIFLOATS:
        return code_format(name, symmetric)
    bits = lib.ref_width(_MINIFLOATS[name])
    fields = bits, True, True, _MINIFLOATS[name], saturate, has_zero_point and bits < 8
    return ffi.new("ref_codes *", fields), np.dtype(name)


def _as_codes(integers, dtype):
    if dtype.name in _MINIFLOATS:
        return integers.astype(np.uint8).view(dtype)
    return integers.astype(dtype)


def _integers(array):
    if array is not None and np.asarray(array).dtype.name in _MINIFLOATS:
        array = array.view(np.uint8)
    return pointer(None if array is None else dense(array, np.int32), "int32_t")


def _microscale(x, format, scale_dtype, block, global_scale=None):
    x, is_mx = cast(x, np.float32), scale_dtype == E8M0
    layout = Layout(x.shape, block or (32 if is_mx else 16))
    scale, codes = np.empty(layout.grid, scale_dtype), np.empty(x.shape, np.int32)
    if not is_mx:
        global_scale = global_scale or lib.ref_global_scale(pointer(x, "float"), x.size)
    source = pointer(x, "float"), layout.record, _MINIFLOATS[format], global_scale or 0
    check(lib.ref_microscale(*source, pointer(scale, "uint8_t"), _integers(codes)))
    arrays = _as_codes(codes, np.dtype(format)), scale, np.zeros(layout.grid, format)
    return Affine(*arrays, format, layout.block, None, global_scale)


def quantize(x, format, *, block=None, symmetric=False, scale_dtype=None, importance=None, **more):
    x = dense(x)
    if np.dtype(scale_dtype).itemsize == 1:
        return _microscale(x, format, np.dtype(scale_dtype), block, **more)
    layout = Layout(x.shape, block)
    record, code_dtype = _code_format(format, symmetric)
    scale = np.empty(layout.grid, scale_dtype or np.float32)
    codes, zero_point = np.empty(x.shape, np.int32), np.empty(layout.grid, np.int32)
    weights = pointer(None if importance is None else dense(importance, np.float64), "double")
    source = float_format(x.dtype), pointer(x), layout.record
    outputs = pointer(scale), _integers(zero_point), _integers(codes)
    check(lib.ref_quantize(*source, record, float_format(scale.dtype), weights, *outputs))
    return Affine(
        _as_codes(codes, code_dtype), scale, _as_codes(zero_point, code_dtype), format, layout.block
    )


def _parameters(layout, scale, zero_point):
    scale = dense(scale).reshape(layout.grid)
    zero_point = np.zeros(layout.grid) if zero_point is None else zero_point
    return float_format(scale.dtype), pointer(scale), _integers(zero_point.reshape(layout.grid))


def _decode(codes, layout, group_index, scale, zero_point, dtype, clamp, table=ffi.NULL):
    out = np.empty(codes.shape, dtype)
    minifloat = _MINIFLOATS.get(codes.dtype.name, table)
    source = _integers(codes), minifloat, layout.record, _integers(group_index)
    parameters = _parameters(layout, scale, zero_point)
    check(lib.ref_affine_decode(*source, *parameters, float_format(out.dtype), clamp, pointer(out)))
    return out


def dequantize(q, *, dtype="float32"):
    layout = Layout(q.codes.shape, q.block)
    scale, table = q.scale, NF4 if q.format == "nf4" else ffi.NULL
    if scale.itemsize == 1:
        with np.errstate(under="ignore"):
            scale = cast(scale, np.float32) / np.float32(q.global_scale or 1)
    return _decode(q.codes, layout, q.group_index, scale, q.zero_point, dtype, True, table)


def _onnx_layout(shape, scale, axis, block_size):
    if scale.size == 1:
        return Layout(shape, None)
    block = [1 if block_size else -1] * len(shape)
    block[axis] = block_size or 1
    return Layout(shape, tuple(block))


def quantize_linear(x, scale, zero_point=None, *, format=None, axis=1, block_size=0, saturate=True):
    x = dense(x)
    layout = _onnx_layout(x.shape, scale, axis, block_size)
    format = format or ("uint8" if zero_point is None else zero_point.dtype.name)
    record, code_dtype = _code_format(
        format, saturate=saturate, has_zero_point=zero_point is not None
    )
    codes = np.empty(x.shape, np.int32)
    source = float_format(x.dtype), pointer(x), layout.record
    parameters = _parameters(layout, scale, zero_point)
    check(lib.ref_affine_encode(*source, record, *parameters, _integers(codes)))
    return _as_codes(codes, code_dtype)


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
