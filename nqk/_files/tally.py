"""What storing some weights in one format costs, in a form that adds up."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Tally:
    weights: int = 0
    nbytes: int = 0
    seconds: float = 0.0
    squared_error: float = 0.0
    squared_weights: float = 0.0
    largest_error: float = 0.0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.weights + other.weights,
            self.nbytes + other.nbytes,
            self.seconds + other.seconds,
            self.squared_error + other.squared_error,
            self.squared_weights + other.squared_weights,
            max(self.largest_error, other.largest_error),
        )

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / self.weights

    @property
    def relative_error(self) -> float:
        """The error's root mean square over that of the weights."""
        return math.sqrt(self.squared_error / self.squared_weights) if self.squared_weights else 0.0
