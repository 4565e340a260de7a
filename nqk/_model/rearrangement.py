"""How a tensor in a GGUF file differs from the same tensor in transformers."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Order = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Rearrangement:
    """The default changes nothing."""

    rows: Order | None = None
    """For each of the file's rows, its number in the model. A vector's elements count as rows."""
    columns: Order | None = None
    transposed: bool = False
    squeezed: bool = False
    """The file lacks one of the last two axes, whose length is 1."""
    offset: float = 0
    """The model adds this as it runs, and the file has it added."""
    is_decay: bool = False
    """The model has `x`, and the file `-exp(x)`."""

    @property
    def keeps_bytes(self) -> bool:
        is_in_order = self.rows is None and self.columns is None and not self.transposed
        return is_in_order and not (self.offset or self.is_decay)

    def shape_in_file(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.squeezed:
            return shape[0], math.prod(shape[1:])
        return shape[::-1] if self.transposed else shape

    def values_in_file(self, values: NDArray[Any]) -> NDArray[Any]:
        if self.is_decay:
            # In float64 and one at a time, so that no CPU's vector code decides the last bit.
            powers = [-math.exp(min(x, 100)) for x in values.astype(np.float64).flat]
            with np.errstate(over="ignore"):
                return np.reshape(powers, values.shape).astype(np.float32)
        return values.astype(np.float32) + np.float32(self.offset) if self.offset else values

    def undo(self, values: NDArray[np.float32]) -> None:
        """`values` has the model's shape and the file's content, and is changed in place."""
        if self.transposed:
            values[...] = values.reshape(values.shape[::-1]).T.copy()
        if self.rows is not None:
            values[self.rows] = values.copy()
        if self.columns is not None:
            values[:, self.columns] = values.copy()
        if self.offset:
            values -= np.float32(self.offset)
        if self.is_decay:
            with np.errstate(invalid="ignore", divide="ignore"):
                np.log(-values, out=values)


UNCHANGED = Rearrangement()


@lru_cache(maxsize=8)  # Every block has the same orders, and shares them.
def interleaved(*lengths: int) -> Order:
    """Takes numbers that are laid out along four axes, and swaps the middle two."""
    return np.arange(math.prod(lengths)).reshape(lengths).swapaxes(1, 2).reshape(-1)
