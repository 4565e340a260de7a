"""A format with its options, written as `uint4:32`, `int8:row:symmetric` or `q4_k`."""

from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from numpy.typing import NDArray

import nqk
from nqk._formats import (
    BlockFormat,
    FloatFormat,
    Format,
    IntegerFormat,
    MinifloatFormat,
    find_format,
)

DEFAULT_BLOCK = 32
ROW = -1
CASTS = ("bfloat16", "float16", "float32")
FLOAT8 = "float8_e4m3fn"

Quantized: TypeAlias = "nqk.AffineTensor | nqk.BlockTensor"
Encoded: TypeAlias = "NDArray[Any] | nqk.AffineTensor | nqk.BlockTensor"


@dataclass(frozen=True)
class Storage:
    """One way to store a matrix. No block spans two rows, so rows can be done a few at a time."""

    format: Format
    block: int | None = None
    """How many weights of a row share a scale, unless the format fixes that or has no scales."""
    symmetric: bool = False
    scale_dtype: str | None = None

    @classmethod
    def parse(cls, text: str, scale_dtype: str) -> Self:
        """From `NAME[:BLOCK][:symmetric]`."""
        name, *options = (part.strip() for part in text.lower().split(":"))
        format = find_format(name, Format)
        if not isinstance(format, IntegerFormat | MinifloatFormat):
            if options:
                raise ValueError(f"{text}: {format.name} takes no block size or other option")
            return cls(format)
        symmetric = "symmetric" in options
        if symmetric:
            options.remove("symmetric")
        match options:
            case []:
                block = DEFAULT_BLOCK
            case ["row"]:
                block = ROW
            case [number] if number.isdecimal() and int(number) > 0:
                block = int(number)
            case _:
                raise ValueError(
                    f"{text}: write {format.name}[:BLOCK][:symmetric],"
                    " where BLOCK is a positive number or 'row'"
                )
        # A minifloat's grid is symmetric whether or not that is said.
        return cls(format, block, symmetric and isinstance(format, IntegerFormat), scale_dtype)

    def __str__(self) -> str:
        block = "row" if self.block == ROW else self.block
        parts = (self.format.name, block, self.symmetric and "symmetric")
        return ":".join(str(part) for part in parts if part)

    @property
    def is_cast(self) -> bool:
        return isinstance(self.format, FloatFormat) and self.block is None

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

    def quantize(self, weights: Any, importance: Any = None) -> Quantized:
        return nqk.quantize(weights, self.format.name, importance=importance, **self.options())

    def options(self, *, transposed: bool = False) -> dict[str, Any]:
        """For `nqk.quantize` and `nqk.gptq`, which may be given the stored matrix `transposed`."""
        block = (self.block, 1) if transposed else self.block
        return {"block": block, "symmetric": self.symmetric, "scale_dtype": self.scale_dtype}
