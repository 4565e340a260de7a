"""Turning 16 blocks on their side, and back."""

from typing import Any, TypeAlias

import numpy as np
from numba import types

from nqk._kernels.floats import BFLOAT16_KIND, FLOAT16_KIND, FLOAT32_KIND, load_float32
from nqk._runtime.arithmetic import bitcast, maximum, minimum, splat
from nqk._runtime.jit import by_type, inline
from nqk._runtime.lanes import lane, lane_numbers, transpose
from nqk._runtime.memory import (
    READ_AHEAD,
    Array,
    load,
    load_lanes,
    prefetch,
    scratch,
    store,
    stream,
    viewed,
)
from nqk._runtime.vector import LANES, Vector

WORDS = 64 * LANES  # room for the longest block's 32-bit words, a row for each
_STAGED_BYTES = 4 * WORDS + 64

Upcoming: TypeAlias = Any
"""The floats of the next blocks, only for fetching: an array, and its elements for each float."""


@inline
def lane_items(first: int, stop: int) -> Vector:
    """Each lane's block or row. The lanes past the last repeat it."""
    return minimum(lane_numbers(np.int64) + first, stop - 1)


@inline
def _load_typed(x: Array, starts: Vector, column: int, square: Array) -> None:
    for block in range(LANES):
        store(square, block * LANES, load_float32(x, lane(starts, block) + column))


def _load_by_kind(x: tuple[Array, int], starts: Vector, column: int, square: Array) -> None:
    raw, kind = x
    if kind == BFLOAT16_KIND:
        _load_typed(viewed(raw, np.uint16), starts, column, square)
    elif kind == FLOAT16_KIND:
        _load_typed(viewed(raw, np.int16), starts, column, square)
    elif kind == FLOAT32_KIND:
        _load_typed(viewed(raw, np.float32), starts, column, square)
    else:
        _load_typed(viewed(raw, np.float64), starts, column, square)


@by_type
def _load_square(x: Any, starts: Any, column: Any, square: Any) -> Any:
    return _load_by_kind if isinstance(x, types.BaseTuple) else _load_typed


@inline
def load_tile(x: Array | tuple[Array, int], starts: Vector, size: int, tile: Array) -> Vector:
    """Read `size` elements from each lane's start. Returns each one's largest magnitude bits.

    `x` is an array of floats, or `(bytes, kind)`, with which one kernel serves every type.
    """
    square, largest = scratch(256, np.float32), splat(0, np.int32)
    for column in range(0, size, LANES):
        _load_square(x, starts, column, square)
        transpose(square, 0, LANES, tile, column * LANES, LANES)
        for at in range(column * LANES, (column + LANES) * LANES, LANES):
            largest = maximum(bitcast(load(tile, at), np.int32) & 0x7FFFFFFF, largest)
    return largest


@by_type
def _per_cache_line(x: Any) -> Any:
    count = 512 // x.dtype.bitwidth
    return lambda x: count


@inline
def fetch(upcoming: Upcoming, at: int, count: int) -> None:
    x, width = upcoming
    for line in range(0, count * width, _per_cache_line(x)):
        prefetch(x, at * width + line)


@inline
def fetch_row(upcoming: Upcoming, number: int) -> None:
    """For a quick fit to call once for each row. Spread so, fetches overlap with its arithmetic."""
    x, width = upcoming
    prefetch(x, (READ_AHEAD + number * LANES) * width)


@inline
def store_blocks(words: Array, block_bytes: int, data: Array, first: int, count: int) -> None:
    """Write `count` blocks, from block `first`, whose words are in the lanes of `words`."""
    staged = scratch(_STAGED_BYTES, np.uint8)
    # The last piece of each block runs into the next block, so it is written first.
    for byte in range((block_bytes - 1) & -64, -1, -64):
        transpose(words, byte // 4 * LANES, LANES, staged, byte, block_bytes)
    size = count * block_bytes
    for at in range(0, size, LANES):
        stream(data, first * block_bytes + at, load(staged, at), size - at)


@inline
def load_blocks(data: Array, block_bytes: int, first: int, words: Array) -> None:
    """The reverse of `store_blocks`. Blocks past the end read as zeros."""
    staged = scratch(_STAGED_BYTES, np.uint8)
    for at in range(0, LANES * block_bytes + 64, 64):
        prefetch(data, (first + 4 * LANES) * block_bytes + at)
        remaining = len(data) - first * block_bytes - at
        store(staged, at, load_lanes(64, data, first * block_bytes + at, remaining))
    for byte in range(0, block_bytes, 64):
        transpose(staged, byte, block_bytes, words, byte // 4 * LANES, LANES)
