"""The tables by which the kernels find each element's block. See `nqk._kernels.layout`."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nqk._api.arrays import Array
from nqk._api.blocks import Shape, grid_shape
from nqk._kernels.layout import LARGEST_TILE, Pattern
from nqk._runtime.vector import LANES

# From these lengths on, the end of a row, or of a run that stops within a vector, costs little.
_LONG_ROW, _LONG_RUN = 256, 512


class Layout(NamedTuple):
    table: Array
    pattern: Pattern | None
    slabs: int
    slab_blocks: int

    @property
    def guide(self) -> Array | Pattern:
        """What a kernel that streams through the elements follows."""
        return self.pattern or self.table


def merged_axes(shape: Shape, block: Shape) -> tuple[Shape, Shape]:
    """The shape and block of the fewest axes that give each element the same block."""
    axes = [(1, 1)]
    for length, size in zip(shape, block, strict=True):
        outer_length, outer_size = axes[-1]
        if outer_size == 1 and length % size == 0:
            axes[-1] = outer_length * length, size
        elif size == length:
            axes[-1] = outer_length * length, outer_size * size
        elif outer_length == 1:
            axes[-1] = length, size
        else:
            axes.append((length, size))
    lengths, sizes = zip(*axes, strict=True)
    return lengths, sizes


def table_of(shape: Shape, block: Shape) -> Array:
    lengths, sizes = merged_axes(shape, block)
    grid = grid_shape(lengths, sizes)
    strides = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
    return np.array(list(zip(lengths, sizes, strides, strict=True)), np.int64)


@functools.lru_cache(maxsize=256)
def layout_of(shape: Shape, block: Shape) -> Layout:
    table, pattern = table_of(shape, block), None
    row, run, _ = table[-1].tolist()
    has_short_runs = 1 < run < min(row, _LONG_RUN) and run % LANES
    if has_short_runs or (len(table) > 1 and row < _LONG_ROW):
        pattern = _pattern_of(table)
        table = pattern.table
    lengths, sizes, strides = table.T.tolist()
    cut = next((axis for axis, size in enumerate(sizes) if size > 1), len(sizes) - 1)
    slabs = math.prod(grid_shape(tuple(lengths), tuple(sizes))[: cut + 1])
    return Layout(table, pattern, slabs, strides[cut])


def _pattern_of(table: Array) -> Pattern:
    """A tile holds the last axes whole, as many as fit, and a stretch of the one before them."""
    axis, inner = len(table) - 1, np.zeros(1, np.int64)
    while axis and len(inner) * table[axis, 0] <= LARGEST_TILE:
        inner, axis = _blocks_along(table[axis], table[axis, 0], inner), axis - 1
    length, size, stride = table[axis].tolist()
    step = size if size * len(inner) <= LARGEST_TILE else 1
    steps = LARGEST_TILE // (step * len(inner))
    steps -= steps % LANES if steps >= LANES else 0  # whole vectors of elements and of blocks
    blocks = _blocks_along(table[axis], min(steps * step, length), inner)

    padded = np.pad(blocks, (0, LANES - 1), "edge").astype(np.int16)
    vectors = sliding_window_view(padded, LANES).T
    return Pattern(
        np.vstack([table[:axis], [length * len(inner), size * len(inner), stride]]),
        len(blocks),
        step * len(inner),
        padded,
        functools.reduce(np.minimum, vectors),
        functools.reduce(np.maximum, vectors),
        (np.maximum.accumulate(blocks) + 1).astype(np.int16),
        *_members(blocks),
    )


def _blocks_along(axis: Array, count: int, inner: Array) -> Array:
    """The blocks of `count` copies of `inner` along an axis, which is a row of the table."""
    _, size, stride = axis
    return np.ravel(np.add.outer(np.arange(count) // size * stride, inner))


def _members(blocks: Array) -> tuple[Array, int]:
    sizes = np.bincount(blocks)
    count, shares = len(sizes), max(LANES // len(sizes), 1)
    depth = -(-int(sizes.max()) // shares)
    share, block = np.divmod(np.arange(-(-count // LANES) * LANES).reshape(-1, 1, LANES), count)
    ranks = np.minimum(np.arange(depth)[:, None] * shares + share, sizes[block] - 1)
    members = np.argsort(blocks, kind="stable")[(np.cumsum(sizes) - sizes)[block] + ranks]
    return members.astype(np.int32).reshape(-1), depth
