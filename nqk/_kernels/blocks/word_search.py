"""The best codewords for some weights under a given scale, out of the whole codebook.

Costs are whole numbers with the word's digits in their low bits, so the least sum names its word.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nqk._kernels.blocks.codebooks import FLAG, NUMBER_BITS, OCTET, Codebook, Flags, level_table
from nqk._kernels.blocks.fields import row, set_row
from nqk._kernels.blocks.statistics import sum_of_rows
from nqk._runtime.arithmetic import absolute, bitcast, fma, minimum, select, splat
from nqk._runtime.jit import inline, subroutine
from nqk._runtime.least_sum import least_sum
from nqk._runtime.memory import Array, scratch
from nqk._runtime.vector import Vector

_LARGEST_TERM = 32000  # Eight of them, above the digits, fit in 31 bits.
_LEAST_SHARE = 2.0**-10  # So that a weight of no importance is still restored roughly.

Sums = tuple[Vector, Vector]
"""Of importance times level times weight, and of importance times level squared."""


class Weighted(NamedTuple):
    """Rows of weights, their positive importance, and its shares within each word."""

    x: Array
    importance: Array
    shares: Array


def sharer(book: Codebook) -> Callable[..., None]:
    """`share(weighted, first, count)` fills in the shares, in the units of the search's costs."""
    length = book.length
    resolution = OCTET * _LARGEST_TERM // (book.levels[-1] - book.levels[0]) ** 2

    def share(w: Weighted, first: int, count: int) -> None:
        for start in range(first, first + count, length):
            total = sum_of_rows(w.importance, start, length)
            for i in range(start, start + length):
                set_row(w.shares, i, (row(w.importance, i) / total + _LEAST_SHARE) * resolution)

    return inline(share)


def _word_finder(book: Codebook) -> Callable[..., Sums]:
    """`find(weighted, first, gain, choice, codes)` writes one word's codes.

    `choice` is IQ1's flag, and otherwise the row of the one weight that gets the wrong sign.
    """
    length, base, is_shifted = book.length, len(book.levels), book.is_shifted
    levels, places = tuple(map(float, book.levels)), tuple(base**i for i in range(length))
    find_least, level_of = least_sum(book.words, base), level_table(book)
    inverse = -(-(1 << 16) // base)  # Times this and over 2^16 divides a word's number exactly.

    def find(w: Weighted, first: int, gain: Vector, choice: Vector, codes: Array) -> Sums:
        terms, found = scratch(512, np.int32), scratch(16, np.int32)
        flags, costs = scratch(128, np.int32), scratch(128, np.float32)
        for i in range(length):
            share, x = row(w.shares, first + i), row(w.x, first + i)
            if is_shifted:
                flag, steps = choice, x * gain - level_of(choice + 1)
            else:
                is_negative = (x < 0) ^ (choice == first + i)
                flag = select(is_negative, splat(FLAG, choice), 0)
                steps = select(is_negative, -x, x) * gain
            set_row(flags, i, flag)
            pull, least = -2 * share * steps, splat(np.inf, gain)
            for digit in range(base):
                cost = fma(share, levels[digit], pull) * levels[digit]
                set_row(costs, digit, cost)
                least = minimum(cost, least)
            for digit in range(base):
                whole = minimum(row(costs, digit) - least, _LARGEST_TERM) + 2.0**23
                term = (bitcast(whole, terms) << NUMBER_BITS) + digit * places[i]
                set_row(terms, i * base + digit, term)
        find_least(terms, found)
        number = row(found, 0) & (1 << NUMBER_BITS) - 1
        of_product = of_square = splat(0, gain)
        for i in range(length):
            rest = number * inverse >> 16
            code, number = number - rest * base + row(flags, i), rest
            set_row(codes, first + i, code)
            weighted = row(w.importance, first + i) * level_of(code)
            of_product = fma(weighted, row(w.x, first + i), of_product)
            of_square = fma(weighted, level_of(code), of_square)
        return of_product, of_square

    return subroutine(find)


@inline
def _next_flip(w: Weighted, first: int, last: Vector) -> tuple[Vector, Vector]:
    """The next cheapest weight to give the wrong sign: its rank, and its row or else -1.

    A rank is the bits of a cost, with the weight's place in the lowest three.
    """
    rank, is_odd = splat(0x7FFFFFFF, last), last != last
    for i in range(OCTET):
        x = row(w.x, first + i)
        own = bitcast(row(w.importance, first + i) * absolute(x), last) & -OCTET | i
        rank, is_odd = select(own > last, minimum(own, rank), rank), is_odd ^ (x < 0)
    return rank, select(is_odd, (rank & OCTET - 1) + first, -1)


def searcher(book: Codebook) -> Callable[..., Sums]:
    """`search(weighted, first, count, scale, variants, flag, codes)` writes the best codes.

    A variant is a weight to give the wrong sign, or one of IQ1's shifts, from `flag` on.
    """
    find, length, is_shifted = _word_finder(book), book.length, book.is_shifted
    is_even, sharing = book.flags == Flags.EVEN_SIGNS, book.flags.sharing

    def search(
        w: Weighted,
        first: int,
        count: int,
        scale: Vector,
        variants: int,
        flag: Vector,
        codes: Array,
    ) -> Sums:
        gain, trial, run = (
            select(scale == 0, 0, 1 / scale),
            scratch(4096, np.int32),
            min(count, sharing),
        )
        all_products = all_squares = splat(0, scale)
        for start in range(first, first + count, run):
            rank = choice = splat(-1, codes)
            least = best_product = best_square = splat(0, scale)
            for variant in range(variants):
                if is_even:
                    rank, choice = _next_flip(w, start, rank)
                if is_shifted:
                    choice = flag ^ variant * FLAG
                of_product = of_square = splat(0, scale)
                for word in range(start, start + run, length):
                    product, square = find(w, word, gain, choice, trial if variant else codes)
                    of_product, of_square = of_product + product, of_square + square
                error = scale * of_square - 2 * of_product
                wins = (error < least) | (variant == 0)
                least = select(wins, error, least)
                best_product = select(wins, of_product, best_product)
                best_square = select(wins, of_square, best_square)
                for i in range(start, start + run if variant else start):
                    set_row(codes, i, select(wins, row(trial, i), row(codes, i)))
            all_products, all_squares = all_products + best_product, all_squares + best_square
        return all_products, all_squares

    return subroutine(search)
