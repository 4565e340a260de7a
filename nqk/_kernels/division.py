"""Dividing many values by one divisor, without waiting for the CPU's slow divider each time."""

from nqk._runtime import target
from nqk._runtime.arithmetic import fma
from nqk._runtime.jit import inline
from nqk._runtime.vector import Vector

_HAS_FMA = target.HAS_AVX2 or target.IS_ARM


@inline
def quotient(values: Vector, divisor: Vector, inverse: Vector) -> Vector:
    """`values / divisor` to the bit, given `1 / divisor`, where nothing overflows or underflows.

    The product is corrected by its remainder, as Markstein showed (1990).
    """
    if not _HAS_FMA:
        return values / divisor
    rough = values * inverse
    return fma(fma(-rough, divisor, values), inverse, rough)
