"""Moving bit fields between rows of 32-bit lanes, as straight-line code built from a table."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from nqk._runtime.instruction import I32, I64, Emitted, instruction
from nqk._runtime.memory import vector_pointer
from nqk._runtime.vector import LANES


class Move(NamedTuple):
    source_row: int
    source_bit: int
    target_row: int
    target_bit: int
    width: int
    flip: int = 0
    """Bits of the field to invert on the way."""

    def reversed(self) -> "Move":
        return Move(*self[2:4], *self[:2], self.width, self.flip)


def bit_mover(moves: Iterable[Move]) -> Callable[..., None]:
    """A function `(source, target)` that writes each target row that a move names, whole."""
    rows: dict[int, list[Move]] = defaultdict(list)
    for move in moves:
        rows[move.target_row].append(move)

    def move_bits(source: Any, target: Any) -> Emitted:
        def generate(context: Any, builder: Any, source_value: Any, target_value: Any) -> None:
            def pointer(array: Any, value: Any, row: int) -> Any:
                at = I64(row * LANES)
                return vector_pointer(context, builder, array, value, at, LANES)

            constant = ir.VectorType(I32, LANES)
            for row, fields in rows.items():
                word = constant(0)
                for move in fields:
                    field = builder.load(pointer(source, source_value, move.source_row), align=4)
                    distance = move.target_bit - move.source_bit
                    shift = builder.shl if distance > 0 else builder.lshr
                    mask = constant((1 << move.width) - 1 << move.target_bit)
                    word = builder.or_(
                        word, builder.and_(shift(field, constant(abs(distance))), mask)
                    )
                flips = constant(sum(move.flip << move.target_bit for move in fields))
                builder.store(builder.xor(word, flips), pointer(target, target_value, row), align=4)

        return types.none, generate

    return instruction(move_bits)
