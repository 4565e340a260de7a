"""The hosts' conventions, with the arguments of the drivers in nqk/compat/."""

import math

import numpy as np

from tests.reference.binding import (
    Layout,
    check,
    code_format,
    dense,
    ffi,
    float_format,
    lib,
    pointer,
)
from tests.reference.elementwise import cast
from tests.reference.solver import cholesky


def _doubles(*arrays):
    return [pointer(array, "double") for array in arrays]


def coreml_quantize(weight, block, bits, signed, symmetric, *, float_codes):
    dtype = np.float32 if weight.dtype == np.float16 and bits > 8 else weight.dtype
    record, integers = code_format(f"{'' if signed else 'u'}int{bits}", symmetric)
    layout, x = Layout(weight.shape, block), dense(weight, np.float64)
    scale, zero_point, codes = np.empty(layout.grid), np.empty(layout.grid), np.empty(x.shape)
    given = float_format(dtype), pointer(x, "double"), layout.record, record
    check(lib.host_coreml_quantize(*given, *_doubles(scale, zero_point, codes)))
    code_type = dtype if float_codes else integers
    zero_point = None if signed and symmetric else zero_point.astype(code_type)
    return codes.astype(code_type), scale.astype(dtype), zero_point


def coreml_dequantize(codes, scale, zero_point):
    def spread(array, dtype):
        for axis, length in enumerate(codes.shape):
            array = array.repeat(length // array.shape[axis], axis)
        return dense(array, dtype)

    zeros = spread(np.zeros_like(codes) if zero_point is None else zero_point, np.float32)
    levels, out = spread(codes, np.float32), np.empty(codes.shape)
    scales, result = _doubles(spread(scale, np.float64), out)
    given = pointer(levels, "float"), scales, pointer(zeros, "float")
    lib.host_coreml_dequantize(float_format(scale.dtype), *given, out.size, result)
    return out.astype(scale.dtype)


def tinytorch_quantize(x):
    x, codes, grid = dense(x, np.float64), np.empty(x.shape, np.int8), ffi.new("ref_grid *")
    check(lib.host_tinytorch_quantize(*_doubles(x), x.size, pointer(codes, "int8_t"), grid))
    return codes, grid.scale, grid.zero_point


def tinytorch_dequantize(codes, scale, zero_point):
    levels, out = dense(codes, np.float64), np.empty(codes.shape, np.float32)
    lib.host_tinytorch_dequantize(
        *_doubles(levels), out.size, scale, zero_point, pointer(out, "float")
    )
    return out


def _inverse_factor(hessian):
    """For a Hessian that needs no damping."""
    scaled = hessian.T * np.float32(2.0 ** -math.frexp(hessian.diagonal().max())[1])
    dead = np.flatnonzero(~hessian.any(axis=0))
    scaled[dead, dead] = 1
    inverse = np.zeros(hessian.shape, np.float32)
    lib.host_keras_invert(
        pointer(cholesky(scaled), "float"), len(hessian), pointer(inverse, "float")
    )
    return inverse


def keras_gptq(weights, matrix, fit, order, *, is_inverse, blocksize, group_size):
    """Codes and group indices, for columns that are solved in `order`."""
    rows, columns = weights.shape
    work, matrix = dense(weights[:, order], np.float32), dense(matrix[order][:, order], np.float32)
    feedback = pointer(matrix if is_inverse else _inverse_factor(matrix), "float")
    width = columns if group_size == -1 else group_size
    grids, codes = np.empty((rows, columns, 3), np.float32), np.empty(work.shape, np.int32)
    for first in range(0, columns, blocksize):
        last = min(first + blocksize, columns)
        for start in (column for column in range(first, last) if column % width == 0):
            for i, parameter in enumerate(fit(work[:, start : start + width].copy())):
                grids[:, start : start + width, i] = parameter
        for row in range(rows):
            given = pointer(work[row], "float"), feedback, columns, first, last
            outputs = pointer(grids[row], "float"), pointer(codes[row], "int32_t")
            check(lib.host_keras_block(*given, *outputs))
    back = np.argsort(order)
    return codes[:, back], (np.arange(columns, dtype=np.int32) // width)[back]


def bitsandbytes_quantize(x, length, levels, order):
    x = cast(x, np.float32)
    data, peaks = np.empty(-(-x.size // 2), np.uint8), np.empty(-(-x.size // length), np.float32)
    table = pointer(levels, "float"), pointer(dense(order, np.int32), "int32_t")
    outputs = pointer(peaks, "float"), pointer(data, "uint8_t")
    check(lib.host_bitsandbytes_quantize(pointer(x, "float"), x.size, length, *table, *outputs))
    return data, peaks


def bitsandbytes_dequantize(data, peaks, length, levels, out):
    values = np.empty(out.shape, np.float32)
    floats = (pointer(array, "float") for array in (levels, peaks, values))
    lib.host_bitsandbytes_dequantize(pointer(data, "uint8_t"), out.size, length, *floats)
    out[...] = cast(values, out.dtype)
