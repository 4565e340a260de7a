"""Moving vectors to and from flat arrays. Positions count elements, and need no alignment."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy.typing as npt
from llvmlite import ir
from numba import types

from nqk._runtime import target
from nqk._runtime.arithmetic import element_of
from nqk._runtime.instruction import I32, I64, Emitted, call, instruction, mangled, repeated
from nqk._runtime.internals import array_parts, flat_array, raise_error, settings, stack_slot
from nqk._runtime.vector import LANES, VectorType

Array: TypeAlias = npt.NDArray[Any]

CACHE_LINE = 64  # bytes
READ_AHEAD = 1024  # elements between a streaming loop and what it prefetches
# The same, for a loop that only reads straight on. AMD's CPUs do best to fetch that by themselves.
STREAM_AHEAD = 0 if target.CPU_NAME.startswith("znver") else READ_AHEAD

_BYTES = ir.IntType(8).as_pointer()
_STREAMED_BYTES = 8 << 20


def _pointer(context: Any, builder: Any, array: Any, value: Any, at: Any, count: Any) -> Any:
    first, size = array_parts(context, builder, array, value)
    if settings.checks_bounds() and count is not None:
        outside = builder.or_(
            builder.icmp_signed("<", at, at.type(0)),
            builder.icmp_signed(">", builder.add(at, count), size),
        )
        with builder.if_then(builder.and_(outside, builder.icmp_signed(">", count, I64(0)))):
            raise_error(context, builder, IndexError, "vector out of bounds")
    return builder.gep(first, [at])


def vector_pointer(
    context: Any, builder: Any, array: Any, value: Any, at: Any, lanes: int, count: Any = None
) -> Any:
    first = _pointer(context, builder, array, value, at, I64(lanes) if count is None else count)
    return builder.bitcast(
        first, ir.VectorType(context.get_data_type(array.dtype), lanes).as_pointer()
    )


def lanes_below(builder: Any, count: Any, lanes: int) -> Any:
    count = builder.select(builder.icmp_signed("<", count, I64(0)), I64(0), count)
    numbers = ir.VectorType(I32, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", numbers, repeated(builder, builder.trunc(count, I32), lanes))


def _hidden(builder: Any, integer: Any) -> Any:
    """The same integer, through a barrier that hides its value from LLVM."""
    signature = ir.FunctionType(integer.type, [integer.type])
    return builder.asm(signature, "", "=r,0", [integer], side_effect=False)


def _mask(builder: Any, count: Any, lanes: int) -> Any:
    # LLVM 22 miscompiles a narrowing store whose mask is a constant single lane: it writes past it.
    return lanes_below(builder, _hidden(builder, count), lanes)


def _load(array: Any, lanes: int) -> Emitted:
    def generate(context: Any, builder: Any, value: Any, at: Any, count: Any = None) -> Any:
        def whole() -> Any:
            return builder.load(vector_pointer(context, builder, array, value, at, lanes), align=1)

        if count is None:
            return whole()
        fits = builder.icmp_signed(">=", count, I64(lanes))
        with builder.if_else(fits, likely=True) as (full, partial):
            with full:
                first = whole(), builder.block
            with partial:
                pointer = vector_pointer(context, builder, array, value, at, lanes, count)
                kind, mask = first[0].type, lanes_below(builder, count, lanes)
                name = f"llvm.masked.load.{mangled(kind)}.p0"
                second = (
                    call(builder, name, kind, pointer, I32(1), mask, kind(None)),
                    builder.block,
                )
        merged = builder.phi(kind)
        merged.add_incoming(*first)
        merged.add_incoming(*second)
        return merged

    return VectorType(array.dtype, lanes), generate


@instruction
def load(array: Any, *_: Any) -> Emitted:
    """`load(array, at[, count])` reads 16 lanes. Those past `count` are 0, and are not read."""
    return _load(array, LANES)


@instruction
def load_lanes(lanes: Any, array: Any, *_: Any) -> Emitted | None:
    """`load`, with a constant number of lanes as its first argument."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    return _skipping_first(_load(array, lanes.literal_value))


@instruction
def load_like(like: Any, array: Any, *_: Any) -> Emitted:
    """`load`, with as many lanes as its first argument has."""
    return _skipping_first(_load(array, like.lanes))


def _skipping_first(emitted: Emitted) -> Emitted:
    result, generate = emitted
    return result, lambda context, builder, _, *values: generate(context, builder, *values)


def _store(array: Any, vector: Any, put_whole: Callable[..., None]) -> Emitted | None:
    if vector.element != array.dtype or not array.mutable:
        return None

    def generate(
        context: Any, builder: Any, value: Any, at: Any, lanes: Any, count: Any = None
    ) -> None:
        place = context, builder, array, value, at, vector.lanes
        _, size = array_parts(context, builder, array, value)
        if count is None:
            put_whole(builder, lanes, vector_pointer(*place), size)
            return
        fits = builder.icmp_signed(">=", count, I64(vector.lanes))
        with builder.if_else(fits, likely=True) as (full, partial):
            with full:
                put_whole(builder, lanes, vector_pointer(*place), size)
            with partial:
                pointer = vector_pointer(*place, count)
                mask = _mask(builder, count, vector.lanes)
                name = f"llvm.masked.store.{mangled(lanes.type)}.p0"
                call(builder, name, ir.VoidType(), lanes, pointer, I32(1), mask)

    return types.none, generate


def _put(builder: Any, lanes: Any, pointer: Any, _: Any) -> None:
    if target.HAS_ONLY_AVX2 and isinstance(lanes.type.element, ir.FloatType | ir.DoubleType):
        # Else LLVM turns "select, then store back" into a masked store, which AMD runs slowly.
        lanes = call(builder, f"llvm.arithmetic.fence.{mangled(lanes.type)}", lanes.type, lanes)
    builder.store(lanes, pointer, align=1)


@instruction
def store(array: Any, _: Any, vector: Any, *__: Any) -> Emitted | None:
    """`store(array, at, vector[, count])` writes the lanes, or only the first `count`."""
    return _store(array, vector, _put)


@instruction
def stream(array: Any, _: Any, vector: Any, *__: Any) -> Emitted | None:
    """`store` for a result that is written once, in order. A large one bypasses the cache.

    That saves reading each line before it is overwritten. The locked instruction that takes the
    GIL back, when the kernel returns, makes such stores visible to other threads.
    """

    def put(builder: Any, lanes: Any, pointer: Any, size: Any) -> None:
        large = builder.icmp_signed(">=", size, I64(8 * _STREAMED_BYTES // array.dtype.bitwidth))
        offset = builder.and_(builder.ptrtoint(pointer, I64), I64(15))
        aligned, plain = builder.icmp_signed("==", offset, I64(0)), lanes
        with builder.if_else(builder.and_(large, aligned)) as (bypass, cached):
            with bypass:
                if array.dtype == types.int16:  # LLVM drops the hint if it sees float16 here
                    zero = _hidden(builder, lanes.type.element(0))
                    lanes = builder.or_(lanes, repeated(builder, zero, vector.lanes))
                written = builder.store(lanes, pointer, align=16)
                written.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
                # An empty barrier stops LLVM from merging the two stores into a plain one.
                builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
            with cached:
                _put(builder, plain, pointer, size)

    return _store(array, vector, put if target.IS_X86 else _put)


@instruction
def element(array: Any, _: Any) -> Emitted:
    """`array[at]`, without the test for a negative index."""
    return array.dtype, lambda context, builder, value, at: builder.load(
        _pointer(context, builder, array, value, at, I64(1)), align=1
    )


@instruction
def gather(array: Any, _: Any, offsets: Any) -> Emitted:
    """`array[at + offset]` for the offset in each lane."""
    vector = VectorType(array.dtype, offsets.lanes)

    def generate(context: Any, builder: Any, value: Any, at: Any, places: Any) -> Any:
        result = context.get_value_type(vector)(ir.Undefined)
        for index in map(I32, range(vector.lanes)):
            place = builder.add(at, builder.sext(builder.extract_element(places, index), I64))
            item = builder.load(_pointer(context, builder, array, value, place, I64(1)), align=1)
            result = builder.insert_element(result, item, index)
        return result

    return vector, generate


@instruction
def prefetch(array: Any, _: Any) -> Emitted:
    """Start to fetch the cache line of `array[at]`, which may lie outside the array."""

    def generate(context: Any, builder: Any, value: Any, at: Any) -> None:
        pointer = builder.bitcast(_pointer(context, builder, array, value, at, None), _BYTES)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))

    return types.none, generate


@instruction
def viewed(array: Any, like: Any) -> Emitted:
    """An array of bytes as one of `like`'s element type, for reading."""
    view = types.Array(element_of(like), 1, "C", readonly=True)

    def generate(context: Any, builder: Any, value: Any, _: Any) -> Any:
        first, size = array_parts(context, builder, array, value)
        first = builder.bitcast(first, context.get_data_type(view.dtype).as_pointer())
        size = builder.udiv(size, I64(view.dtype.bitwidth // 8))
        return flat_array(context, builder, view, first, size)

    return view, generate


@instruction
def scratch(size: Any, like: Any) -> Emitted | None:
    """An uninitialized array on the stack, of a constant size and `like`'s element type."""
    if not isinstance(size, types.IntegerLiteral):
        return None
    array = types.Array(element_of(like), 1, "C")

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        item = context.get_data_type(array.dtype)
        data = stack_slot(builder, ir.ArrayType(item, size.literal_value))
        data.align = 64
        first = builder.bitcast(data, item.as_pointer())
        return flat_array(context, builder, array, first, I64(size.literal_value))

    return array, generate
