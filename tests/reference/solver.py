"""The Hessian, its factor and GPTQ."""

from dataclasses import dataclass

import numpy as np

from tests.reference import blocks
from tests.reference.affine import Affine
from tests.reference.binding import (
    Layout,
    Refused,
    check,
    code_format,
    dense,
    ffi,
    float_format,
    lib,
    pointer,
)
from tests.reference.elementwise import cast


@dataclass(frozen=True)
class Gptq:
    """The fields of nqk.GptqResult."""

    tensor: Affine | blocks.Blocks
    loss: float
    damp: float
    dead_columns: int


def hessian(activations):
    x = cast(activations, np.float32)
    columns = x.shape[-1]
    matrix = np.zeros((columns, columns), np.float32)
    lib.ref_hessian_add(pointer(matrix, "float"), columns, pointer(x, "float"), x.size // columns)
    return matrix


def cholesky(matrix):
    """The upper triangular R for which R R' is `matrix`."""
    factor = dense(np.triu(matrix), np.float32)
    if not lib.ref_cholesky(pointer(factor, "float"), len(factor)):
        raise Refused("REF_INDEFINITE")
    return factor


def substitute(factor, rows, is_transposed):
    """`rows` times the inverse of the factor, or of its transpose."""
    rows = np.array(rows, np.float32, order="C")
    for row in rows:
        lib.ref_substitute(pointer(factor, "float"), len(row), is_transposed, pointer(row, "float"))
    return rows


def product(left, right):
    left, right = dense(left, np.float32), dense(right, np.float32)
    out = np.empty((len(left), len(right)), np.float32)
    operands = pointer(left, "float"), len(left), pointer(right, "float"), len(right)
    lib.ref_product(*operands, left.shape[1], pointer(out, "float"))
    return out


def gptq_onto_blocks(weight, hessian, format, *, damp=0.01, act_order=False):
    """The result, and the values that the solver took the weights to have."""
    record, (rows, columns) = blocks.record_of(format), weight.shape
    data = np.empty((rows, columns // record.size * record.bytes), np.uint8)
    solved, result = np.empty(weight.shape, np.float32), ffi.new("ref_gptq_result *")
    source = pointer(weight, "float"), pointer(cast(hessian, np.float64), "double"), rows, columns
    outputs = pointer(data, "uint8_t"), pointer(solved, "float"), result
    check(lib.blk_gptq(record, *source, damp, act_order, *outputs))
    return Gptq(blocks.Blocks(data, format), result.loss, result.damp, result.dead_columns), solved


def gptq(
    weight,
    hessian,
    format,
    *,
    block=None,
    symmetric=False,
    scale_dtype=None,
    damp=0.01,
    act_order=False,
    static_groups=False,
    search_scales=False,
):
    weight = cast(weight, np.float32)
    if blocks.is_block_format(format):
        return gptq_onto_blocks(weight, hessian, format, damp=damp, act_order=act_order)[0]
    layout = Layout(weight.shape, block)
    record, code_dtype = code_format(format, symmetric)
    scale = np.empty(layout.grid, scale_dtype or np.float32)
    codes, zero_point = np.empty(weight.shape, np.int32), np.empty(layout.grid, np.int32)
    group_index = np.empty(weight.shape[1], np.int32)
    outputs = {
        "codes": pointer(codes, "int32_t"),
        "scale": pointer(scale),
        "zero_point": pointer(zero_point, "int32_t"),
        "group_index": pointer(group_index, "int32_t"),
    }
    result = ffi.new("ref_gptq_result *", outputs)
    source = pointer(weight, "float"), pointer(cast(hessian, np.float64), "double"), layout.record
    options = damp, act_order, static_groups, search_scales
    check(lib.ref_gptq(*source, record, float_format(scale.dtype), *options, result))
    tensor = Affine(
        codes.astype(code_dtype),
        scale,
        zero_point.astype(code_dtype),
        format,
        layout.block,
        group_index if result.regrouped else None,
    )
    return Gptq(tensor, result.loss, result.damp, result.dead_columns)
