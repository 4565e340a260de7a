"""The kernels that encode, decode and measure a range of blocks. Each is built for one format."""

from collections.abc import Callable

import numpy as np

from nqk._kernels.blocks.fields import FIELDS, MINIMUM, SCALE, TILE, row, set_row
from nqk._kernels.blocks.recipes import RECIPES
from nqk._kernels.blocks.statistics import sum_of_squares, with_row_variance
from nqk._kernels.blocks.streamed import batch_encoder
from nqk._kernels.blocks.tiles import WORDS, lane_items, load_blocks, load_tile, store_blocks
from nqk._kernels.floats import itemsize_of, to_stored, to_working
from nqk._kernels.measure import PIECE, add_run, no_sums, store_sums
from nqk._runtime.arithmetic import absolute, bitcast, convert, maximum, select, splat
from nqk._runtime.bitfields import bit_mover
from nqk._runtime.jit import inline, kernel, specialized
from nqk._runtime.lanes import any_lane, greatest_lane, lane, lane_numbers, least_lane, transpose
from nqk._runtime.memory import Array, gather, load, prefetch, scratch, store, stream
from nqk._runtime.vector import LANES, Vector

NO_FAULT = -1


def needs_row_variances(format: str) -> bool:
    weighted = RECIPES[format].with_importance
    return weighted is not None and weighted[0] is with_row_variance


def is_searched(format: str, weighted: bool) -> bool:
    """A search takes its floats as bytes, so that one kernel serves all their types."""
    return weighted or RECIPES[format].always_searches


@kernel
def row_variances(x: Array, columns: int, variances: Array, start: int, stop: int) -> None:
    tile = scratch(256, np.float32)
    for first in range(start, stop, LANES):
        starts, total = lane_items(first, stop) * columns, splat(0, np.float32)
        for column in range(0, columns, LANES):
            for number in range(LANES):
                prefetch(x, lane(starts, number) + column + 4 * LANES)
            load_tile(x, starts + column, LANES, tile)
            total = sum_of_squares(tile, 0, LANES, total)
        store(variances, first, total / columns, stop - first)


@inline
def overflowed_halves(fields: Array, has_scale: bool, has_minimum: bool) -> Vector:
    """The lanes whose float16 scale or minimum is not finite."""
    exponents = splat(0, fields)
    if has_scale:
        exponents = row(fields, SCALE) & 0x7C00
    if has_minimum:
        exponents = maximum(exponents, row(fields, MINIMUM) & 0x7C00)
    return exponents == 0x7C00


def _tile_encoder(format: str, weighted: bool) -> Callable[..., tuple[Vector, Vector]]:
    """A helper that encodes up to 16 blocks on their side."""
    recipe = RECIPES[format]
    scheme, block_bytes, fold = recipe.scheme, recipe.block_bytes, recipe.fold
    method = recipe.with_importance if weighted else recipe.plain
    assert method is not None
    (weigh, fit), pack, size = method, bit_mover(recipe.layout), scheme.size
    has_scale = any(move.source_row == SCALE for move in recipe.layout)
    by_row = weighted and needs_row_variances(format)
    takes_bytes = is_searched(format, weighted)

    def encode_batch(
        x: Array,
        kind: int,
        importance: Array,
        variances: Array,
        data: Array,
        first: int,
        count: int,
    ) -> tuple[Vector, Vector]:
        tile, weights = scratch(TILE, np.float32), scratch(TILE, np.float32)
        fields, words = scratch(FIELDS, np.int32), scratch(WORDS, np.int32)
        starts, variance = lane_items(first, first + count) * size, splat(0, np.float32)
        if takes_bytes:
            largest, width = load_tile((x, kind), starts, size, tile), itemsize_of(kind)
        else:
            largest, width = load_tile(x, starts, size, tile), 1
        if weighted:
            rows = convert(convert(starts, np.float64) / len(importance), np.int64)
            load_tile(importance, starts - rows * len(importance), size, weights)
            if by_row:
                variance = gather(variances, 0, rows)
        weigh(tile, weights, variance, scheme)
        fit(tile, weights, fields, scheme, (x[(first + count) * size * width :], width))
        fold(fields)
        pack(fields, words)
        store_blocks(words, block_bytes, data, first, count)
        overflowed = overflowed_halves(fields, has_scale, scheme.has_minimum)
        return bitcast(largest, np.float32), overflowed

    return inline(encode_batch)


@specialized
def encoder(format: str, weighted: bool) -> Callable[..., tuple[int, float]]:
    """`encode` returns the block at which it stopped, if any, and the largest magnitude so far.

    It stops where a scale overflows, at a NaN, or at a magnitude past the recipe's largest.
    `kind` is the type of the floats in `x`, from `floats.KINDS`.
    """
    recipe = RECIPES[format]
    limit = int(np.float32(recipe.largest).view(np.int32))
    if weighted or recipe.plain:
        encode_batch = _tile_encoder(format, weighted)
    else:
        encode_batch = batch_encoder(format, recipe.scheme.size, recipe.block_bytes)

    def encode(
        x: Array, kind: int, importance: Array, variances: Array, data: Array, start: int, stop: int
    ) -> tuple[int, float]:
        largest, fault = splat(0, np.int32), NO_FAULT
        for first in range(start, stop, LANES):
            count = min(LANES, stop - first)
            peaks, overflowed = encode_batch(x, kind, importance, variances, data, first, count)
            largest = maximum(bitcast(peaks, np.int32) & 0x7FFFFFFF, largest)
            is_bad = overflowed | (largest > limit)
            if any_lane(is_bad):
                fault = first + least_lane(select(is_bad, lane_numbers(np.int32), LANES))
                break
        return fault, lane(bitcast(splat(greatest_lane(largest), largest), np.float32), 0)

    return encode


def _batch_decoder(format: str) -> Callable[..., None]:
    """A helper that restores 16 blocks, from block `first`, as float32."""
    recipe = RECIPES[format]
    scheme, block_bytes, unfold = recipe.scheme, recipe.block_bytes, recipe.unfold
    steps, levels, size, sub = recipe.steps, recipe.levels, scheme.size, scheme.sub
    unpack = bit_mover(move.reversed() for move in recipe.layout)

    def decode_batch(data: Array, first: int, blocks: Array) -> None:
        square = scratch(256, np.float32)
        fields, words = scratch(FIELDS, np.int32), scratch(WORDS, np.int32)
        load_blocks(data, block_bytes, first, words)
        unpack(words, fields)
        unfold(fields)
        for column in range(0, size, LANES):
            scale, offset = steps(fields, column // sub, scheme)
            for i in range(LANES):
                values = scale * levels(row(fields, column + i), scheme)
                set_row(square, i, values - offset if scheme.has_minimum else values)
            transpose(square, 0, LANES, blocks, column, size)

    return inline(decode_batch)


@specialized
def comparer(format: str) -> Callable[..., None]:
    """`measure.compare_pieces` for blocks, whose restored values never leave the cache."""
    decode_batch, size = _batch_decoder(format), RECIPES[format].scheme.size

    def compare(original: Array, data: Array, table: Array, start: int, stop: int) -> None:
        blocks = scratch(TILE, np.float32)
        for piece in range(start, stop):
            sums, end = no_sums(), min((piece + 1) * PIECE, len(original))
            for first in range(piece * PIECE, end, LANES * size):
                decode_batch(data, first // size, blocks)
                sums = add_run(original, first, blocks, min(LANES * size, end - first), sums)
            store_sums(table, piece, sums)

    return compare


@specialized
def decoder(format: str) -> Callable[..., bool]:
    """`decode` returns true if a finite value overflowed the output's type."""
    decode_batch, size = _batch_decoder(format), RECIPES[format].scheme.size

    def decode(data: Array, out: Array, start: int, stop: int) -> bool:
        blocks, overflowed = scratch(TILE, np.float32), lane_numbers(np.int32) < 0
        for first in range(start, stop, LANES):
            decode_batch(data, first, blocks)
            for at in range(0, min(LANES, stop - first) * size, LANES):
                values = load(blocks, at)
                stored = to_stored(values, out)
                if out.itemsize < 4:
                    overflowed |= (absolute(to_working(stored)) == np.inf) & (
                        absolute(values) < np.inf
                    )
                stream(out, first * size + at, stored)
        return bool(any_lane(overflowed))

    return decode
