"""Rounding activations to 8 bits and back, as llama.cpp does before it multiplies by weights."""

import numpy as np

from nqk._kernels.floats import to_stored, to_working
from nqk._runtime.arithmetic import (
    absolute,
    bitcast,
    maximum,
    round_half_even,
    select,
    splat,
)
from nqk._runtime.jit import inline, kernel
from nqk._runtime.lanes import greatest_of_rows
from nqk._runtime.memory import Array, element, load, scratch, store
from nqk._runtime.vector import LANES, Vector

_TILE = LANES * LANES


@inline
def _largest_magnitudes(x: Array, size: int, first: int, count: int) -> Vector:
    """A lane for each of `count` blocks. They are compared as integers, so that a NaN wins."""
    tile = scratch(_TILE, np.int32)
    for block in range(LANES):
        largest = splat(0, np.int32)
        start = (first + min(block, count - 1)) * size
        for at in range(start, start + size, LANES):
            largest = maximum(bitcast(absolute(load(x, at)), np.int32), largest)
        store(tile, block * LANES, largest)
    return bitcast(greatest_of_rows(tile), np.float32)


@kernel
def round_activation_blocks(
    x: Array, out: Array, size: int, has_float16_scale: bool, start: int, stop: int
) -> None:
    inverses, scales = scratch(LANES, np.float32), scratch(LANES, np.float32)
    for first in range(start, stop, LANES):
        count = min(stop - first, LANES)
        largest = _largest_magnitudes(x, size, first, count)
        inverse = 127 / largest
        scale = 1 / inverse
        if has_float16_scale:
            scale = to_working(to_stored(largest / 127, scratch(1, np.int16)))
        store(inverses, 0, select(inverse < np.inf, inverse, 0))
        store(scales, 0, scale)
        for block in range(count):
            own_inverse, own_scale = element(inverses, block), element(scales, block)
            for at in range((first + block) * size, (first + block + 1) * size, LANES):
                codes = round_half_even(load(x, at) * own_inverse) + 0  # An integer has no -0.
                store(out, at, codes * own_scale if own_scale < np.inf else splat(np.nan, codes))
