"""Lets some rows of a matrix make up for the rounding errors of others.

GPTQ does that among columns, by the Hessian of a layer's input. This does it among rows, by the
Fisher information of the output, as YAQA does (Tseng et al., 2025). A few thousand tokens show too
little of that for all rows, so only the most sensitive take part.
"""

from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import torch

from nqk._calibration.hessians import LayerInput, Moments, outlier_token_weights
from nqk._calibration.store import Store

FEEDBACK_ROWS, _RUNS = 512, 8
_LARGEST_USEFUL_SHARE = 0.97

_Part = TypeVar("_Part")


class RowFeedback(NamedTuple):
    rows: torch.Tensor
    """Their numbers, in the order of solving."""
    gains: torch.Tensor
    """How much of the error of each of them is added to each later one."""
    share: torch.Tensor
    """How much of their errors' cost that leaves, on held-out tokens."""

    @classmethod
    def of(
        cls,
        matrix: torch.Tensor,
        gradient: torch.Tensor,
        is_held: torch.Tensor,
        is_first: torch.Tensor,
    ) -> Self | None:
        """From the loss's gradient at the matrix's output. None if it would gain too little."""
        sizes = matrix.norm(dim=1)  # A row's errors grow with it.
        weights = outlier_token_weights(gradient) * ~is_first[:, None]
        costs = (weights.square().T @ gradient.square())[0] * sizes.square()
        rows = costs.argsort(descending=True, stable=True)[
            : min(FEEDBACK_ROWS, int((costs > 0).sum()))
        ]
        if len(rows) < _RUNS:
            return None
        values, moments = gradient[:, rows] * sizes[rows] * weights, Moments(len(rows), 0)
        for part, is_held_out in ((values[~is_held], False), (values[is_held], True)):
            moments.add(part, part[:, :0], is_held_out=is_held_out)
        if not (output := LayerInput(moments, None)).surviving_share < _LARGEST_USEFUL_SHARE:
            return None
        upper = torch.linalg.cholesky(output.damped.double().flip(0, 1)).flip(0, 1)
        gains = torch.zeros_like(upper)
        for run in _runs(len(rows)):
            own, earlier = upper[run, run], upper[: run.start, run]
            gains[: run.start, run] = torch.linalg.solve_triangular(
                own, earlier, upper=True, left=False
            )
        # The first share is too low for runs, and the second for tokens that shaped the gains.
        held, gains = values[is_held], gains.float()
        left = torch.linalg.solve_triangular(gains, held.T, upper=True, unitriangular=True)
        share = (left.square().sum() / held.square().sum()).clamp(min=output.surviving_share)
        return cls(rows, gains, share).for_rows_times(sizes)

    def save(self, store: Store, name: str) -> None:
        store.save(f"feedback of {name}", self._asdict())

    @classmethod
    def load(cls, store: Store, name: str) -> Self | None:
        arrays = store.load(f"feedback of {name}")
        return cls(**{key: torch.from_numpy(x) for key, x in arrays.items()}) if arrays else None

    def for_rows_times(self, scales: torch.Tensor) -> Self:
        """The same feedback, once each row of the matrix is multiplied by its scale."""
        return self._replace(gains=self.gains * scales[self.rows] / scales[self.rows, None])

    def solve(
        self,
        matrix: torch.Tensor,
        quantize: Callable[[torch.Tensor], _Part],
        restore: Callable[[_Part], torch.Tensor],
    ) -> tuple[list[_Part], torch.Tensor]:
        """Quantizes all rows, a run at a time. Returns the runs, and each row's place in them."""
        weights, parts = matrix[self.rows], []
        errors = torch.zeros_like(weights)
        for run in _runs(len(weights)):
            moved = weights[run].addmm(self.gains[: run.start, run].T, errors[: run.start])
            parts.append(quantize(moved))
            errors[run] = weights[run] - restore(parts[-1])
        is_left = torch.ones(len(matrix), dtype=torch.bool).index_fill_(0, self.rows, False)
        if is_left.any():
            parts.append(quantize(matrix[is_left]))
        return parts, torch.cat([self.rows, is_left.nonzero()[:, 0]]).argsort()


def _runs(count: int) -> list[slice]:
    return [slice(count * n // _RUNS, count * (n + 1) // _RUNS) for n in range(_RUNS)]
