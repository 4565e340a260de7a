"""The scales of a block of codewords. Unlike nqk's other searches, it equals none of ggml's.

Each sub-block tries a few scales. Two sums for each trial then give its error under any other
scale, so the block's own scale is chosen without a search, and the words are searched once more.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nqk._kernels.blocks.codebooks import Codebook
from nqk._kernels.blocks.fields import (
    SCALE,
    SUB_SCALES,
    TILE,
    Scheme,
    half_at,
    row,
    set_half,
    set_row,
)
from nqk._kernels.blocks.statistics import largest_magnitude
from nqk._kernels.blocks.tiles import fetch
from nqk._kernels.blocks.word_search import Weighted, searcher, sharer
from nqk._runtime.arithmetic import (
    absolute,
    clip,
    floor,
    fma,
    maximum,
    minimum,
    select,
    splat,
    sqrt,
)
from nqk._runtime.jit import inline
from nqk._runtime.memory import Array, scratch
from nqk._runtime.vector import LANES, Vector

_LEAST_IMPORTANCE = 2.0**-24
_LEAST_SCALE = 2.0**-40
_LEAST_HALF, _LARGEST_HALF = 2.0**-24, 65504.0


class Trials(NamedTuple):
    """A sub-block's trial scales, as shares of its typical size."""

    first: float
    ratio: float
    number: int


@inline
def _normalize(importance: Array, size: int) -> None:
    largest = largest_magnitude(importance, 0, size)
    for i in range(size):
        set_row(importance, i, maximum(row(importance, i) / largest, _LEAST_IMPORTANCE))


@inline
def _typical_size(w: Weighted, first: int, count: int) -> Vector:
    """The geometric mean of the weighted RMS and the peak."""
    squares = total = splat(0, w.x)
    for i in range(first, first + count):
        squares = fma(row(w.importance, i) * row(w.x, i), row(w.x, i), squares)
        total += row(w.importance, i)
    return sqrt(sqrt(squares / total) * largest_magnitude(w.x, first, count))


@inline
def _flat_size(x: Array, size: int) -> Vector:
    """A block's peak if all its magnitudes are near it, and otherwise 0."""
    least = peak = largest_magnitude(x, 0, size)
    for i in range(size):
        least = minimum(absolute(row(x, i)), least)
    return select(least < 0.75 * peak, 0, maximum(peak, _LEAST_SCALE))


@inline
def _as_half(value: Vector, fields: Array) -> Vector:
    set_half(fields, SCALE, value)
    return half_at(fields, SCALE)


@inline
def _best_multiple(
    trials: Array, first: int, count: int, step: Vector, top: int
) -> tuple[Vector, Vector]:
    """The least error of a sub-block's trials under odd multiples of `step`, and its multiple."""
    least, chosen, gain = splat(np.inf, step), splat(0, step), 0.5 / step
    for trial in range(first, first + count):
        ideal, of_square = row(trials, 3 * trial), row(trials, 3 * trial + 1)
        level = clip(floor(ideal * gain), 0, top)
        miss = fma(level, 2 * step, step) - ideal
        error = fma(miss * miss, of_square, row(trials, 3 * trial + 2))
        chosen, least = select(error < least, level, chosen), minimum(error, least)
    return least, chosen


def codebook_fit(book: Codebook, tried: Trials) -> Callable[..., None]:
    start, ratio, count = tried
    fill_shares, search, unit = sharer(book), searcher(book), book.unit
    tried_variants, last_variants = book.variants
    is_shifted, lowest = book.is_shifted, book.levels[0]

    @inline
    def try_scales(
        w: Weighted, first: int, size: int, flat: Vector, codes: Array, trials: Array, at: int
    ) -> Vector:
        """Notes each trial's ideal scale, squares and error. Returns the best one's ideal scale."""
        scale = maximum(_typical_size(w, first, size), _LEAST_SCALE) * start
        least, best = splat(np.inf, scale), splat(0, scale)
        for trial in range(count):
            used = select((flat != 0) & (trial == 0), flat, scale)
            of_product, of_square = search(
                w, first, size, used, tried_variants, splat(0, codes), codes
            )
            ideal = maximum(of_product / of_square, 0)
            error = -ideal * of_product
            set_row(trials, 3 * (at + trial), ideal)
            set_row(trials, 3 * (at + trial) + 1, of_square)
            set_row(trials, 3 * (at + trial) + 2, error)
            best, least = select(error < least, ideal, best), minimum(error, least)
            scale *= ratio
        return best

    def fit(x: Array, importance: Array, fields: Array, scheme: Scheme, upcoming: Array) -> None:
        size, sub, top = scheme.size, scheme.sub, scheme.scale_top
        w = Weighted(x, importance, scratch(TILE, np.float32))
        trials, largest = scratch(TILE, np.float32), splat(0, x)
        _normalize(importance, size)
        # In some codebooks, only the lowest level makes a word of equal magnitudes.
        flat = splat(0, x) if is_shifted else _flat_size(x, size) / lowest
        for number in range(size // sub):
            fetch(upcoming, number * sub * LANES, sub * LANES)
            fill_shares(w, number * sub, sub)
            largest = maximum(
                try_scales(w, number * sub, sub, flat, fields, trials, number * count), largest
            )

        # This scale would give the widest sub-block the top multiple.
        widest = largest / (unit * (2 * top + 1))
        least, scale = splat(np.inf, x), splat(_LEAST_HALF, x)
        for share in range(34, 24, -1):  # in 32nds
            half = _as_half(clip(widest * (share / 32), _LEAST_HALF, _LARGEST_HALF), fields)
            error = splat(0, x)
            for number in range(size // sub):
                error += _best_multiple(trials, number * count, count, half * unit, top)[0]
            scale, least = select(error < least, half, scale), minimum(error, least)

        of_product = of_square = splat(0, x)
        for number in range(size // sub):
            level = _best_multiple(trials, number * count, count, scale * unit, top)[1]
            multiple = (2 * level + 1) * unit
            product, square = search(
                w, number * sub, sub, scale * multiple, last_variants, splat(0, fields), fields
            )
            set_row(fields, SUB_SCALES + number, level)
            of_product = fma(multiple, product, of_product)
            of_square = fma(multiple * multiple, square, of_square)
        refitted = clip(of_product / of_square, 0, _LARGEST_HALF)
        set_half(fields, SCALE, select(widest > _LARGEST_HALF, np.inf, refitted))

    return inline(fit)
