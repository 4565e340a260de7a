"""`min`, `max`, `int` and `in` for integers. Numba would compile each as a function."""

import functools
import operator
from typing import Any

from llvmlite import ir
from numba import types

from nqk._runtime.internals import Emitted, Emitter, converted, define_instruction


def _extreme(symbol: str) -> Emitter:
    def emit(*operands: Any) -> Emitted | None:
        kinds = set(map(types.unliteral, operands))
        if len(operands) < 2 or not all(isinstance(k, types.Integer) and k.signed for k in kinds):
            return None
        widest = max(kinds, key=lambda kind: kind.bitwidth)

        def generate(context: Any, builder: Any, *values: Any) -> Any:
            pairs = zip(values, operands, strict=True)
            return functools.reduce(
                lambda best, new: builder.select(builder.icmp_signed(symbol, new, best), new, best),
                [converted(context, builder, *pair, widest) for pair in pairs],
            )

        return widest, generate

    return emit


def _to_int(*operands: Any) -> Emitted | None:
    if len(operands) != 1 or not isinstance(operands[0], types.Number | types.Boolean):
        return None
    given = operands[0]
    result = types.unliteral(given) if isinstance(given, types.Integer) else types.intp
    return result, lambda context, builder, value: converted(context, builder, value, given, result)


def _contains(choices: Any, wanted: Any) -> Emitted | None:
    if not isinstance(choices, types.BaseTuple):
        return None
    if not all(isinstance(kind, types.Integer) for kind in (*choices, wanted)):
        return None

    def generate(context: Any, builder: Any, values: Any, value: Any) -> Any:
        value, found = converted(context, builder, value, wanted, types.int64), ir.IntType(1)(0)
        for place, kind in enumerate(choices):
            choice = builder.extract_value(values, place)
            choice = converted(context, builder, choice, kind, types.int64)
            found = builder.or_(found, builder.icmp_signed("==", choice, value))
        return found

    return types.boolean, generate


define_instruction(operator.contains, _contains)
define_instruction(min, _extreme("<"))
define_instruction(max, _extreme(">"))
define_instruction(int, _to_int)
