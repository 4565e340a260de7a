"""Small constant tables, read by each lane from registers."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from nqk._runtime import target
from nqk._runtime.instruction import I32, Emitted, call, instruction, shuffled
from nqk._runtime.vector import LANES, VectorType


def _floats(values: Sequence[float]) -> Any:
    return ir.VectorType(ir.FloatType(), len(values))([float(value) for value in values])


def _in_avx512(builder: Any, values: Sequence[float], index: Any) -> Any:
    low = _floats(values[:LANES])
    if len(values) == LANES:
        return call(builder, "llvm.x86.avx512.permvar.sf.512", low.type, low, index)
    high = _floats(values[LANES:])
    return call(builder, "llvm.x86.avx512.vpermi2var.ps.512", low.type, low, index, high)


def _in_avx2(builder: Any, values: Sequence[float], index: Any) -> Any:
    half = len(values) // 2
    if index.type.count == LANES:
        parts = (shuffled(builder, index, index, range(at, at + 8)) for at in (0, 8))
        first, second = (_in_avx2(builder, values, part) for part in parts)
        return shuffled(builder, first, second, range(LANES))
    if len(values) == 8:
        return call(builder, "llvm.x86.avx2.permps", _floats(values).type, _floats(values), index)
    is_high = builder.icmp_unsigned("!=", builder.and_(index, index.type(half)), index.type(0))
    high, low = (_in_avx2(builder, part, index) for part in (values[half:], values[:half]))
    return builder.select(is_high, high, low)


def _lane_by_lane(builder: Any, values: Sequence[float], index: Any) -> Any:
    result, index = _floats([0] * LANES), builder.and_(index, index.type(len(values) - 1))
    for lane in map(I32, range(LANES)):
        value = builder.extract_element(_floats(values), builder.extract_element(index, lane))
        result = builder.insert_element(result, value, lane)
    return result


def table(values: Sequence[float]) -> Callable[..., Any]:
    """A function from 32-bit lanes to these 16 or 32 floats. It ignores an index's high bits."""
    emit = _in_avx512 if target.HAS_AVX512 else _in_avx2 if target.HAS_AVX2 else _lane_by_lane

    def generate(context: Any, builder: Any, index: Any) -> Any:
        half = index.type.count // 2
        if half < LANES:
            return emit(builder, values, index)
        parts = (shuffled(builder, index, index, range(at, at + half)) for at in (0, half))
        first, second = (generate(context, builder, part) for part in parts)
        return shuffled(builder, first, second, range(2 * half))

    def look_up(index: Any) -> Emitted:
        return VectorType(types.float32, index.lanes), generate

    return instruction(look_up)
