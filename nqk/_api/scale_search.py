"""Running the search behind `importance` over a whole tensor."""

import math

import numpy as np

from nqk._api.arrays import FLOAT32, FLOAT64, Array, source, target, working_type
from nqk._api.blocks import Shape
from nqk._api.layouts import table_of
from nqk._kernels.affine_search import (
    PIECE,
    ROUNDS,
    Room,
    accept_all,
    propose_all,
    search_blocks,
    sum_pieces,
)
from nqk._kernels.grids import Grid, IntegerGrid
from nqk._runtime.parallel import parallel_for
from nqk._runtime.vector import LANES

LARGEST_SMALL_BLOCK = 1 << 16
_BATCH_ELEMENTS = 2048
_COST_OF_A_ROUND = 16
_MOST_ESTIMATED_STEPS = 255  # on a finer grid, an estimate would seldom be sure enough
_SAFE_IMPORTANCE = 2.0**500  # within this factor of 1, no exact error overflows or vanishes


def _room(size: int, x: Array) -> Room:
    return Room(*(np.empty(size + LANES, dtype) for dtype in (working_type(x), FLOAT64, FLOAT32)))


def _repeating(importance: Array) -> Array:
    """At least a vector's worth, and one more vector, so that a load may start at any column."""
    columns = len(importance) * -(-LANES // len(importance))
    return source(np.resize(importance, columns + LANES))


def search_small(
    x: Array, importance: Array, scale: Array, zero_point: Array, block: Shape, grid: Grid
) -> bool:
    """Fill `scale` and `zero_point`, with whole blocks for each thread. True after an overflow."""
    scale[...] = 1  # the search stops at an overflow, and the error looks for the first one
    size, greatest = math.prod(block), float(importance.max())
    batch = min(max(_BATCH_ELEMENTS // size, 1), LANES)
    is_coarse = (
        isinstance(grid, IntegerGrid) and grid.highest - grid.lowest <= _MOST_ESTIMATED_STEPS
    )
    unit = 1 / greatest if is_coarse and 1 / _SAFE_IMPORTANCE < greatest < _SAFE_IMPORTANCE else 0.0
    arguments = source(x), _repeating(importance), unit, target(scale), target(zero_point)
    table = table_of(x.shape, block)

    def run(start: int, stop: int) -> bool:
        return search_blocks(*arguments, table, grid, _room(batch * size, x), batch, start, stop)

    cost = (size + LANES) * ROUNDS * _COST_OF_A_ROUND
    return any(parallel_for(run, scale.size, cost=cost, multiple=batch))


def search_large(
    x: Array,
    importance: Array,
    extremes: tuple[Array, Array],
    scale: Array,
    zero_point: Array,
    block: Shape,
    grid: Grid,
) -> None:
    """Improve `scale` and `zero_point`, with threads that each sum a part of a block's errors.

    The contract sums them in one order. That is done too, where the order could decide.
    """
    blocks, size = scale.size, math.prod(block)
    ends, trials = np.empty(2 * blocks), np.empty(2 * LANES * blocks, FLOAT32)
    arguments = source(x), _repeating(importance), table_of(x.shape, block), grid, trials
    pieces, stored = blocks * -(-size // PIECE), (target(scale), target(zero_point))

    def sums_of(start: int, stop: int) -> Array:
        sums = np.zeros(LANES * blocks)
        sum_pieces(*arguments, _room(PIECE, x), sums, start, stop)
        return sums

    for turn in (0, ROUNDS - 1) if grid.symmetric else range(ROUNDS):
        propose_all(*extremes, ends, turn, grid, target(scale), trials)
        with np.errstate(over="ignore"):
            sums = np.sum(parallel_for(sums_of, pieces, cost=PIECE * _COST_OF_A_ROUND), axis=0)
        # In any order, a sum of n terms of one sign is off by under n * 2^-53 of itself.
        if not accept_all(sums, 8 * size * 2.0**-53, ends, trials, turn, *stored):
            sums, room = np.zeros(LANES * blocks), _room(PIECE, x)
            for start in range(0, pieces, PIECE):  # in steps, which lets Ctrl-C through
                sum_pieces(*arguments, room, sums, start, min(start + PIECE, pieces))
            accept_all(sums, 0.0, ends, trials, turn, *stored)
