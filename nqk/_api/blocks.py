"""Block shapes: what users pass, and how many blocks that makes."""

import functools
import operator
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

Shape: TypeAlias = tuple[int, ...]
Block: TypeAlias = int | Literal["row"] | Sequence[int] | None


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
