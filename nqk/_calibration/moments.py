"""Sums over all tokens, to refit a layer from. `Y` is its input in the model quantized so far."""

import torch

_STRIP = 192


class Moments:
    """`Y'Y`, and `Z'Y` for some other values `Z` of the same tokens."""

    def __init__(self, columns: int, other_columns: int) -> None:
        self._lower = torch.zeros(columns, columns, dtype=torch.float32)
        self.cross = torch.zeros(other_columns, columns, dtype=torch.float32)

    def add(self, inputs: torch.Tensor, other: torch.Tensor) -> None:
        # Strips that stop at the diagonal take about half the work of the whole product.
        for top in range(0, len(self._lower), _STRIP):
            end = top + _STRIP
            self._lower[top:end, :end].addmm_(inputs[:, top:end].T, inputs[:, :end])
        self.cross.addmm_(other.T, inputs)

    def hessian(self) -> torch.Tensor:
        """Mirrored in place, since a wide layer's takes most of a gigabyte."""
        lower = self._lower.tril_()
        for top in range(0, len(lower), _STRIP):
            end = top + _STRIP
            lower[top:end, top:] += lower[top:, top:end].tril(-1).T
        return lower
