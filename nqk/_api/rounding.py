"""`nqk.round`."""

import secrets
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from nqk._api.arrays import Array, floats_in_any_order, target
from nqk._api.bands import for_each_element
from nqk._api.output import Output
from nqk._errors import unknown_name, whole_number
from nqk._kernels.rounding import MODES, STOCHASTIC, round_range
from nqk._runtime.float_mode import in_standard_float_mode

CAST_MODES = ("half_even", "toward_zero", "stochastic")


def mode_and_seed(mode: str, seed: int | None, allowed: Sequence[str]) -> tuple[int, int]:
    """A rounding mode's number, and a seed as the signed word that kernels take."""
    if mode not in allowed:
        raise unknown_name("rounding mode", mode, allowed)
    number = MODES.index(mode)
    if seed is None:
        seed = secrets.randbits(64) if number == STOCHASTIC else 0
    seed = whole_number(seed, "seed")
    if not 0 <= seed < 1 << 64:
        raise ValueError(f"seed must be within 0..2**64 - 1, not {seed}")
    return number, seed - (seed >> 63 << 64)


@in_standard_float_mode
def round(
    x: ArrayLike, mode: str = "half_even", *, seed: int | None = None, out: Array | None = None
) -> Array:
    """Round to whole numbers, keeping `x`'s dtype.

    `mode` is half_even, half_away, half_up, toward_zero, floor, ceil or stochastic, for which
    `seed` fixes the result. Signs of zero and infinities stay; a NaN is quieted.

    >>> nqk.round([0.5, 1.5, -2.5], "half_away").tolist()
    [1.0, 2.0, -3.0]
    """
    number, word = mode_and_seed(mode, seed, MODES)
    values = floats_in_any_order(x, "x")
    output = Output(out, values.shape, np.dtype(values.dtype.type), x)
    values = output.in_order(values, by_position=number == STOCHASTIC)
    for_each_element(round_range, values, output.buffer, target(output.buffer), number, word)
    return output.deliver()
