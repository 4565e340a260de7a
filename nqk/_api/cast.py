"""`nqk.cast`."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nqk._api.arrays import (
    FLOAT32,
    FLOATS,
    MINIFLOATS,
    Array,
    as_array,
    as_array_once,
    as_floats,
    clean,
    floats_in_any_order,
    source,
    target,
)
from nqk._api.bands import for_each_element
from nqk._api.encodings import encoding_of, holds_nan
from nqk._api.output import Output
from nqk._api.rounding import CAST_MODES, mode_and_seed
from nqk._api.values import largest_magnitude, refuse_first
from nqk._formats import E8M0, ExponentFormat, FloatFormat, find_format
from nqk._kernels.cast import cast_directed, cast_nearest
from nqk._kernels.microscaling import from_exponents, to_exponents
from nqk._kernels.rounding import HALF_EVEN, STOCHASTIC
from nqk._runtime.float_mode import in_standard_float_mode
from nqk._runtime.parallel import parallel_for
from nqk._runtime.vector import LANES

_FAMILIES: tuple[type[FloatFormat | ExponentFormat], ...] = (FloatFormat, ExponentFormat)
_SPELLINGS: Any = str, type, np.dtype
_SMALL = 1 << 16  # elements, which stay on the calling thread


@functools.lru_cache(maxsize=64)
def _plain_result(given: np.dtype[Any], dtype: Any) -> np.dtype[Any] | None:
    """The result's type, if it and the input's are both floats of 16 bits or more."""
    result = find_format(dtype, _FAMILIES, "dtype").dtype
    return result if given in FLOATS and result in FLOATS else None


def _small_cast(x: object, dtype: Any, saturate: bool) -> Array | None:
    """The usual call, if this is one, without the steps that would take longer than its kernel."""
    if type(x) is not np.ndarray or x.size > _SMALL or not isinstance(dtype, _SPELLINGS):
        return None
    wanted, flags = _plain_result(x.dtype, dtype), x.flags
    if wanted is None or not (flags.c_contiguous and flags.aligned and x.dtype.metadata is None):
        return None
    result = np.empty(x.shape, wanted)
    cast_nearest(source(x), None, target(result), None, saturate, 0, 0, x.size)
    return result


def _widened_exponents(codes: Array) -> Array:
    values = np.empty(codes.shape, FLOAT32)
    parallel_for(from_exponents, codes.size, source(codes), target(values), multiple=4 * LANES)
    return values


def _as_exponents(x: ArrayLike, is_nearest: bool, saturate: bool, out: Array | None) -> Array:
    values = cast(x, FLOAT32) if as_array(x).dtype in MINIFLOATS else as_floats(x, "x")
    output = Output(out, values.shape, E8M0, others=[values])
    arguments = source(values), target(output.buffer), is_nearest, saturate
    parallel_for(to_exponents, values.size, *arguments, multiple=4 * LANES)
    return output.deliver()


@in_standard_float_mode
def cast(
    x: ArrayLike,
    dtype: DTypeLike,
    *,
    rounding: str = "half_even",
    saturate: bool = False,
    seed: int | None = None,
    out: Array | None = None,
) -> Array:
    """Convert between float formats, rounding once and keeping subnormals and -0.

    `rounding` is half_even, toward_zero or stochastic, for which `seed` fixes the result. What
    rounds past the largest value becomes infinity, or that value with `saturate`. A NaN keeps its
    sign and the top of its payload. Minifloats without an infinity overflow to NaN; those without
    a NaN always saturate, and refuse one.

    >>> nqk.cast(np.float32([1.004, 1e6]), "fp16", saturate=True).tolist()
    [1.00390625, 65504.0]
    """
    is_usual = rounding == "half_even" and seed is None and out is None
    if is_usual and (result := _small_cast(x, dtype, bool(saturate))) is not None:
        return result
    row, x = find_format(dtype, _FAMILIES, "dtype"), as_array_once(x)
    if isinstance(x, np.ndarray) and x.dtype == E8M0:
        x = _widened_exponents(clean(x))
    if isinstance(row, ExponentFormat):
        mode, _ = mode_and_seed(rounding, seed, CAST_MODES[:2])
        return _as_exponents(x, mode == HALF_EVEN, bool(saturate), out)
    mode, word = mode_and_seed(rounding, seed, CAST_MODES)
    given = MINIFLOATS.get(x.dtype) if isinstance(x, np.ndarray) else None
    values = floats_in_any_order(x, "x") if given is None else as_array(x)
    output = Output(out, values.shape, row.dtype, x)
    if not holds_nan(row) and (given or largest_magnitude(values := clean(values)) == math.inf):
        refuse_first(values, np.isnan, "x", f"which has no {row.name} code")
    values = output.in_order(values, by_position=mode == STOCHASTIC)
    arguments = (
        given and encoding_of(given),
        target(output.buffer),
        encoding_of(row),
        bool(saturate),
    )
    if mode == HALF_EVEN or row.dtype.itemsize >= max(values.itemsize, FLOAT32.itemsize):
        for_each_element(cast_nearest, values, output.buffer, *arguments)
    else:
        for_each_element(cast_directed, values, output.buffer, *arguments, mode, word)
    return output.deliver()
