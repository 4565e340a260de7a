"""Loops over a range, counted as Numba counts them but in far fewer instructions."""

from typing import Any

from numba import types

from nqk._runtime.internals.calls import Emitted
from nqk._runtime.internals.values import raise_error, stack_slot, structure


def make_range(*bounds: Any) -> Emitted | None:
    if set(map(types.unliteral, bounds)) != {types.int64}:
        return None

    def generate(context: Any, builder: Any, *values: Any) -> Any:
        zero, one = values[0].type(0), values[0].type(1)
        start, stop, step = (*values, one)[:3] if len(values) > 1 else (zero, *values, one)
        if len(values) == 3 and not getattr(bounds[2], "literal_value", 0):
            with builder.if_then(builder.icmp_signed("==", step, zero), likely=False):
                raise_error(context, builder, ValueError, "range() arg 3 must not be zero")
        return structure(context, builder, types.range_state64_type, start, stop, step)

    return types.range_state64_type, generate


def start(given: Any) -> Emitted | None:
    def generate(context: Any, builder: Any, bounds: Any) -> Any:
        first, stop, step = (builder.extract_value(bounds, place) for place in range(3))
        span, zero = builder.sub(stop, first), step.type(0)
        is_uneven = builder.icmp_signed("!=", builder.srem(span, step), zero)
        count = builder.add(builder.sdiv(span, step), builder.zext(is_uneven, step.type))
        is_empty = builder.xor(*(builder.icmp_signed(">", n, zero) for n in (span, step)))
        index, left = stack_slot(builder, step.type), stack_slot(builder, step.type)
        builder.store(first, index)
        builder.store(builder.select(is_empty, zero, count), left)
        return structure(context, builder, types.range_iter64_type, index, stop, step, left)

    return (types.range_iter64_type, generate) if given == types.range_state64_type else None


def advance(given: Any) -> Emitted | None:
    pair = types.Pair(types.int64, types.boolean)

    def generate(context: Any, builder: Any, loop: Any) -> Any:
        index, step, left = (builder.extract_value(loop, place) for place in (0, 2, 3))
        value, count = builder.load(index), builder.load(left)
        builder.store(builder.add(value, step), index)
        builder.store(builder.sub(count, count.type(1), flags=["nsw"]), left)
        goes_on = builder.icmp_signed(">", count, count.type(0))
        return structure(context, builder, pair, value, goes_on)

    return (pair, generate) if given == types.range_iter64_type else None
