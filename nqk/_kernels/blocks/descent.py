"""Improving a fit by moving one level at a time: Q3_K's codes, and searched sub-block scales.

Each move waits for the one before, so several searches take their steps in turn. Element `i` of
search `j` is row `i * searches + j`. This equals the loops that end ggml's `make_q3_quants` and
`make_qp_quants`.
"""

import numpy as np

from nqk._kernels.blocks.fields import low_byte, nearest, row, set_row
from nqk._runtime.arithmetic import clip, fma, maximum, select, splat
from nqk._runtime.jit import inline
from nqk._runtime.lanes import any_lane
from nqk._runtime.memory import Array, element, scratch
from nqk._runtime.vector import Vector

_PASSES = 5
_SQUARES = 16  # in `sums`, where the rows of weighted squares follow those of products


@inline
def may_move(
    value: Vector,
    weight: Vector,
    level: Vector,
    of_product: Vector,
    of_square: Vector,
    lowest: float,
    highest: int,
) -> Vector:
    """False where `level` is surely the best for the other elements' scale. It needs no division.

    The margin is far more than roundings can add, for levels of up to 4 bits.
    """
    pull = fma(value, of_square, -level * of_product)
    pull = maximum(select(level < highest, pull, 0), select(level > lowest, -pull, 0))
    return ~(fma(weight * value, level, pull + pull) < of_product * (1 - 2**-13))


@inline
def _kept(level: Vector, lowest: float) -> Vector:
    """With no lowest level, ggml keeps a negative one as a byte."""
    return level if lowest > -np.inf else low_byte(level)


@inline
def _try_move(
    x: Array,
    weights: Array,
    levels: Array,
    sums: Array,
    search: int,
    at: int,
    lowest: float,
    highest: int,
) -> bool:
    value, weight, level = row(x, at), row(weights, at), row(levels, at)
    of_product, of_square = row(sums, search), row(sums, _SQUARES + search)
    product, square = of_product - weight * value * level, of_square - weight * level * level
    moved = clip(nearest(value * square / product), lowest, highest)
    is_allowed = (moved != level) & (product > 0) & ((square > 0) | (lowest > -np.inf))
    product, square = product + weight * value * moved, square + weight * moved * moved
    is_better = product * product * of_square > of_product * of_product * square
    moves = is_allowed & (square > 0) & is_better
    set_row(levels, at, select(moves, _kept(moved, lowest), level))
    set_row(sums, search, select(moves, product, of_product))
    set_row(sums, _SQUARES + search, select(moves, square, of_square))
    return bool(any_lane(moves))


@inline
def descend(
    x: Array,
    weights: Array,
    levels: Array,
    gains: Array,
    searches: int,
    count: int,
    lowest: float,
    highest: int,
) -> None:
    """Fill `levels` from `gains`, improve them, and put each search's scale in its gain's place."""
    sums = scratch(512, x)
    active, hopeful = scratch(16, np.int64), scratch(16, np.int64)
    for search in range(searches):
        of_product = of_square = splat(0, x)
        for at in range(search, count * searches, searches):
            level = clip(nearest(row(gains, search) * row(x, at)), lowest, highest)
            set_row(levels, at, _kept(level, lowest))
            of_product += row(weights, at) * row(x, at) * level
            of_square += row(weights, at) * level * level
        set_row(sums, search, of_product)
        set_row(sums, _SQUARES + search, of_square)
    has_moved = -1  # a bit for each search
    for _ in range(_PASSES):
        running = 0
        for search in range(searches):
            active[running] = search
            running += has_moved >> search & 1
        if not running:
            break
        has_moved = 0
        for first in range(0, count * searches, searches):
            # Few levels want to move. Listing those that do spares a branch that no CPU predicts.
            found = 0
            for place in range(running):
                search = element(active, place)
                at = first + search
                of_product, of_square = row(sums, search), row(sums, _SQUARES + search)
                wishes = may_move(
                    row(x, at),
                    row(weights, at),
                    row(levels, at),
                    of_product,
                    of_square,
                    lowest,
                    highest,
                )
                hopeful[np.uint64(found)] = search
                found += any_lane(wishes) | (lowest == -np.inf)
            for place in range(found):
                search = element(hopeful, place)
                moved = _try_move(x, weights, levels, sums, search, first + search, lowest, highest)
                has_moved |= moved << search
    for search in range(searches):
        of_product, of_square = row(sums, search), row(sums, _SQUARES + search)
        has_fit = (of_square > 0) & (row(gains, search) != 0)
        set_row(gains, search, select(has_fit, of_product / of_square, 0))
