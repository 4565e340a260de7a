"""NF4: 16 levels at the quantiles of a normal distribution (Dettmers et al., QLoRA, 2023)."""

import numpy as np

from nqk._runtime.arithmetic import convert, select, splat
from nqk._runtime.jit import inline
from nqk._runtime.lookup import table
from nqk._runtime.vector import Vector

LEVELS = np.array(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
    np.float32,
)
_MIDPOINTS = [*((LEVELS[:-1] + LEVELS[1:]) / np.float32(2)).tolist(), 1.0]
_MIDDLE = _MIDPOINTS[7]
_midpoint_above = table(_MIDPOINTS)
nf4_level = table(LEVELS.tolist())


@inline
def nf4_code(values: Vector, scale: Vector) -> Vector:
    """The nearest level's code, in int32. A tie takes the lower."""
    # By the reciprocal, as bitsandbytes has it. That of a subnormal scale would overflow.
    gain = select(scale < 2.0**-126, 2.0**64, splat(1, scale))
    steps = values * gain * (splat(1, scale) / (scale * gain))
    code = convert(steps > _MIDDLE, np.int32) << 3
    code = select(steps > convert(_midpoint_above(code + 3), steps), code + 4, code)
    code = select(steps > convert(_midpoint_above(code + 1), steps), code + 2, code)
    return select(steps > convert(_midpoint_above(code), steps), code + 1, code)
