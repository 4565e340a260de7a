"""The kernels' steps for single numbers, to call from Numba's compiled code or from Python.

Each gives the bits of the array function, whatever the caller's options. None raises for a value,
since a loop that can raise does not vectorize. In compiled code, strings must be constants.
"""

from typing import Any, Protocol, SupportsFloat, SupportsIndex

import numpy as np

from nqk._api.arrays import target
from nqk._api.encodings import encoding_of, grid_of
from nqk._api.rounding import CAST_MODES, mode_and_seed
from nqk._formats import FloatFormat, IntegerFormat, find_format, spelled_out
from nqk._kernels import scalar as kernels
from nqk._kernels.rounding import MODES, STOCHASTIC
from nqk._runtime.steps import flag, real, run, step, text, whole

__all__ = [
    "dequantize_linear",
    "from_bfloat16",
    "from_float4_e2m1fn",
    "from_float6_e2m3fn",
    "from_float6_e3m2fn",
    "from_float8_e4m3fn",
    "from_float8_e4m3fnuz",
    "from_float8_e5m2",
    "from_float8_e5m2fnuz",
    "from_float16",
    "quantize_linear",
    "round",
    "to_bfloat16",
    "to_float4_e2m1fn",
    "to_float6_e2m3fn",
    "to_float6_e3m2fn",
    "to_float8_e4m3fn",
    "to_float8_e4m3fnuz",
    "to_float8_e5m2",
    "to_float8_e5m2fnuz",
    "to_float16",
]

_Float = np.floating[Any]
_Word = SupportsIndex | None


def _rounding(mode: str, allowed: tuple[str, ...], seed: _Word, index: _Word) -> tuple[Any, ...]:
    """The mode's number, the seed and the index."""
    number, _ = mode_and_seed(text(mode, "the rounding mode"), 0, allowed)
    if number != STOCHASTIC:
        return number, 0, 0
    if seed is None or index is None:
        raise TypeError("stochastic rounding needs a seed, and an index for each value")
    return number, whole(seed, "seed"), whole(index, "index")


@step
def round(
    x: SupportsFloat, mode: str = "half_even", *, seed: _Word = None, index: _Word = None
) -> _Float:
    """`nqk.round` of one number, which for stochastic rounding is element `index` of an array.

    >>> float(round(-2.5, "half_away"))
    -3.0
    """
    number, *random = _rounding(mode, MODES, seed, index)
    result: _Float = run(kernels.rounder(number), real(x, "x"), *random)
    return result


@step
def quantize_linear(
    x: SupportsFloat, scale: SupportsFloat, zero_point: SupportsIndex = 0, format: str = "uint8"
) -> int:
    """`clip(round_half_even(x / scale) + zero_point)`, as an int32. NaN gives the lowest code.

    `format` is an integer format, such as "int4". "int4:symmetric" leaves out its lowest code.

    >>> quantize_linear(1.3, 0.5, 8, "uint4")
    11
    """
    name, block, symmetric, scale_dtype = spelled_out(text(format, "format"))
    if block or scale_dtype:
        raise ValueError(f"{format}: one number has no block or type of scales, so leave those out")
    grid: Any = grid_of(find_format(name, IntegerFormat), symmetric)
    arguments = real(x, "x"), real(scale, "scale"), whole(zero_point, "zero_point")
    code: int = run(kernels.quantizer(grid), *arguments)
    return code


@step
def dequantize_linear(
    code: SupportsIndex, scale: SupportsFloat, zero_point: SupportsIndex = 0
) -> _Float:
    """`(code - zero_point) * scale`, in the scale's type.

    >>> float(dequantize_linear(11, 0.5, 8))
    1.5
    """
    arguments = whole(code, "code"), real(scale, "scale"), whole(zero_point, "zero_point")
    result: _Float = run(kernels.restore, *arguments)
    return result


class _To(Protocol):
    def __call__(
        self,
        x: SupportsFloat,
        *,
        rounding: str = ...,
        saturate: bool = ...,
        seed: _Word = ...,
        index: _Word = ...,
    ) -> int: ...


class _From(Protocol):
    def __call__(self, bits: SupportsIndex) -> np.float32: ...


def _casts(name: str) -> tuple[_To, _From]:
    row = find_format(name, FloatFormat)
    known_as = target(np.empty(0, row.dtype)).dtype.type, encoding_of(row)

    def narrow(
        x: SupportsFloat,
        *,
        rounding: str = "half_even",
        saturate: bool = False,
        seed: _Word = None,
        index: _Word = None,
    ) -> Any:
        """The bits of `x` as {name}, as an unsigned integer. The options are those of `nqk.cast`.

        >>> float(from_{name}(to_{name}(1.49, rounding="toward_zero"))) < 1.49
        True
        """
        mode, *random = _rounding(rounding, CAST_MODES, seed, index)
        kernel = kernels.narrower(*known_as, mode)
        return run(kernel, real(x, "x"), flag(saturate, "saturate"), *random)

    def widen(bits: SupportsIndex) -> Any:
        """The float32 that the low bits of an integer stand for as {name}.

        >>> float(from_{name}(to_{name}(-1.5)))
        -1.5
        """
        return run(kernels.widener(*known_as), whole(bits, "bits"))

    for function, direction in (narrow, "to"), (widen, "from"):
        function.__name__ = function.__qualname__ = f"{direction}_{name}"
        function.__doc__ = (function.__doc__ or "").format(name=name)
    return step(narrow), step(widen)


to_bfloat16, from_bfloat16 = _casts("bfloat16")
to_float16, from_float16 = _casts("float16")
to_float8_e4m3fn, from_float8_e4m3fn = _casts("float8_e4m3fn")
to_float8_e4m3fnuz, from_float8_e4m3fnuz = _casts("float8_e4m3fnuz")
to_float8_e5m2, from_float8_e5m2 = _casts("float8_e5m2")
to_float8_e5m2fnuz, from_float8_e5m2fnuz = _casts("float8_e5m2fnuz")
to_float6_e2m3fn, from_float6_e2m3fn = _casts("float6_e2m3fn")
to_float6_e3m2fn, from_float6_e3m2fn = _casts("float6_e3m2fn")
to_float4_e2m1fn, from_float4_e2m1fn = _casts("float4_e2m1fn")
