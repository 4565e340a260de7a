"""Tables that each lane reads for itself: small ones from registers, long ones from memory."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from nqk._runtime import neon, target
from nqk._runtime.instruction import I32, Emitted, call, instruction, shuffled
from nqk._runtime.memory import Array
from nqk._runtime.vector import LANES, VectorType


def _halves(builder: Any, vector: Any) -> list[Any]:
    half = vector.type.count // 2
    return [shuffled(builder, vector, vector, range(at, at + half)) for at in (0, half)]


def _in_avx512(builder: Any, entries: Any, index: Any) -> Any:
    if entries.type.count == LANES:
        return call(builder, "llvm.x86.avx512.permvar.sf.512", entries.type, entries, index)
    low, high = _halves(builder, entries)
    return call(builder, "llvm.x86.avx512.vpermi2var.ps.512", low.type, low, index, high)


def _in_avx2(builder: Any, entries: Any, index: Any) -> Any:
    if entries.type.count == 8:
        return call(builder, "llvm.x86.avx2.permps", entries.type, entries, index)
    high_bit = builder.and_(index, index.type(entries.type.count // 2))
    low, high = (_in_avx2(builder, part, index) for part in _halves(builder, entries))
    return builder.select(builder.icmp_unsigned("!=", high_bit, index.type(0)), high, low)


def _lane_by_lane(builder: Any, entries: Any, index: Any) -> Any:
    result = ir.VectorType(entries.type.element, index.type.count)(ir.Undefined)
    index = builder.and_(index, index.type(entries.type.count - 1))
    for lane in map(I32, range(index.type.count)):
        value = builder.extract_element(entries, builder.extract_element(index, lane))
        result = builder.insert_element(result, value, lane)
    return result


def _in_neon(builder: Any, entries: Any, index: Any) -> Any:
    size, lanes = 4 if entries.type.element == ir.FloatType() else 8, index.type.count

    def as_bytes(words: Any) -> Any:
        return builder.bitcast(words, ir.VectorType(ir.IntType(8), size * words.type.count))

    # Byte k of a lane comes from the place `size * index + k`.
    first = builder.and_(index, index.type(entries.type.count - 1))
    first = builder.mul(first, index.type(size * 0x01010101))
    words = shuffled(builder, first, first, [at * 4 // size for at in range(lanes * size // 4)])
    words = builder.bitcast(words, ir.VectorType(ir.IntType(8), size * lanes))
    places = builder.or_(words, words.type([*range(size)] * lanes))
    found = neon.picked(builder, as_bytes(entries), places)
    return builder.bitcast(found, ir.VectorType(entries.type.element, lanes))


def _looked_up(builder: Any, entries: Any, index: Any) -> Any:
    if target.IS_ARM:
        return _in_neon(builder, entries, index)
    if entries.type.element != ir.FloatType() or not target.HAS_AVX2:
        return _lane_by_lane(builder, entries, index)
    emit, lanes = (_in_avx512, LANES) if target.HAS_AVX512 else (_in_avx2, 8)
    if index.type.count == lanes:
        return emit(builder, entries, index)
    first, second = (_looked_up(builder, entries, part) for part in _halves(builder, index))
    return shuffled(builder, first, second, range(index.type.count))


@instruction
def permute(entries: Any, index: Any) -> Emitted:
    """`entries[index]` for each 32-bit lane, from 16 or 32 floats. High bits are ignored."""
    return VectorType(entries.element, index.lanes), lambda _, *values: _looked_up(*values)


def table(values: Sequence[float]) -> Callable[..., Any]:
    """`permute` from constant entries."""
    entries = ir.VectorType(ir.FloatType(), len(values))([float(value) for value in values])

    def look_up(index: Any) -> Emitted:
        result = VectorType(types.float32, index.lanes)
        return result, lambda _, builder, places: _looked_up(builder, entries, places)

    return instruction(look_up)


def long_table(get_entries: Callable[[], Array]) -> Callable[..., Any]:
    """From int32 lanes to constant integers, whose count is a power of two. High bits are ignored.

    `get_entries` is called only when a kernel is compiled.
    """

    def generate(_: Any, builder: Any, index: Any) -> Any:
        entries, module = get_entries(), builder.module
        name = f"table_{hashlib.sha256(data := entries.tobytes()).hexdigest()[:16]}"
        if (stored := module.globals.get(name)) is None:
            stored = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), len(data)), name)
            stored.initializer, stored.align = stored.value_type(bytearray(data)), 64
            stored.global_constant, stored.linkage = True, "internal"
        first = builder.bitcast(stored, ir.IntType(8 * entries.itemsize).as_pointer())
        index, result = builder.and_(index, index.type(len(entries) - 1)), index.type(ir.Undefined)
        for lane in map(I32, range(index.type.count)):
            entry = builder.load(builder.gep(first, [builder.extract_element(index, lane)]))
            result = builder.insert_element(result, builder.sext(entry, I32), lane)
        return result

    return instruction(lambda index: (index, generate))
