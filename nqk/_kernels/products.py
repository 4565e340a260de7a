"""Matrix products in 16-bit integers, which take half the time of float32 and are exact.

Each row of a matrix is rounded to 13 bits, with a scale for each block of 128 terms. A block's sum
then fits 32 bits, so no order of adding changes it. Rows are packed into panels, one in each lane,
and a lane's word holds two neighbouring terms.
"""

import numpy as np

from nqk._runtime.arithmetic import (
    absolute,
    bitcast,
    convert,
    fma,
    maximum,
    round_half_even,
    select,
    splat,
)
from nqk._runtime.jit import inline, kernel, subroutine
from nqk._runtime.lanes import greatest_of_rows, transpose
from nqk._runtime.memory import Array, element, load, load_lanes, prefetch, scratch, store
from nqk._runtime.pair_products import pair_products
from nqk._runtime.vector import LANES, PAIR, WIDE, Vector

BLOCK = 128
WORDS_IN_A_BLOCK = BLOCK // 2 * WIDE
PANELS_IN_A_GROUP = 128 // WIDE
"""Those of the right matrix that one panel of the left meets in a row, while it is in the cache."""

_LARGEST_CODE = 4095
_SQUARE, _TILE = LANES * LANES, WIDE * WIDE
_STRIP = 4 * LANES
_ROWS_OF_WORDS, _STRIP_OF_TERMS = LANES * BLOCK // 2, BLOCK * _STRIP


@inline
def _magnitude_bits(values: Vector) -> Vector:
    """As integers they sort like the magnitudes, and a NaN sorts last."""
    return bitcast(absolute(values), np.int32)


@inline
def _scale_and_inverse(largest_bits: Vector) -> tuple[Vector, Vector]:
    """A block that is not finite gets a scale of NaN, and one that is too small codes of 0."""
    largest = bitcast(largest_bits, np.float32)
    inverse = _LARGEST_CODE / largest
    scale = select(largest < np.inf, largest / _LARGEST_CODE, np.nan)
    return scale, select(inverse < np.inf, inverse, 0)


@inline
def _codes(values: Vector, inverse: Vector) -> Vector:
    steps = values * inverse
    return convert(round_half_even(select(steps == steps, steps, 0)), np.int32)


@inline
def _place(row: int, blocks: int, block: int) -> tuple[int, int]:
    """Where a row's block starts among the words, and where its scale is."""
    number = row // WIDE * blocks + block
    return number * WORDS_IN_A_BLOCK + row % WIDE, number * WIDE + row % WIDE


@kernel
def pack_rows(x: Array, terms: int, words: Array, scales: Array, start: int, stop: int) -> None:
    """Packs runs of 16 rows, from a matrix whose rows are contiguous."""
    rows, blocks = len(x) // terms, (terms + BLOCK - 1) // BLOCK
    maxima, inverses = scratch(_SQUARE, np.int32), scratch(LANES, np.float32)
    pairs = scratch(_ROWS_OF_WORDS, np.int32)
    for top in range(start * LANES, stop * LANES, LANES):
        for block in range(blocks):
            left = terms - block * BLOCK
            for row in range(LANES):
                at, count = (top + row) * terms + block * BLOCK, left if top + row < rows else 0
                largest = splat(0, np.int32)
                for i in range(0, BLOCK, LANES):
                    prefetch(x, at + i + BLOCK)
                    largest = maximum(_magnitude_bits(load(x, at + i, count - i)), largest)
                store(maxima, row * LANES, largest)
            scale, inverse = _scale_and_inverse(greatest_of_rows(maxima))
            words_at, scale_at = _place(top, blocks, block)
            store(scales, scale_at, scale)
            store(inverses, 0, inverse)
            for row in range(LANES):
                at, count = (top + row) * terms + block * BLOCK, left if top + row < rows else 0
                for i in range(0, BLOCK, PAIR):
                    codes = _codes(load_lanes(PAIR, x, at + i, count - i), element(inverses, row))
                    halves = convert(codes, np.int16)
                    store(pairs, (row * BLOCK + i) // 2, bitcast(halves, np.int32))
            for word in range(0, BLOCK // 2, LANES):
                transpose(pairs, word, BLOCK // 2, words, words_at + word * WIDE, WIDE)


@kernel
def pack_columns(x: Array, rows: int, words: Array, scales: Array, start: int, stop: int) -> None:
    """Packs runs of 64 rows, from a matrix that is stored transposed."""
    terms = len(x) // rows
    blocks, strip = (terms + BLOCK - 1) // BLOCK, scratch(_STRIP_OF_TERMS, np.float32)
    for block in range(blocks):
        for top in range(start * _STRIP, stop * _STRIP, _STRIP):
            for i in range(BLOCK):
                term = block * BLOCK + i
                at, count = term * rows + top, rows - top if term < terms else 0
                for line in range(0, _STRIP, LANES):
                    prefetch(x, at + 8 * rows + line)
                store(strip, i * _STRIP, load_lanes(_STRIP, x, at, count))
            for lane in range(0, _STRIP, LANES):
                largest = splat(0, np.int32)
                for i in range(BLOCK):
                    largest = maximum(_magnitude_bits(load(strip, i * _STRIP + lane)), largest)
                scale, inverse = _scale_and_inverse(largest)
                words_at, scale_at = _place(top + lane, blocks, block)
                store(scales, scale_at, scale)
                for i in range(0, BLOCK, 2):
                    low = _codes(load(strip, i * _STRIP + lane), inverse)
                    high = _codes(load(strip, (i + 1) * _STRIP + lane), inverse)
                    store(words, words_at + i // 2 * WIDE, (low & 0xFFFF) | (high << 16))


@inline
def _add_scaled(tile: Array, row: int, sums: Vector, scales: Vector) -> None:
    so_far = load_lanes(WIDE, tile, row * WIDE)
    store(tile, row * WIDE, fma(convert(sums, np.float32), scales, so_far))


@subroutine
def _multiply_panels(
    left: Array, left_scales: Array, right: Array, right_scales: Array, i: int, j: int, blocks: int,
    tile: Array,
) -> None:  # fmt: skip
    """Fills a tile with the products of panel `i`'s rows and panel `j`'s, four rows at a time."""
    for at in range(0, _TILE, LANES):
        store(tile, at, splat(0, tile))
    for block in range(blocks):
        down, across = (i * blocks + block) * WIDE, (j * blocks + block) * WIDE
        for row in range(0, WIDE, 4):
            own, other = down * (BLOCK // 2) + row, across * (BLOCK // 2)
            sum0 = sum1 = sum2 = sum3 = splat(0, load_lanes(WIDE, right, 0))
            for at in range(0, WORDS_IN_A_BLOCK, WIDE):
                lanes = load_lanes(WIDE, right, other + at)
                sum0 += pair_products(lanes, element(left, own + at))
                sum1 += pair_products(lanes, element(left, own + at + 1))
                sum2 += pair_products(lanes, element(left, own + at + 2))
                sum3 += pair_products(lanes, element(left, own + at + 3))
            scales = load_lanes(WIDE, right_scales, across)
            _add_scaled(tile, row, sum0, scales * element(left_scales, down + row))
            _add_scaled(tile, row + 1, sum1, scales * element(left_scales, down + row + 1))
            _add_scaled(tile, row + 2, sum2, scales * element(left_scales, down + row + 2))
            _add_scaled(tile, row + 3, sum3, scales * element(left_scales, down + row + 3))


@kernel
def multiply(
    left: Array, left_scales: Array, right: Array, right_scales: Array, blocks: int,
    out: Array, columns: int, adds: bool, only_lower: bool, start: int, stop: int,
) -> None:  # fmt: skip
    """Each task is a panel of the left matrix with a group of the right one's panels."""
    rows, tile = len(out) // columns, scratch(_TILE, np.float32)
    down, across = (rows + WIDE - 1) // WIDE, (columns + WIDE - 1) // WIDE
    for task in range(start, stop):
        i, first = task % down, task // down * PANELS_IN_A_GROUP
        height = min(WIDE, rows - i * WIDE)
        for j in range(first, min(first + PANELS_IN_A_GROUP, i + 1 if only_lower else across)):
            corner, count = (i * columns + j) * WIDE, columns - j * WIDE
            for row in range(height):
                for line in range(0, WIDE, LANES):
                    prefetch(out, corner + row * columns + line)
            _multiply_panels(left, left_scales, right, right_scales, i, j, blocks, tile)
            for row in range(height):
                values, at = load_lanes(WIDE, tile, row * WIDE), corner + row * columns
                store(out, at, values + load_lanes(WIDE, out, at, count) if adds else values, count)


@kernel
def mirror(matrix: Array, size: int, start: int, stop: int) -> None:
    """Copies runs of 16 rows of a square matrix's lower triangle to its upper one."""
    for top in range(start * LANES, stop * LANES, LANES):
        whole = top if top + LANES <= size else 0
        for left in range(0, whole, LANES):
            transpose(matrix, top * size + left, size, matrix, left * size + top, size)
        for row in range(top, min(top + LANES, size)):
            for column in range(whole, row):
                matrix[column * size + row] = matrix[row * size + column]
