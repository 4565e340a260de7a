"""TinyTorch's convention: a float64 scale, and the zero point added before rounding."""

import numpy as np

from nqk._kernels.floats import fetch_stream, held_within, largest_of, load_floats
from nqk._runtime.arithmetic import clip, convert, round_half_even
from nqk._runtime.jit import kernel
from nqk._runtime.memory import Array, load, stream
from nqk._runtime.vector import LANES

LOWEST, HIGHEST = -128, 127


@kernel
def encode_range(
    x: Array, codes: Array, scale: float, zero_point: float, start: int, stop: int
) -> None:
    for at in range(start, stop, LANES):
        fetch_stream(x, at, LANES)
        values = convert(load_floats(x, at, stop - at), np.float64)
        level = clip(round_half_even(values / scale + zero_point), LOWEST, HIGHEST)
        stream(codes, at, convert(convert(level, np.int32), codes), stop - at)


@kernel
def decode_range(
    codes: Array, out: Array, scale: float, zero_point: float, start: int, stop: int
) -> None:
    for at in range(start, stop, LANES):
        values = (convert(load(codes, at, stop - at), np.float64) - zero_point) * scale
        stream(out, at, convert(held_within(values, largest_of(out)), out), stop - at)
