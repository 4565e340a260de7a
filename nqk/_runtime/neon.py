"""Looking bytes up with Arm's table instructions, which LLVM does not find by itself."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from nqk._runtime.instruction import call, shuffled

_REGISTER = ir.VectorType(ir.IntType(8), 16)
_LONGEST_TABLE = 4  # registers


def _registers(builder: Any, vector: Any) -> list[Any]:
    """A vector of bytes, in pieces. The last is filled up with its last byte."""
    size = vector.type.count
    spans = (range(at, at + _REGISTER.count) for at in range(0, size, _REGISTER.count))
    return [shuffled(builder, vector, vector, [min(i, size - 1) for i in span]) for span in spans]


def _joined(builder: Any, pieces: Sequence[Any]) -> Any:
    if len(pieces) == 1:
        return pieces[0]
    padded = [*pieces, pieces[-1]]
    pairs = zip(padded[::2], padded[1::2], strict=False)
    return _joined(builder, [shuffled(builder, a, b, range(2 * a.type.count)) for a, b in pairs])


def picked(builder: Any, table: Any, places: Any) -> Any:
    """`table[place]` for each byte of `places`, from at most 256 bytes."""
    rows, results = _registers(builder, table), []
    for piece in _registers(builder, places):
        found = None
        for first in range(0, len(rows), _LONGEST_TABLE):
            some = rows[first : first + _LONGEST_TABLE]
            near = builder.sub(piece, _REGISTER(first * _REGISTER.count))
            # Where a place lies outside the table, `tbx` keeps what was found before.
            before: list[Any] = [] if found is None else [found]
            name = f"llvm.aarch64.neon.{'tbx' if before else 'tbl'}{len(some)}.v16i8"
            found = call(builder, name, _REGISTER, *before, *some, near)
        results.append(found)
    whole = _joined(builder, results)
    return shuffled(builder, whole, whole, range(places.type.count))
