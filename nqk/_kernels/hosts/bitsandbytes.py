"""bitsandbytes' 4-bit blocks: flat, with the first of two codes in the high nibble.

`table` holds 16 midpoints in rising order, and then the code of the level below each.
"""

import numpy as np

from nqk._kernels.floats import load_float32, store_floats
from nqk._kernels.microscaling import block_peaks
from nqk._runtime.arithmetic import bitcast, convert, maximum, select, splat
from nqk._runtime.jit import inline, kernel
from nqk._runtime.lanes import any_lane, lane_numbers, shuffler
from nqk._runtime.lookup import permute
from nqk._runtime.memory import (
    READ_AHEAD,
    Array,
    element,
    load,
    load_lanes,
    prefetch,
    scratch,
    store,
)
from nqk._runtime.vector import LANES, Vector

LEAST_PEAK = 1e-38

_evens, _odds = shuffler(range(0, 32, 2)), shuffler(range(1, 32, 2))
_each_twice = shuffler(index // 2 for index in range(LANES))


@inline
def _code(
    steps: Vector, middle: float, bounds: tuple[Vector, Vector, Vector], codes: Vector
) -> Vector:
    """A binary search, in which a tie takes the lower level."""
    rank = select(steps > middle, splat(8, np.int32), 0)
    rank = select(steps > permute(bounds[0], rank), rank + 4, rank)
    rank = select(steps > permute(bounds[1], rank), rank + 2, rank)
    return permute(codes, select(steps > permute(bounds[2], rank), rank + 1, rank))


@kernel
def encode_blocks(
    x: Array, table: Array, peaks: Array, data: Array, length: int, start: int, stop: int
) -> bool:
    """For whole blocks, whose length is a multiple of 32. True after a NaN or an infinity."""
    tile, gains, failed = scratch(256, np.int32), scratch(LANES, np.float32), False
    middle, bounds = element(table, 7), (load(table, 3), load(table, 1), load(table, 0))
    low_codes = load(table, LANES)
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        peak = bitcast(block_peaks(x, tile, first, count, length), np.float32)
        failed |= any_lane(~(peak < np.inf))
        store(peaks, first, peak, count)
        store(gains, 0, splat(1, peak) / maximum(peak, LEAST_PEAK))
        for block in range(count):
            gain, begin = element(gains, block), (first + block) * length
            for at in range(begin, begin + length, 2 * LANES):
                prefetch(x, at + 2 * READ_AHEAD)
                prefetch(x, at + 2 * READ_AHEAD + LANES)
                pair = load_float32(x, at) * gain, load_float32(x, at + LANES) * gain
                high = _code(_evens(pair[0], pair[1]), middle, bounds, low_codes)
                low = _code(_odds(pair[0], pair[1]), middle, bounds, low_codes)
                store(data, at >> 1, convert(convert(high * 16 + low, np.int32), data))
    return failed


@kernel
def decode_blocks(
    data: Array, levels: Array, peaks: Array, out: Array, length: int, start: int, stop: int
) -> None:
    """The last block may be short."""
    shifts, entries = (~lane_numbers(np.int32) & 1) << 2, load(levels, 0)
    for block in range(start, stop):
        scaled, end = entries * element(peaks, block), min((block + 1) * length, len(out))
        for at in range(block * length, end, LANES):
            pairs = load_lanes(8, data, at >> 1, len(data) - (at >> 1))
            codes = _each_twice(convert(pairs, np.int32)) >> shifts
            store_floats(out, at, permute(scaled, codes), end - at)
