"""Summing samples into `X'X`, and checking a Hessian that is given."""

import numpy as np

from nqk._kernels.floats import load_floats, working_type
from nqk._kernels.panels import TILE, WIDTH, add_products
from nqk._runtime.arithmetic import absolute, convert, splat
from nqk._runtime.jit import kernel
from nqk._runtime.lanes import any_lane, transpose
from nqk._runtime.memory import Array, element, load, prefetch, scratch, store
from nqk._runtime.vector import LANES

_TERMS = 64
_ASYMMETRY = 1 / 128  # of the two diagonal entries: more than rounding to bfloat16 explains


@kernel
def samples_to_panels(x: Array, columns: int, panels: Array, start: int, stop: int) -> None:
    """Panel `p` gets columns `64 p` onward of every sample, padded with zeros."""
    samples = len(x) // columns
    for sample in range(start, stop):
        for column in range(0, (columns + WIDTH - 1) & -WIDTH, LANES):
            values = load_floats(x, sample * columns + column, columns - column)
            at = (column & -WIDTH) * samples + sample * WIDTH + (column & WIDTH - 1)
            store(panels, at, convert(values, np.float32))


@kernel
def add_samples(
    panels: Array, samples: int, tiles: Array, places: Array, start: int, stop: int
) -> None:
    """Add to the 64 x 64 tiles of the Hessian. `places` has each tile's row and column."""
    for tile in range(start, stop):
        down, across = places[tile, 0] * samples * WIDTH, places[tile, 1] * samples * WIDTH
        for first in range(0, samples, _TERMS):
            terms, skip = min(_TERMS, samples - first), first * WIDTH
            add_products(
                tiles, tile * TILE, WIDTH,
                panels, down + skip, 1, WIDTH,
                panels, across + skip, WIDTH, terms, 1, across + skip + TILE,
            )  # fmt: skip


@kernel
def is_unsound(hessian: Array, diagonal: Array, start: int, stop: int) -> bool:
    """Whether these strips of 16 rows hold a NaN or an infinity, or differ from their columns."""
    size, like = len(diagonal), working_type(hessian)
    tile, turned = scratch(256, like), scratch(256, like)
    is_bad = like != like
    for top in range(start * LANES, stop * LANES, LANES):
        for left in range(0, top + 1, LANES):
            for row in range(LANES):
                prefetch(hessian, (left + row + LANES) * size + top)
                count = size - top if left + row < size else 0
                store(tile, row * LANES, load_floats(hessian, (left + row) * size + top, count))
            transpose(tile, 0, LANES, turned, 0, LANES)
            across = convert(load(diagonal, left, size - left), like) * _ASYMMETRY
            for row in range(min(LANES, size - top)):
                prefetch(hessian, (top + row) * size + left + 2 * LANES)
                values = load_floats(hessian, (top + row) * size + left, size - left)
                allowed = across + splat(element(diagonal, top + row), like) * _ASYMMETRY
                gap = absolute(values - load(turned, row * LANES))
                is_bad |= ~((gap <= allowed) & (gap < np.inf))
    return bool(any_lane(is_bad))
