"""Affine codes from given scales and zero points, and back.

Zero points are one for each block, or a single one for all. For minifloats they are 0.
"""

from typing import Any

import numpy as np
from numba import types

from nqk._kernels.floats import (
    fetch_stream,
    held_within,
    largest_of,
    load_floats,
    splat_float,
    stream_floats,
    to_working,
    working_type,
)
from nqk._kernels.grids import Grid, code_for, least_steps, restored
from nqk._kernels.layout import COMMON_RUN, Pattern, locate, locate_tile, run_length
from nqk._runtime.arithmetic import absolute, convert, select, splat
from nqk._runtime.jit import by_type, inline, kernel, subroutine
from nqk._runtime.lanes import any_lane, first_lanes
from nqk._runtime.lookup import permute
from nqk._runtime.memory import STREAM_AHEAD, Array, element, gather, load, prefetch, stream
from nqk._runtime.vector import LANES, Vector


@inline
def _shared_parameters(
    scales: Array, zero_points: Array, block: int, like: Vector
) -> tuple[Vector, Vector]:
    """One block's scale and zero point, in every lane."""
    zero_point = element(zero_points, block if len(zero_points) > 1 else 0)
    return convert(splat_float(scales, block), like), splat(zero_point, like)


@inline
def _lane_parameters(
    scales: Array, zero_points: Array, block: int, count: int, like: Vector
) -> tuple[Vector, Vector]:
    """Consecutive blocks' scales and zero points, one in each lane."""
    scale = convert(load_floats(scales, block, count), like)
    if len(zero_points) == 1:
        return scale, splat(element(zero_points, 0), like)
    return scale, convert(load(zero_points, block, count), like)


@inline
def _tile_parameters(
    pattern: Pattern, scales: Array, zero_points: Array, first: int, place: int, like: Vector
) -> tuple[Vector, Vector]:
    """For the 16 elements from `place` in a tile whose first block is `first`."""
    blocks = convert(load(pattern.blocks, place), np.int32)
    low, high = element(pattern.least, place), element(pattern.greatest, place) - (LANES - 1)
    count = len(scales) - first
    scale, zero_point = _lane_parameters(scales, zero_points, first + low, count - low, like)
    scale, zero_point = permute(scale, blocks - low), permute(zero_point, blocks - low)
    if high > low:
        far_scale, far_zero = _lane_parameters(
            scales, zero_points, first + high, count - high, like
        )
        scale = select(blocks < high, scale, permute(far_scale, blocks - high))
        zero_point = select(blocks < high, zero_point, permute(far_zero, blocks - high))
    return scale, zero_point


@inline
def _encode_vector(
    x: Array, codes: Array, at: int, count: int, parameters: tuple[Vector, Vector], grid: Grid
) -> Vector:
    values = load_floats(x, at, count)
    scale, zero_point = parameters
    stream(codes, at, convert(code_for(values, scale, zero_point, grid), codes), count)
    return values != values


@subroutine
def _encode_runs(
    layout: Array,
    x: Array,
    scales: Array,
    zero_points: Array,
    codes: Array,
    grid: Grid,
    ahead: int,
    at: int,
    stop: int,
) -> bool:
    """Write codes, and fetch the input that lies `ahead`. True if there was a NaN."""
    like, width = working_type(x), run_length(layout)
    is_nan = like != like
    while at < stop:
        block, run_stop, row_stop = locate(layout, at, stop)
        while at < row_stop:
            if width == 1:
                each = _lane_parameters(scales, zero_points, block, row_stop - at, like)
                prefetch(x, at + ahead)
                is_nan |= _encode_vector(x, codes, at, row_stop - at, each, grid)
                at, block = min(at + LANES, row_stop), block + LANES
                continue
            while width == COMMON_RUN and run_stop - at == width:
                shared = _shared_parameters(scales, zero_points, block, like)
                for part in range(0, COMMON_RUN, LANES):
                    prefetch(x, at + part + ahead)
                    is_nan |= _encode_vector(x, codes, at + part, LANES, shared, grid)
                at, run_stop, block = run_stop, min(run_stop + width, row_stop), block + 1
            if at == row_stop:
                break
            shared = _shared_parameters(scales, zero_points, block, like)
            while at + LANES <= run_stop:
                prefetch(x, at + ahead)
                is_nan |= _encode_vector(x, codes, at, LANES, shared, grid)
                at += LANES
            if at < run_stop:
                is_nan |= _encode_vector(x, codes, at, run_stop - at, shared, grid)
            at, run_stop, block = run_stop, min(run_stop + width, row_stop), block + 1
    return bool(any_lane(is_nan))


@subroutine
def _encode_tiles(
    pattern: Pattern,
    x: Array,
    scales: Array,
    zero_points: Array,
    codes: Array,
    grid: Grid,
    ahead: int,
    at: int,
    stop: int,
) -> bool:
    like = working_type(x)
    is_nan = like != like
    while at < stop:
        first, start, end = locate_tile(pattern, at, stop)
        while at < end:
            each = _tile_parameters(pattern, scales, zero_points, first, at - start, like)
            prefetch(x, at + ahead)
            is_nan |= _encode_vector(x, codes, at, end - at, each, grid)
            at += LANES
        at = end
    return bool(any_lane(is_nan))


@by_type
def encode(
    layout: Any,
    x: Any,
    scales: Any,
    zeros: Any,
    codes: Any,
    grid: Any,
    ahead: Any,
    at: Any,
    stop: Any,
) -> Any:
    chosen = _encode_runs if isinstance(layout, types.Array) else _encode_tiles
    return lambda layout, x, scales, zeros, codes, grid, ahead, at, stop: chosen(
        layout, x, scales, zeros, codes, grid, ahead, at, stop
    )


@kernel
def encode_range(
    x: Array,
    scales: Array,
    zero_points: Array,
    codes: Array,
    layout: Array | Pattern,
    grid: Grid,
    start: int,
    stop: int,
) -> bool:
    return bool(encode(layout, x, scales, zero_points, codes, grid, STREAM_AHEAD, start, stop))


@inline
def _decode_vector(
    codes: Array,
    out: Array,
    at: int,
    count: int,
    parameters: tuple[Vector, Vector],
    grid: Grid,
    clamp: bool,
) -> bool:
    """True if a value was too far outside the output's range to be clamped."""
    scale, zero_point = parameters
    fetch_stream(codes, at, LANES)
    steps, values = restored(load(codes, at, count), scale, zero_point, grid)
    is_lost = False
    if clamp and any_lane(absolute(values) > largest_of(out)):
        nearest = least_steps(steps, grid) * absolute(scale)
        is_lost = any_lane((nearest > largest_of(out)) & first_lanes(count))
        values = held_within(values, largest_of(out))
    stream_floats(out, at, values, count)
    return is_lost


@kernel
def decode_range(
    codes: Array,
    scales: Array,
    zero_points: Array,
    out: Array,
    layout: Array,
    grid: Grid,
    clamp: bool,
    at: int,
    stop: int,
) -> bool:
    """Restore values. With `clamp`, true if one is far outside the output's range."""
    like, width, is_lost = working_type(out), run_length(layout), False
    while at < stop:
        block, run_stop, row_stop = locate(layout, at, stop)
        while at < row_stop:
            if width == 1:
                each = _lane_parameters(scales, zero_points, block, row_stop - at, like)
                is_lost |= _decode_vector(codes, out, at, row_stop - at, each, grid, clamp)
                at, block = min(at + LANES, row_stop), block + LANES
                continue
            shared = _shared_parameters(scales, zero_points, block, like)
            while at < run_stop:
                is_lost |= _decode_vector(codes, out, at, run_stop - at, shared, grid, clamp)
                at += LANES
            at, run_stop, block = run_stop, min(run_stop + width, row_stop), block + 1
    return is_lost


@kernel
def decode_tiles(
    codes: Array,
    scales: Array,
    zero_points: Array,
    out: Array,
    pattern: Pattern,
    grid: Grid,
    clamp: bool,
    at: int,
    stop: int,
) -> bool:
    """`decode_range` for a pattern."""
    like, is_lost = working_type(out), False
    while at < stop:
        first, start, end = locate_tile(pattern, at, stop)
        while at < end:
            each = _tile_parameters(pattern, scales, zero_points, first, at - start, like)
            is_lost |= _decode_vector(codes, out, at, end - at, each, grid, clamp)
            at += LANES
        at = end
    return is_lost


@kernel
def decode_regrouped(
    codes: Array,
    scales: Array,
    zero_points: Array,
    out: Array,
    group_index: Array,
    groups: int,
    grid: Grid,
    start: int,
    stop: int,
) -> bool:
    """`decode_range` with clamping, over rows whose columns each name their group."""
    like, columns, is_lost = working_type(out), len(group_index), False
    for row in range(start, stop):
        for column in range(0, columns, LANES):
            group = load(group_index, column, columns - column)
            scale = convert(to_working(gather(scales, row * groups, group)), like)
            each = scale, convert(gather(zero_points, row * groups, group), like)
            at = row * columns + column
            is_lost |= _decode_vector(codes, out, at, columns - column, each, grid, True)
    return is_lost
