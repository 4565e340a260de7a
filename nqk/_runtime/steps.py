"""Functions of single numbers, which run one kernel from Python and from a user's compiled code.

Such a function checks its arguments with `real`, `whole` and `flag`, and returns what `run` does.
When Numba compiles a call, the same function runs on placeholders.
"""

import functools
import hashlib
import numbers
from collections.abc import Callable
from typing import Any, TypeVar, cast

import ml_dtypes
import numpy as np
from numba import types

from nqk._errors import whole_number
from nqk._runtime import cache, sources
from nqk._runtime.float_mode import in_standard_float_mode
from nqk._runtime.internals import guest, settings
from nqk._runtime.internals.guest import Call, Operand

_Function = TypeVar("_Function", bound=Callable[..., Any])

_NARROW = np.float32, np.float16, ml_dtypes.bfloat16
_TYPES = {np.float32: types.float32, float: types.float64, int: types.int64, bool: types.boolean}
# Kernels return a float's bits, since Python's own float would quiet a signalling NaN.
_FLOATS = {types.uint32: types.float32, types.uint64: types.float64}
# Beside the kernels' own sources, these hold the version and the steps' constants.
_FILES = "__init__.py", "scalar.py", "_formats.py", "_api/encodings.py"


@functools.cache
def _digest() -> str:
    texts = b"".join((sources.PACKAGE / name).read_bytes() for name in _FILES)
    return cache.key() + hashlib.sha256(texts).hexdigest()


class Stamp:
    """Makes Numba compile a cached function again once nqk's code has changed.

    Numba looks only at that function's own file, but takes an `OSError` from its cache as a miss.
    Caches on users' disks name this class, so it may not move.
    """

    def __init__(self, digest: str | None = None) -> None:
        if digest is not None and digest != _digest():
            raise OSError("the function was compiled with another version of nqk")

    def __reduce__(self) -> tuple[Any, ...]:
        return Stamp, (_digest() if sources.are_as_imported() else "",)


def step(function: _Function) -> _Function:
    """Make `function` callable in Numba's compiled code too."""
    public = in_standard_float_mode(function)
    guest.offer(public, function)
    return cast(_Function, public)


def _refusal(value: object, name: str, wanted: str) -> TypeError:
    given = value.type if isinstance(value, Operand) else type(value).__name__
    return TypeError(f"{name} must be {wanted}, not {given}")


def real(value: Any, name: str) -> Any:
    """A float in its working type. An integer counts as float64."""
    if isinstance(value, Operand):
        if isinstance(value.type, types.Float | types.Integer):
            return value if value.type == types.float32 else value._replace(type=types.float64)
    elif isinstance(value, _NARROW):
        return np.float32(value)
    elif isinstance(value, float | numbers.Integral) and not isinstance(value, bool):
        return float(value)
    raise _refusal(value, name, "a single float or integer")


def whole(value: Any, name: str) -> Any:
    """An integer's 64 bits."""
    if isinstance(value, Operand):
        if not isinstance(value.type, types.Integer):
            raise _refusal(value, name, "a whole number")
        return value._replace(type=types.int64)
    if not -(1 << 63) <= (number := whole_number(value, name)) < 1 << 64:
        raise ValueError(f"{name} is {number}, which does not fit 64 bits")
    return number - (1 << 64) if number >= 1 << 63 else number


def flag(value: Any, name: str) -> Any:
    if not isinstance(value, Operand):
        return bool(value)
    if not isinstance(value.type, types.Boolean | types.Integer):
        raise _refusal(value, name, "True or False")
    return value._replace(type=types.boolean)


def text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise _refusal(value, name, "a string that is a constant")
    return value


@functools.cache
def _compiled(kernel: Any, arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    compiled = guest.compiled_for(kernel, arguments, Stamp())
    return compiled, guest.result_type(compiled)


def run(kernel: Any, *arguments: Any) -> Any:
    """The kernel's result; or, for placeholders, the `Call` that Numba is to compile."""
    if settings.only_interprets():
        kernel()  # It says why it cannot run.
    given = tuple(a.type if isinstance(a, Operand) else _TYPES[type(a)] for a in arguments)
    compiled, result = _compiled(kernel, given)
    if any(isinstance(argument, Operand) for argument in arguments):
        return Call(compiled, arguments, _FLOATS.get(result, result))
    value = kernel(*arguments)
    if result not in _FLOATS:
        return value
    return getattr(np, result.name)(value).view(_FLOATS[result].name)
