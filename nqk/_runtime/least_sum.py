"""The cheapest of a fixed list of words, by straight-line code that shares most of the work.

A word has a digit in each place, and costs the sum of one term for each. Integer sums and minimums
may be regrouped freely, so the result equals that of trying every word in turn.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from nqk._runtime import target
from nqk._runtime.instruction import I64, Emitted, call, instruction, mangled, repeat
from nqk._runtime.memory import Array, vector_pointer
from nqk._runtime.vector import LANES

_NATIVE_LANES = LANES if target.HAS_AVX512 else 8 if target.HAS_AVX2 else 4

_Digits = tuple[int, ...]


def _shared_pairs(members: Array) -> tuple[list[tuple[int, int]], Array]:
    """Merges the two columns that most rows have both of, until no two rows share a pair (Paar).

    Returns the pair that each new column stands for, and which columns each row is left with.
    """
    columns, pairs = members.shape[1], []
    members = np.pad(members, ((0, 0), (0, int(members.sum()) // 2))).astype(np.int16)
    together = np.zeros((members.shape[1],) * 2, np.int16)

    def recount(column: int) -> None:
        together[column] = together[:, column] = members[members[:, column] > 0].sum(axis=0)
        together[column, column] = 0

    for column in range(columns):
        recount(column)
    while (known := together[:columns, :columns]).max() > 1:
        first, second = divmod(int(known.argmax()), columns)
        members[:, columns] = both = members[:, first] & members[:, second]
        members[:, [first, second]] -= both[:, None]
        for column in (first, second, columns):
            recount(column)
        pairs.append((first, second))
        columns += 1
    return pairs, members


def _emit(builder: Any, words: Array, term: Callable[[int, int], Any]) -> Any:
    """Words with one first half share its sum, and need only the least of their second halves."""
    half = words.shape[1] // 2
    (heads, head_of), (tails, tail_of) = (
        np.unique(part, axis=0, return_inverse=True) for part in np.hsplit(words, 2)
    )
    members = np.zeros((len(heads), len(tails)), bool)
    members[head_of.ravel(), tail_of.ravel()] = True
    pairs, members = _shared_pairs(members)

    def least(values: list[Any]) -> Any:
        if len(values) == 1:
            return values[0]
        halves = least(values[::2]), least(values[1::2])
        return call(builder, f"llvm.smin.{mangled(values[0].type)}", values[0].type, *halves)

    @functools.cache
    def total(place: int, digits: _Digits) -> Any:
        if not (cut := len(digits) // 2):
            return term(place, digits[0])
        return builder.add(total(place, digits[:cut]), total(place + cut, digits[cut:]))

    @functools.cache
    def least_tail(column: int) -> Any:
        if column < len(tails):
            return total(half, tuple(tails[column].tolist()))
        return least([*map(least_tail, pairs[column - len(tails)])])

    def least_from(place: int, rows: list[int]) -> Any:
        """Of the words whose first halves are those rows, which agree before `place`."""
        if place == half:
            return least([*map(least_tail, np.flatnonzero(members[rows[0]]).tolist())])
        branches = defaultdict(list)
        for row in rows:
            branches[int(heads[row, place])].append(row)
        found = (
            builder.add(least_from(place + 1, branch), total(place, (digit,)))
            for digit, branch in branches.items()
        )
        return functools.reduce(lambda best, new: least([best, new]), found)

    return least_from(0, list(range(len(heads))))


def least_sum(get_words: Callable[[], Array], base: int) -> Callable[..., None]:
    """A function `(terms, result)` over rows of 16 int32 lanes, whose sums must not overflow.

    Row `place * base + digit` holds a term. `get_words` is called only when a kernel is compiled.
    """

    def find_least(terms: Any, result: Any) -> Emitted:
        def generate(context: Any, builder: Any, terms_value: Any, result_value: Any) -> None:
            def strip(turn: Any) -> None:
                def pointer(array: Any, value: Any, row: int) -> Any:
                    at = builder.add(builder.mul(turn, I64(_NATIVE_LANES)), I64(row * LANES))
                    return vector_pointer(context, builder, array, value, at, _NATIVE_LANES)

                def term(place: int, digit: int) -> Any:
                    return builder.load(pointer(terms, terms_value, place * base + digit), align=4)

                least = _emit(builder, get_words(), term)
                builder.store(least, pointer(result, result_value, 0), align=4)

            repeat(builder, LANES // _NATIVE_LANES, strip)

        return types.none, generate

    return instruction(find_least)
