"""Inputs for the block formats, with the same bits on every CPU and NumPy version.

They come from SHAKE-128 and from operations that IEEE 754 rounds in only one way.
"""

import hashlib
from functools import cache

import numpy as np
import pytest

import nqk

BLOCK_FORMATS = tuple(name for name, row in nqk.FORMATS.items() if hasattr(row, "block_bytes"))
SEARCHED = tuple(name for name in BLOCK_FORMATS if nqk.FORMATS[name].uses_importance)
SOLVABLE = tuple(name for name in BLOCK_FORMATS if nqk.FORMATS[name].takes_gptq)
AS_GGML = tuple(name for name in BLOCK_FORMATS if nqk.FORMATS[name].equals_ggml)
CODEBOOKS = tuple(name for name in BLOCK_FORMATS if name not in AS_GGML)
each_format_as_ggml = pytest.mark.parametrize("format", AS_GGML)
each_codebook = pytest.mark.parametrize("format", CODEBOOKS)
each_format = pytest.mark.parametrize("format", BLOCK_FORMATS)
each_searched_format = pytest.mark.parametrize("format", SEARCHED)
ignoring_clipping = pytest.mark.filterwarnings("ignore:.*nvfp4:nqk.QuantizationWarning")

WIDTH = 256


def uniform(shape, seed):
    """float64 values in (0, 1)."""
    stream = hashlib.shake_128(repr(seed).encode()).digest(4 * int(np.prod(shape)))
    return (np.frombuffer(stream, "<u4").reshape(shape) + 0.5) / 2**32


def bell(shape, seed=0):
    """Nearly normal, with a variance of 1/3."""
    return (sum(uniform(shape, (seed, term)) for term in range(4)) - 2).astype(np.float32)


def heavy_tailed(shape, seed=0):
    return (0.05 * bell(shape, seed).astype(float) / np.sqrt(uniform(shape, seed))).astype("f4")


def _patterns():
    """Rows of magnitude about 1."""
    place, noise = np.arange(WIDTH), bell(WIDTH, "noise").astype(float)
    one, ramp, draw = np.ones(WIDTH), (place - 127.5) / 128, uniform(WIDTH, "draw")
    signs = np.where(noise < 0, -1.0, 1.0)
    rows = [one, ramp, noise, abs(noise), 1 + abs(noise), signs, np.rint(2 * noise)]
    rows += [noise * (draw < 0.05), noise * (place // 32 % 2), 1.0 * (place == 0)]
    rows += [1.0 * (place % 32 == 31), np.where(place % 16 == 3, 1, noise / 4096)]
    rows += [np.ldexp(noise, -(place // 16) * 2), np.where(place < 128, noise, -1)]
    # Nearly constant: least squares is all rounding noise, and can give negative scales.
    rows += [1 + np.ldexp(noise, -digits) for digits in (8, 14, 20, 22)]
    rows += [np.where(place // 32 % 3 == 1, noise / 64, 1 + np.ldexp(noise, -21))]
    for top in (1, 4, 6, 8, 15, 16, 31, 32, 127):  # steps of exactly 1, and ties between codes
        halves = np.floor(draw * 2 * top) / 2
        ties = [np.where(place % 16 == 0, top, values) for values in (halves, halves * signs)]
        rows += [np.ldexp(row, -top.bit_length()) for row in ties]
    rows += [np.where(place % 16 == 0, 6, np.floor(draw * 24) / 4 * signs)]
    return np.array([*rows, *np.negative(rows)])


def _narrowed(rows):
    with np.errstate(under="ignore"):
        return np.clip(rows, -np.finfo("f4").max, np.finfo("f4").max).astype(np.float32)


@cache
def edge_rows():
    """Zeros, ties, constants, near-constants, one sign and sparse rows, at ordinary magnitudes."""
    zeros = np.zeros(WIDTH) * [[1], [-1]]
    mixed_zeros = np.copysign(0, bell(WIDTH)) * [[1], [-1]]
    sizes = (1, 0.3, 77, 2.0**-13, 2.0**-21)
    return _narrowed(np.concatenate([zeros, mixed_zeros, *(_patterns() * s for s in sizes)]))


@cache
def rows_of_every_magnitude():
    """From the least subnormal to the largest float32; twice as dense where float16 ends."""
    patterns, noise = _patterns(), bell(WIDTH, "sizes").astype(float)
    rows = [np.ldexp(noise, exponent) for exponent in range(-150, 129)]
    for turn, exponent in enumerate([*range(-150, 129), *range(-30, 32)]):
        rows.append(np.ldexp(patterns[7 * turn % len(patterns)], exponent))
    return _narrowed(rows)


def beside_ties():
    """Steps of exactly 1, and each half step as the float below it, itself and the float above."""
    place, rows = np.arange(WIDTH), []
    for low, high in ((0, 1), (0, 15), (0, 31), (-8, 7), (-16, 15), (-32, 31), (-127, 127)):
        ties = np.float32(low + place % (high - low) + 0.5)
        for values in (np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)):
            rows.append(np.select([place % 16 == 3, place % 16 == 4], [low, high], values))
    return _narrowed(np.array([*rows, *np.negative(rows)]))


def flat_but_for_a_peak():
    """Where the peak has no importance, the fit is rounding noise, and some scales are negative."""
    flat = (uniform((200, 1), "flat") + 0.5) * (1 + bell((200, WIDTH)).astype(float) / 4096)
    return _narrowed(np.where(np.arange(WIDTH) % 32 == 7, -2, -flat))


def between_nonlinear_levels():
    """A row and its importance. IQ4's levels fix the scale at 1; their midpoints do not count."""
    levels = np.float32([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
    block = np.concatenate([levels, (levels[1:] + levels[:-1]) / 2, levels[:1]])
    return np.tile(block, (1, WIDTH // 32)), np.float32(np.arange(WIDTH) % 32 < 16)


def under_powers_of_two():
    """A block of 32 for each of the 96 floats below every power of two, and for the power."""
    powers = np.ldexp(1.0, np.arange(-142, 128)).astype(np.float32).view(np.uint32)
    peaks = (powers[:, None] - np.arange(97, dtype=np.uint32)).view(np.float32).reshape(-1, 1)
    return _narrowed(peaks.astype(float) * (1 - np.arange(32) / 16))


def importances(columns):
    """By name. ggml handles these as nqk does: no block's importances are all zero."""
    place, draw = np.arange(columns), uniform(columns, "importance")
    uneven = draw * draw / np.sqrt(uniform(columns, "tail"))
    kinds = {
        "uneven": uneven,
        "sparse": uneven * ((draw < 0.1) | (place % 32 == 5)),
        "tiny": np.ldexp(1 + draw, -70),
        "huge": np.ldexp(draw, 50),
        "half zero": uneven * (place // 16 % 2),
    }
    return {name: values.astype(np.float32) for name, values in kinds.items()}


def options_for(format, columns):
    """By name: no importance, and every kind of it where the format takes any."""
    return {"plain": None} | (importances(columns) if format in SEARCHED else {})


def without_payloads(values):
    """IEEE 754 leaves open which NaN an operation returns."""
    with np.errstate(invalid="ignore"):
        return np.where(np.isnan(values), values.dtype.type("nan"), values)


def random_blocks(format, count):
    """Any bytes at all, so scales may be negative, subnormal, infinite or NaN."""
    shape = count, nqk.FORMATS[format].block_bytes
    return nqk.BlockTensor((256 * uniform(shape, format)).astype(np.uint8), format)
