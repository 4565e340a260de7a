"""What a calibration made of each tensor. This file needs no torch."""

from dataclasses import dataclass
from typing import TypeAlias

import nqk
from nqk._files.results import TensorResult

Tensor: TypeAlias = "nqk.AffineTensor | nqk.BlockTensor"


@dataclass(frozen=True)
class Fitted:
    tensor: Tensor
    output_error: float
    plain_output_error: float
    damp: float

    @property
    def figures(self) -> tuple[float, float, float]:
        return self.output_error, self.plain_output_error, self.damp


class Calibration:
    """What a file's writer sees of a calibration. This one changes nothing."""

    def __init__(self) -> None:
        self.notes: list[str] = []

    def run(self) -> None:
        """Does the slow work."""

    def tensor(self, name: str) -> "Tensor | None":
        """None if the tensor is to be rounded plainly."""
        return None

    def annotated(self, result: TensorResult) -> TensorResult:
        return result

    def finish(self) -> None:
        """Is called once the output is whole."""
