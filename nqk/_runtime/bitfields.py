"""Moving bit fields between rows of 32-bit lanes, by code built from a table."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from nqk._runtime.instruction import I32, I64, Emitted, instruction, repeat
from nqk._runtime.memory import vector_pointer
from nqk._runtime.vector import LANES

_MOST_MOVES_WITHOUT_LOOPS = 100
_FEWEST_REPEATS = 4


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


class _Run(NamedTuple):
    """The moves into some target rows, repeated further along both arrays."""

    rows: Sequence[list[Move]]
    repeats: int = 1
    source_step: int = 0


def _longest_run(rows: Sequence[list[Move]], period: int) -> _Run:
    pattern, repeats = rows[:period], 1
    step = rows[period][0].source_row - rows[0][0].source_row if period < len(rows) else 0

    def moved(move: Move) -> Move:
        source, target = move.source_row + repeats * step, move.target_row + repeats * period
        return Move(source, move.source_bit, target, *move[3:])

    while rows[repeats * period :][:period] == [list(map(moved, row)) for row in pattern]:
        repeats += 1
    return _Run(pattern, repeats, step)


def _runs(moves: Sequence[Move]) -> Iterator[_Run]:
    """A large table is mostly repeats, which compile far sooner as loops."""
    by_row: dict[int, list[Move]] = defaultdict(list)
    for move in moves:
        by_row[move.target_row].append(move)
    rows = [by_row[row] for row in sorted(by_row)]
    while rows:
        run = _Run(rows[:1])
        if len(moves) > _MOST_MOVES_WITHOUT_LOOPS:
            found = (_longest_run(rows, period) for period in (1, 4, 8, 32))
            run = next((each for each in found if each.repeats >= _FEWEST_REPEATS), run)
        yield run
        rows = rows[len(run.rows) * run.repeats :]


def _word(builder: Any, fields: list[Move], read: Callable[[int], Any]) -> Any:
    constant = ir.VectorType(I32, LANES)
    word = constant(None)
    for move in fields:
        distance = move.target_bit - move.source_bit
        shift = builder.shl if distance > 0 else builder.lshr
        field = shift(read(move.source_row), constant(abs(distance)))
        mask = constant((1 << move.width) - 1 << move.target_bit)
        word = builder.or_(word, builder.and_(field, mask))
    flips = sum(move.flip << move.target_bit for move in fields)
    return builder.xor(word, constant(flips)) if flips else word


def bit_mover(moves: Iterable[Move]) -> Callable[..., None]:
    """A function `(source, target)` that writes each target row that a move names, whole."""
    table = list(moves)

    def move_bits(source: Any, target: Any) -> Emitted:
        def generate(context: Any, builder: Any, source_value: Any, target_value: Any) -> None:
            def pointer(array: Any, value: Any, row: int, step: int, turn: Any) -> Any:
                at = I64(row * LANES)
                if turn is not None:
                    at = builder.add(at, builder.mul(turn, I64(step * LANES)))
                return vector_pointer(context, builder, array, value, at, LANES)

            def write(run: _Run, turn: Any) -> None:
                @functools.cache
                def read(row: int) -> Any:
                    place = pointer(source, source_value, row, run.source_step, turn)
                    return builder.load(place, align=4)

                for fields in run.rows:
                    place = pointer(target, target_value, fields[0].target_row, len(run.rows), turn)
                    builder.store(_word(builder, fields, read), place, align=4)

            for run in _runs(table):
                if run.repeats == 1:
                    write(run, None)
                else:
                    repeat(builder, run.repeats, functools.partial(write, run))

        return types.none, generate

    return instruction(move_bits)
