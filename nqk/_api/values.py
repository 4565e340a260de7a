"""Looking at an array's values: the largest, and the first that must be refused."""

import math
from collections.abc import Callable

import numpy as np

from nqk._api.arrays import Array, first_index, source
from nqk._errors import QuantizationError
from nqk._kernels import measure
from nqk._runtime.parallel import parallel_for


def refuse_first(array: Array, test: Callable[[Array], Array], name: str, reason: str) -> None:
    """Raise a `QuantizationError` for the first element where `test` holds, if there is one."""
    index = first_index(array, test)
    if index is not None:
        with np.errstate(all="ignore"):
            value = float(array[index])
        spelled = "NaN" if math.isnan(value) else f"{value:g}".replace("inf", "infinity")
        raise QuantizationError(f"{name} holds {spelled} at index {index}, {reason}")


def refuse_non_finite(array: Array, name: str) -> None:
    refuse_first(
        array,
        lambda piece: ~np.isfinite(piece),
        name,
        "which cannot be quantized; replace it first",
    )


def largest_magnitude(array: Array) -> float:
    """A NaN counts as infinite."""
    return max(parallel_for(measure.largest_magnitude, array.size, source(array)), default=0.0)


def largest_finite_magnitude(array: Array, name: str) -> float:
    """The largest magnitude, or an error for a NaN or an infinity."""
    largest = largest_magnitude(array)
    if largest == math.inf:
        refuse_non_finite(array, name)
    return largest
