"""An input's shape and memory order."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.inputs import weights


def _permuted(*axes: int) -> Callable[[np.ndarray], np.ndarray]:
    return lambda x: x.transpose(axes).copy().transpose(np.argsort(axes))


ORDERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "dense": lambda x: x,
    "transposed": np.asfortranarray,
    "strided": lambda x: x.repeat(2, -1)[..., ::2],
    "sliced": lambda x: np.concatenate([x, x[..., :8]], -1)[..., : x.shape[-1]],
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "channels last": _permuted(0, 2, 3, 1),
    "permuted": _permuted(2, 0, 3, 1),
}
"""Each returns the same values in another memory order."""


@dataclass(frozen=True)
class Form:
    """About as many weights as the square matrix has."""

    lengths: tuple[int, ...] = ()
    """One is -1, for whatever is left. With none, it is the square matrix."""
    order: str = "dense"
    out_order: str = "dense"

    def __str__(self) -> str:
        parts = ["x".join("N" if n < 0 else str(n) for n in self.lengths)]
        parts += [self.order, f"out {self.out_order}"]
        return " ".join(part for part in parts if not part.endswith("dense")).strip() or "square"

    def values(self, side: int) -> np.ndarray:
        """In the dense order."""
        if not self.lengths:
            return weights(side)
        known = -math.prod(self.lengths)
        return weights(side).ravel()[: side * side // known * known].reshape(self.lengths)

    def arranged(self, array: np.ndarray) -> np.ndarray:
        return ORDERS[self.order](array)

    def out(self, shape: tuple[int, ...], dtype: object) -> np.ndarray:
        return ORDERS[self.out_order](np.ones(shape, dtype))
