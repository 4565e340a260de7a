"""From rows of the format table to the records that drive the kernels."""

import functools
import math

import numpy as np

from nqk._formats import FloatFormat, IntegerFormat, MinifloatFormat, NormalFormat
from nqk._kernels.floats import NO_CODE, Encoding
from nqk._kernels.grids import Grid, IntegerGrid, MinifloatGrid, NormalGrid

CodeFormat = IntegerFormat | MinifloatFormat | NormalFormat
CODE_FORMATS: tuple[type[CodeFormat], ...] = (IntegerFormat, MinifloatFormat, NormalFormat)


@functools.cache
def _encoding(row: MinifloatFormat) -> Encoding:
    largest = int(np.array(row.largest, row.dtype).view(np.uint8))
    past = largest + 1
    overflow, infinity, nan = {
        "ieee": (past, past, past | 1 << row.mantissa_bits - 1),
        "nan": (past, NO_CODE, past),
        "nan_for_negative_zero": (past, NO_CODE, past),
        "none": (largest, NO_CODE, NO_CODE),
    }[row.specials]
    return Encoding(row.mantissa_bits, row.bias, row.bits - 1, largest, overflow, infinity, nan, 0)


def encoding_of(row: FloatFormat) -> Encoding | None:
    """None for the formats that kernels know by their array's type."""
    return _encoding(row) if isinstance(row, MinifloatFormat) else None


def holds_nan(row: FloatFormat | CodeFormat) -> bool:
    if isinstance(row, MinifloatFormat):
        return row.specials != "none"
    return isinstance(row, FloatFormat)


@functools.cache
def _integer_grid(row: IntegerFormat, symmetric: bool) -> IntegerGrid:
    return IntegerGrid(row.lowest + symmetric, row.highest, symmetric)


def grid_of(
    row: CodeFormat, symmetric: bool = False, *, saturate: bool = True, adds_zero: bool = False
) -> Grid:
    if isinstance(row, IntegerFormat):
        return _integer_grid(row, bool(symmetric))
    if isinstance(row, NormalFormat):
        return NormalGrid()
    zero = math.copysign(0, 1 if adds_zero else -1)
    return MinifloatGrid(-row.largest, row.largest, True, _encoding(row), bool(saturate), zero)
