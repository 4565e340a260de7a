"""IQ1, IQ2 and IQ3, in which a few neighbouring weights are one word of a fixed codebook.

A word has a *digit* for each weight, which picks a level. A weight's code is its digit, plus 8 if
it is *flagged*: negative, or in IQ1 shifted down and not up. ggml's authors chose the words.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from nqk._kernels.blocks.fields import (
    FLAGS,
    INDICES,
    LARGEST_BLOCK,
    SCALE,
    SUB_SCALES,
    Scheme,
    half_at,
    row,
    set_row,
)
from nqk._runtime.arithmetic import convert, splat
from nqk._runtime.jit import inline
from nqk._runtime.lookup import long_table, table
from nqk._runtime.memory import Array
from nqk._runtime.vector import Vector

OCTET = 8
"""How many weights have their flags in one byte."""
FLAG = 8
NUMBER_BITS = 13
"""Enough for a word's digits, read as one number."""


class Flags(IntEnum):
    SIGNS = 0
    EVEN_SIGNS = 1
    """An even number of each eight are negative, so only seven signs are stored."""
    SHIFT_OF_8 = 2
    SHIFT_OF_32 = 3

    @property
    def sharing(self) -> int:
        """How many weights' flags are chosen together."""
        return 32 if self is Flags.SHIFT_OF_32 else OCTET


class Codebook(NamedTuple):
    holder: str
    """The class in `gguf.quants` that has the words."""
    length: int
    levels: tuple[int, ...]
    """IQ1's are before their shift of 1, and eight times ggml's, to make them whole."""
    unit: float
    """A value is `unit * scale * (2 * sub-block's scale + 1) * level`."""
    flags: Flags

    @property
    def is_shifted(self) -> bool:
        return self.flags >= Flags.SHIFT_OF_8

    @property
    def variants(self) -> tuple[int, int]:
        """How many choices of flags are searched: under a trial scale, and under the last."""
        return (2 if self.is_shifted else 1), (1 if self.flags == Flags.SIGNS else 2)

    def words(self) -> Array:
        """A row of digits for each word."""
        from gguf import quants  # Only compiling needs it, and it is slow to import.

        (holder := getattr(quants, self.holder)).init_grid()
        return np.reshape(np.searchsorted(holder.grid_map, holder.grid), (-1, self.length))


def level_table(book: Codebook) -> Callable[..., Vector]:
    """A function from codes to levels."""
    plain = np.resize(book.levels, FLAG)
    return table([*plain + 1, *plain - 1] if book.is_shifted else [*plain, *-plain])


def codebook_levels(book: Codebook) -> Callable[..., Vector]:
    level = level_table(book)
    return inline(lambda codes, scheme: level(codes))


def codebook_steps(book: Codebook) -> Callable[..., tuple[Vector, Vector]]:
    """As `linear_steps`. The offset is the first flag, which IQ1_S's 32 weights share."""
    unit = book.unit

    def steps(fields: Array, sub_block: int, scheme: Scheme) -> tuple[Vector, Vector]:
        multiple = convert(2 * row(fields, SUB_SCALES + sub_block) + 1, np.float32)
        flag = convert(row(fields, sub_block * scheme.sub) & FLAG, np.float32)
        return half_at(fields, SCALE) * unit * multiple, flag

    return inline(steps)


def folder(book: Codebook) -> Callable[..., None]:
    """From codes to the words' indices and the bytes of flags."""
    length, base = book.length, len(book.levels)

    def indices() -> Array:
        found, words = np.zeros(1 << NUMBER_BITS, np.int16), book.words()
        found[words @ base ** np.arange(length)] = np.arange(len(words))
        return found

    index_of = long_table(indices)

    def fold(fields: Array) -> None:
        for first in range(0, LARGEST_BLOCK, length):
            number = splat(0, fields)
            for i in range(length - 1, -1, -1):
                number = number * base + (row(fields, first + i) & FLAG - 1)
            set_row(fields, INDICES + first // length, index_of(number))
        for first in range(0, LARGEST_BLOCK, OCTET):
            flags = splat(0, fields)
            for i in range(OCTET):
                flags |= (row(fields, first + i) & FLAG) << i
            set_row(fields, FLAGS + first // OCTET, flags >> 3)

    return inline(fold)


@inline
def _spread(byte: Vector) -> Vector:
    """Moves bit `i` to bit `4 * i`."""
    bits = (byte | byte << 12) & 0x000F000F
    bits = (bits | bits << 6) & 0x03030303
    return (bits | bits << 3) & 0x11111111


def unfolder(book: Codebook) -> Callable[..., None]:
    """The inverse. Each code keeps its neighbours in its high bits, which a table ignores."""
    length, is_shifted, is_even = book.length, book.is_shifted, book.flags == Flags.EVEN_SIGNS
    sharing = book.flags.sharing // OCTET
    nibbles_of = long_table(lambda: (book.words() @ 16 ** np.arange(length)).astype(np.int32))

    def unfold(fields: Array) -> None:
        for octet in range(LARGEST_BLOCK // OCTET):
            flags = row(fields, FLAGS + octet // sharing * sharing)
            codes = -flags & 0x11111111 if is_shifted else _spread(flags)
            if is_even:
                codes |= codes * 0x11111111 & 1 << 28  # The product's top digit counts the others.
            codes <<= 3
            for word in range(OCTET // length):
                index = row(fields, INDICES + octet * (OCTET // length) + word)
                codes |= nibbles_of(index) << 16 * word
            for i in range(OCTET):
                set_row(fields, octet * OCTET + i, codes >> 4 * i)

    return inline(unfold)
