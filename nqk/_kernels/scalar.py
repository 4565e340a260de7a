"""The other kernels' steps on vectors of one lane, for `nqk.scalar`. Floats return as their bits.

Numba's caches on users' disks name this module, and are read only if `Stamp` finds them current.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from nqk._kernels.cast import directed, exactly, nearest
from nqk._kernels.floats import Encoding
from nqk._kernels.grids import IntegerGrid, code_for, restored
from nqk._kernels.rounding import HALF_EVEN, rounded
from nqk._runtime.arithmetic import bits_of, convert, splat
from nqk._runtime.jit import kernel, specialized
from nqk._runtime.lanes import one_lane, only_lane
from nqk._runtime.memory import scratch

_ANY_INTEGERS = IntegerGrid(0, 0, False)


@specialized
def rounder(mode: int) -> Callable[..., Any]:
    def round(x: float, seed: int, index: int) -> Any:
        return only_lane(bits_of(rounded(one_lane(x), mode, seed, index)))

    return round


@specialized
def narrower(stored: type, target: Encoding | None, mode: int) -> Callable[..., Any]:
    """`stored` is the element type by which kernels know the format's arrays."""
    unsigned = np.uint16 if target is None else np.uint8

    def narrow(x: float, saturate: bool, seed: int, index: int) -> Any:
        values, like = one_lane(x), scratch(1, stored)
        if mode == HALF_EVEN:
            return only_lane(convert(nearest(values, like, target, saturate), unsigned))
        codes = directed(values, like, target, saturate, mode, seed, index)
        return only_lane(convert(codes, unsigned))

    return narrow


@specialized
def widener(stored: type, source: Encoding | None) -> Callable[..., Any]:
    def widen(bits: int) -> Any:
        return only_lane(bits_of(exactly(convert(one_lane(bits), stored), source)))

    return widen


@specialized
def quantizer(grid: IntegerGrid) -> Callable[..., Any]:
    def quantize(x: float, scale: float, zero_point: int) -> Any:
        values = one_lane(x)
        return only_lane(code_for(values, splat(scale, values), splat(zero_point, values), grid))

    return quantize


@kernel
def restore(code: int, scale: float, zero_point: int) -> Any:
    scales = one_lane(scale)
    _, values = restored(one_lane(code), scales, splat(zero_point, scales), _ANY_INTEGERS)
    return only_lane(bits_of(values))
