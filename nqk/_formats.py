"""The format table: one row for each format, read by the API, the tests and the command line."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from nqk._errors import unknown_name


@dataclass(frozen=True)
class Format:
    """What every format tells of itself."""

    name: str
    bits: float
    """Bits for each weight, without scales that are stored apart from the codes."""
    summary: str

    def __str__(self) -> str:
        return self.summary


@dataclass(frozen=True)
class IntegerFormat(Format):
    """Integer codes on an evenly spaced grid."""

    bits: int
    signed: bool

    @property
    def lowest(self) -> int:
        return -(1 << self.bits - 1) if self.signed else 0

    @property
    def highest(self) -> int:
        return self.lowest + (1 << self.bits) - 1

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of an array that holds one code in each element."""
        return np.dtype(("i" if self.signed else "u") + ("1" if self.bits <= 8 else "2"))


@dataclass(frozen=True)
class FloatFormat(Format):
    """A sign, an exponent and a mantissa."""

    bits: int
    dtype: np.dtype[Any]


def _integer(bits: int, signed: bool) -> IntegerFormat:
    name, sign = (f"int{bits}", "signed") if signed else (f"uint{bits}", "unsigned")
    return IntegerFormat(name, bits, f"{bits}-bit {sign} integers with a scale per block", signed)


def _float(scalar_type: type) -> FloatFormat:
    dtype = np.dtype(scalar_type)
    info = ml_dtypes.finfo(scalar_type)  # type: ignore[no-untyped-call]
    summary = f"floats with {info.nexp} exponent and {info.nmant} mantissa bits"
    return FloatFormat(dtype.name, info.bits, summary, dtype)


_ROWS: list[Format] = [
    *(_integer(bits, signed) for signed in (True, False) for bits in (2, 3, 4, 5, 6, 7, 8, 16)),
    *map(_float, (np.float64, np.float32, np.float16, ml_dtypes.bfloat16)),
]

FORMATS: Mapping[str, Format] = MappingProxyType({row.name: row for row in _ROWS})

_Family = TypeVar("_Family", bound=Format)


def find_format(format: object, family: type[_Family], role: str = "format") -> _Family:
    """The row of `family` that a name in any letter case, a dtype or a row stands for."""
    name = _name_of(format)
    row = FORMATS.get(name)
    if isinstance(row, family):
        return row
    known = [row.name for row in _ROWS if isinstance(row, family)]
    if row is None:
        raise unknown_name(role, format, known)
    raise ValueError(f"{name} cannot be the {role} here; choose from {', '.join(known)}")


_NAME_OF_TYPE = {
    spelling: row.name
    for row in _ROWS
    if isinstance(row, FloatFormat)
    for spelling in (row.dtype, row.dtype.type)
}


def _name_of(format: Any) -> str:
    if isinstance(format, str):
        return format.lower()
    if isinstance(format, Format):
        return format.name
    if isinstance(format, type | np.dtype):
        # `dtype.name` takes microseconds, which a small call would notice.
        return _NAME_OF_TYPE.get(format) or np.dtype(format).name
    return str(format).removeprefix("torch.")
