"""Block shapes: what users pass, and the layout table that the kernels walk."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from nqk._api.arrays import Array

Shape: TypeAlias = tuple[int, ...]
Block: TypeAlias = int | Sequence[int] | None


class Layout(NamedTuple):
    table: Array
    """See `nqk._kernels.layout`."""
    slabs: int
    slab_blocks: int


def block_shape(block: Block, shape: Shape) -> Shape:
    """One positive size for each axis, none longer than its axis."""
    if block is None or type(block) is int or (type(block) is tuple and _all_ints(block)):
        return _remembered_block_shape(block, shape)
    return _block_shape(block, shape)


def _all_ints(sizes: Shape) -> bool:
    return all(type(size) is int for size in sizes)  # True and 1.0 equal 1, but are refused


def _block_shape(block: Block, shape: Shape) -> Shape:
    if block is None:
        sizes: Sequence[int] = (-1,) * len(shape)
    elif isinstance(block, Sequence) or np.ndim(block):
        sizes = block  # type: ignore[assignment]
    else:
        sizes = (*(1,) * (len(shape) - 1), block)
    try:
        if any(isinstance(size, bool) for size in sizes):
            raise TypeError
        sizes = [operator.index(size) for size in sizes]
    except TypeError:
        raise TypeError(
            f"block must be None, a whole number or a tuple of them, not {block!r}"
        ) from None
    if any(size < 1 and size != -1 for size in sizes):
        raise ValueError(f"block sizes must be at least 1, or -1 for a whole axis, not {block!r}")
    if not shape and (block is None or np.isscalar(block)):
        return ()
    if len(sizes) != len(shape):
        raise ValueError(f"block {block!r} does not fit shape {shape}: it needs {len(shape)} sizes")
    pairs = zip(sizes, shape, strict=True)
    return tuple(max(1, n if size == -1 else min(size, n)) for size, n in pairs)


_remembered_block_shape = functools.lru_cache(maxsize=256)(_block_shape)


@functools.lru_cache(maxsize=256)
def grid_shape(shape: Shape, block: Shape) -> Shape:
    """How many blocks lie along each axis. The last may be short."""
    return tuple(-(-n // size) for n, size in zip(shape, block, strict=True))


def _merged_axes(shape: Shape, block: Shape) -> list[tuple[int, int]]:
    """The fewest axes that give each element the same block. Longer rows make faster loops."""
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
    return axes


@functools.lru_cache(maxsize=256)
def layout_of(shape: Shape, block: Shape) -> Layout:
    lengths, sizes = zip(*_merged_axes(shape, block), strict=True)
    grid = grid_shape(lengths, sizes)
    strides = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
    table = np.array(list(zip(lengths, sizes, strides, strict=True)), np.int64)
    cut = next((axis for axis, size in enumerate(sizes) if size > 1), len(sizes) - 1)
    return Layout(table, math.prod(grid[: cut + 1]), strides[cut])
