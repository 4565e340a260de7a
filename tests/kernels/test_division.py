"""`quotient` stands in for the contract's divisions, so it must give the divider's own bits."""

import numpy as np
import pytest

from nqk._kernels.division import quotient
from nqk._runtime.arithmetic import bitcast
from nqk._runtime.jit import uncached
from nqk._runtime.lanes import any_lane, lane_numbers
from nqk._runtime.vector import LANES

ONE, TWO = 0x3F800000, 0x40000000


@uncached
def misses_near_ties(ties, step):
    """Tries divisors from 1 to 2 on the five values whose quotients lie nearest to each tie."""
    misses = 0
    for first in range(ONE, TWO, step * LANES):
        divisor = bitcast(lane_numbers(np.int32) + first, np.float32)
        inverse = 1 / divisor
        for tie in range(ties):
            for nudge in range(-2, 3):
                value = bitcast(bitcast(divisor * (tie + 0.5), np.int32) + nudge, np.float32)
                misses += any_lane(quotient(value, divisor, inverse) != value / divisor)
    return misses


@pytest.mark.parametrize("step", [257, pytest.param(1, marks=pytest.mark.slow)])
def test_every_divisor_around_every_tie_between_codes(step):
    assert misses_near_ties(64, step) == 0
