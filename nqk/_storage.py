"""A format with its options, written as `uint4:32`, `int8:row:symmetric` or `q4_k`."""

from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

import nqk
from nqk._errors import whole_number
from nqk._formats import (
    FORMATS,
    MICROSCALED,
    ROW,
    SCALES,
    BlockFormat,
    ExponentFormat,
    FloatFormat,
    Format,
    IntegerFormat,
    MinifloatFormat,
    NormalFormat,
    find_format,
    short_name,
    with_options,
)

DEFAULT_BLOCK, _NF4_BLOCK = 32, 64
CASTS = ("bfloat16", "float16", "float32")
FLOAT8 = "float8_e4m3fn"
FOR_WEIGHTS = tuple(name for name, row in FORMATS.items() if not isinstance(row, ExponentFormat))

Quantized: TypeAlias = "nqk.AffineTensor | nqk.BlockTensor"
Encoded: TypeAlias = "NDArray[Any] | nqk.AffineTensor | nqk.BlockTensor"


@dataclass(frozen=True)
class Storage:
    """One way to store a matrix. No block spans two rows, so rows can be done a few at a time."""

    format: Format
    block: int | None = None
    """The group size along a row. None if the format fixes it or has no scales."""
    symmetric: bool = False
    scale_dtype: str | None = None
    searches: bool = False
    """Whether scales are searched for the least error, even with no importance."""

    @classmethod
    def parse(cls, text: Any, scale_dtype: str, block: Any = None) -> Self:
        """From `NAME[:BLOCK][:symmetric][:SCALE_TYPE]`, where `scale_dtype` is the usual one."""
        name, block, symmetric, scales = with_options(text, block, False, None)
        format = find_format(name, Format, among=FOR_WEIGHTS)
        if not isinstance(format, IntegerFormat | MinifloatFormat | NormalFormat):
            if block is not None or symmetric or scales:
                raise ValueError(f"{text}: {format.name} takes no block size or other option")
            return cls(format)
        usual = _NF4_BLOCK if isinstance(format, NormalFormat) else DEFAULT_BLOCK
        if scales and scales not in SCALES:
            usual, formats = MICROSCALED[scales]
            if format.name not in formats:
                raise ValueError(f"{text}: {scales} scales go only with {', '.join(formats)}")
        block = usual if block is None else whole_number(block, "block")
        # The other grids are symmetric whether or not that is said.
        symmetric = symmetric and isinstance(format, IntegerFormat)
        return cls(format, block, symmetric, scales or scale_dtype)

    def __str__(self) -> str:
        block = "row" if self.block == ROW else self.block
        if self.is_microscaled:
            return f"{short_name(self.format.name)}:{block}:{short_name(str(self.scale_dtype))}"
        parts = (self.format.name, block, self.symmetric and "symmetric")
        return ":".join(str(part) for part in parts if part)

    @property
    def is_microscaled(self) -> bool:
        return self.scale_dtype in MICROSCALED

    @property
    def has_global_scale(self) -> bool:
        return self.scale_dtype == FLOAT8

    @property
    def is_cast(self) -> bool:
        return isinstance(self.format, FloatFormat) and self.block is None

    @property
    def is_wide_cast(self) -> bool:
        """Whether it is a cast to 16 bits or more, which loses next to nothing."""
        return self.is_cast and self.format.bits >= 16

    @property
    def is_integer(self) -> bool:
        return isinstance(self.format, IntegerFormat)

    @property
    def has_zero_points(self) -> bool:
        return self.is_integer and not self.symmetric

    @property
    def row_multiple(self) -> int:
        """What a row's length must be a multiple of."""
        return self.format.block_size if isinstance(self.format, BlockFormat) else 1

    def quantize(
        self, weights: Any, importance: Any = None, global_scale: float | None = None
    ) -> Quantized:
        """Calls `nqk.quantize`. `importance` weights each column's error in the scale search."""
        if self.searches and importance is None:
            importance = np.ones(weights.shape[-1])
        more: dict[str, Any] = {"importance": importance, "global_scale": global_scale}
        return nqk.quantize(weights, self.format.name, **more, **self.options())

    def options(self, *, transposed: bool = False) -> dict[str, Any]:
        """For `nqk.quantize` and `nqk.gptq`, which may be given the stored matrix `transposed`."""
        block = (self.block, 1) if transposed else self.block
        return {"block": block, "symmetric": self.symmetric, "scale_dtype": self.scale_dtype}
