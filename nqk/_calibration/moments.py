"""The sums over all tokens from which a layer is refitted.

`X` is a layer's input in the original model, and `Y` its input in the model quantized so far.
"""

import torch

_STRIP = 192


class Moments:
    """`Y'Y`, and `E'Y` for some error `E`."""

    def __init__(self, columns: int, error_columns: int) -> None:
        self._lower = torch.zeros(columns, columns, dtype=torch.float32)
        self.cross = torch.zeros(error_columns, columns, dtype=torch.float32)

    def add(self, inputs: torch.Tensor, error: torch.Tensor) -> None:
        # Strips that stop at the diagonal take about half the work of the whole product.
        for top in range(0, len(self._lower), _STRIP):
            end = top + _STRIP
            self._lower[top:end, :end].addmm_(inputs[:, top:end].T, inputs[:, :end])
        self.cross.addmm_(error.T, inputs)

    def hessian(self) -> torch.Tensor:
        return self._lower.tril() + self._lower.tril(-1).T
