"""Finding each block's extremes, and quantizing with the scales that they give."""

from typing import Any

import numpy as np
from numba import types

from nqk._kernels.affine import encode
from nqk._kernels.affine_scale import parameters
from nqk._kernels.floats import (
    fetch_stream,
    load_32_in_any_order,
    load_floats,
    store_floats,
    working_type,
)
from nqk._kernels.grids import Grid
from nqk._kernels.layout import (
    COMMON_RUN,
    LARGEST_TILE,
    Pattern,
    locate,
    locate_tile,
    run_length,
    slab_start,
)
from nqk._runtime.arithmetic import convert, maximum, minimum, select, splat
from nqk._runtime.jit import by_type, inline, kernel, subroutine
from nqk._runtime.lanes import (
    any_lane,
    first_lanes,
    greatest_of_rows,
    least_of_rows,
)
from nqk._runtime.memory import READ_AHEAD, Array, element, gather, load, prefetch, scratch, store
from nqk._runtime.vector import LANES, Vector


@inline
def run_extremes(x: Array, at: int, stop: int) -> tuple[Vector, Vector]:
    """Vectors whose least and greatest lanes are the run's extremes. NaNs are passed over."""
    least = splat(np.inf, working_type(x))
    greatest = -least
    while at + 2 * LANES <= stop:
        fetch_stream(x, at, 2 * LANES)
        first, second = load_32_in_any_order(x, at)
        least = minimum(minimum(first, second), least)
        greatest = maximum(maximum(second, first), greatest)
        at += 2 * LANES
    while at < stop:
        values = select(first_lanes(stop - at), load_floats(x, at, stop - at), np.nan)
        least, greatest = minimum(values, least), maximum(values, greatest)
        at += LANES
    return least, greatest


@inline
def _merge(extremes: tuple[Array, Array], at: int, low: Vector, high: Vector, count: int) -> None:
    least, greatest = extremes
    store(least, at, minimum(low, load(least, at, count)), count)
    store(greatest, at, maximum(high, load(greatest, at, count)), count)


@subroutine
def _scan_across(
    x: Array, extremes: tuple[Array, Array], block: int, start: int, stop: int
) -> None:
    """Each element is in the next block. In a function of its own, the loop spills no register."""
    for at in range(start, stop, LANES):
        prefetch(x, at + READ_AHEAD)
        values = load_floats(x, at, stop - at)
        _merge(extremes, block + at - start, values, values, stop - at)


@subroutine
def _scan_runs(
    layout: Array, x: Array, least: Array, greatest: Array, first_block: int, at: int, stop: int
) -> None:
    """Widen the extremes of the blocks from `first_block` to hold the elements `at` to `stop`."""
    width = run_length(layout)
    lows, highs = scratch(256, least), scratch(256, least)
    for row in range(0, 256, LANES):
        store(lows, row, splat(0, least))
        store(highs, row, splat(0, least))
    while at < stop:
        block, run_stop, row_stop = locate(layout, at, stop)
        block -= first_block
        if width == 1:
            _scan_across(x, (least, greatest), block, at, row_stop)
            at = row_stop
        while at < row_stop:
            if width == COMMON_RUN and run_stop - at == width and row_stop - at >= LANES * width:
                for run in range(LANES):
                    first, second = load_32_in_any_order(x, at)
                    store(lows, run * LANES, minimum(first, second))
                    store(highs, run * LANES, maximum(second, first))
                    at += COMMON_RUN
                run_stop, runs = min(at + width, row_stop), LANES
                low, high = least_of_rows(lows), greatest_of_rows(highs)
            else:
                runs = 0
                while runs < LANES and at < row_stop:
                    low, high = run_extremes(x, at, run_stop)
                    store(lows, runs * LANES, low)
                    store(highs, runs * LANES, high)
                    at, run_stop, runs = run_stop, min(run_stop + width, row_stop), runs + 1
                low, high = least_of_rows(lows), greatest_of_rows(highs)
            _merge((least, greatest), block, low, high, runs)
            block += runs


@subroutine
def _scan_tiles(
    pattern: Pattern, x: Array, least: Array, greatest: Array, first_block: int, at: int, stop: int
) -> None:
    tile, shares = scratch(LARGEST_TILE, least), scratch(48, least)
    blocks = element(pattern.reached, pattern.size - 1)
    while at < stop:
        block, start, at = locate_tile(pattern, at, stop)
        for place in range(0, pattern.size, LANES):
            count = at - start - place
            prefetch(x, start + place + READ_AHEAD)
            values = load_floats(x, start + place, count)
            store(tile, place, select(first_lanes(count), values, np.nan))
        reached = element(pattern.reached, at - start - 1)
        for first in range(0, reached, LANES):
            low = splat(np.inf, least)
            high = -low
            for row in range(first * pattern.depth, (first + LANES) * pattern.depth, LANES):
                values = gather(tile, 0, load(pattern.members, row))
                low, high = minimum(values, low), maximum(values, high)
            if 2 * blocks <= LANES:
                store(shares, 0, low)
                store(shares, LANES, high)
                for share in range(blocks, LANES - blocks + 1, blocks):
                    low = minimum(load(shares, share), low)
                    high = maximum(load(shares, LANES + share), high)
            _merge((least, greatest), block - first_block + first, low, high, reached - first)


@by_type
def _scan(layout: Any, x: Any, least: Any, greatest: Any, first: Any, at: Any, stop: Any) -> Any:
    chosen = _scan_runs if isinstance(layout, types.Array) else _scan_tiles
    return lambda layout, x, least, greatest, first, at, stop: chosen(
        layout, x, least, greatest, first, at, stop
    )


@kernel
def scan_range(
    x: Array, layout: Array | Pattern, least: Array, greatest: Array, start: int, stop: int
) -> None:
    _scan(layout, x, least, greatest, 0, start, stop)


@subroutine
def derive(
    least: Array,
    greatest: Array,
    scales: Array,
    zero_points: Array,
    grid: Grid,
    start: int,
    stop: int,
) -> bool:
    """Store the parameters of the blocks `start` to `stop`. True if a scale did not fit."""
    overflowed = False
    for block in range(start, stop, LANES):
        count = stop - block
        low, high = load(least, block - start, count), load(greatest, block - start, count)
        scale, zero_point, too_large = parameters(low, high, grid, scales)
        # An overflow is stored as infinity, so that the caller can say where it was.
        store_floats(scales, block, select(too_large, np.inf, scale), count)
        zero_point = select(too_large, 0, zero_point)
        store(zero_points, block, convert(convert(zero_point, np.int32), zero_points), count)
        overflowed |= any_lane(too_large)
    return overflowed


@by_type
def _derive(
    least: Any, greatest: Any, scales: Any, zero_points: Any, grid: Any, start: Any, stop: Any
) -> Any:
    chosen = getattr(grid.instance_class, "derive", derive)  # see hosts/
    return lambda least, greatest, scales, zero_points, grid, start, stop: chosen(
        least, greatest, scales, zero_points, grid, start, stop
    )


@kernel
def derive_all(
    least: Array, greatest: Array, scales: Array, zero_points: Array, grid: Grid
) -> bool:
    return bool(_derive(least, greatest, scales, zero_points, grid, 0, len(scales)))


@kernel
def quantize_slabs(
    x: Array,
    scales: Array,
    zero_points: Array,
    codes: Array,
    layout: Array | Pattern,
    table: Array,
    grid: Grid,
    extremes: Array,
    slab_blocks: int,
    layers: int,
    start: int,
    stop: int,
) -> bool:
    """Scan, derive and encode as many slabs at a time as `extremes` has room for.

    They are still in the cache when they are read again. `x` is `layers` tensors of this layout,
    which share their blocks. True after a NaN or an overflow.
    """
    least, greatest = extremes[0], extremes[1]
    batch, failed = len(least) // slab_blocks, False
    end, layer_size = slab_start(table, start), len(x) // layers
    for slab in range(start, stop, batch):
        last = min(slab + batch, stop)
        at, end = end, slab_start(table, last)
        for block in range(0, len(least), LANES):
            store(least, block, splat(np.inf, least), len(least) - block)
            store(greatest, block, splat(-np.inf, least), len(least) - block)
        first_block, last_block = slab * slab_blocks, last * slab_blocks
        for skip in range(0, len(x), layer_size):
            _scan(layout, x[skip:], least, greatest, first_block, at, end)
        failed |= _derive(least, greatest, scales, zero_points, grid, first_block, last_block)
        for skip in range(0, len(x), layer_size):
            failed |= encode(
                layout, x[skip:], scales, zero_points, codes[skip:], grid, end - at, at, end
            )
    return failed
