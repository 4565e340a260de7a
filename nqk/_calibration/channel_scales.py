"""Finds a scale for each input channel, by which weights are multiplied and activations divided.

Both are rounded in blocks, and a block's largest value sets the error of all. So a scale moves
error between a channel and its neighbours, and between the weights and the activations.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch

import nqk
from nqk._formats import ACTIVATION_BLOCKS
from nqk._inference.model import rounded
from nqk._storage import Storage

SMALLEST_SCALE, LARGEST_SCALE = 1 / 4, 32

_ROWS, _TRIED_ROWS = 1024, 128
_WEIGHT_BLOCK = 32  # the usual size of a sub-block, which has its own scale
_STEPS, _STEP_EXPONENT, _LARGEST_STEP = 8, 0.075, 2
_LEAST_GAIN = 0.01


@dataclass(frozen=True)
class Rounding:
    """A matrix of weights or of activations, and the KL divergence that rounding it adds."""

    rows: torch.Tensor
    """A sample, in which each row has a mean square of 1 and matters as much as any other."""
    costs: torch.Tensor
    """Of a squared error in each column of such a row."""
    block: int
    exponent: int
    """1 if the scales multiply it, and -1 if they divide it."""
    round: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    """Takes rows, and the importance of their columns."""

    @classmethod
    def of_weights(
        cls, values: torch.Tensor, by_row: torch.Tensor, by_column: torch.Tensor, storage: Storage
    ) -> Self:
        def round(rows: torch.Tensor, costs: torch.Tensor) -> torch.Tensor:
            is_guided = getattr(storage.format, "uses_importance", False)
            with warnings.catch_warnings(action="ignore", category=nqk.QuantizationWarning):
                codes = storage.quantize(rows, costs / costs.max() if is_guided else None)
            return torch.from_numpy(nqk.dequantize(codes))

        rows, total = _sampled(values, by_row)
        # A column that the text seldom used may matter more than it seems.
        return cls(rows, total * (by_column + by_column.median() / 4), _WEIGHT_BLOCK, 1, round)

    @classmethod
    def of_activations(cls, values: torch.Tensor, gradient: torch.Tensor, kind: str) -> Self:
        squares = gradient.square()
        rows, total = _sampled(values, squares.sum(1) / squares.sum())
        costs = total * squares.sum(0) / (2 * len(values))
        return cls(rows, costs, ACTIVATION_BLOCKS[kind][0], -1, lambda x, _: rounded(x, kind))

    def divergence(self, scales: torch.Tensor) -> float:
        """Found by rounding some of the rows."""
        scales = scales**self.exponent
        rows, costs = self.rows[:: _ROWS // _TRIED_ROWS] * scales, self.costs / scales.square()
        return float(((self.round(rows, costs) - rows).square().mean(0) * costs).sum())

    def slopes(self) -> Callable[[torch.Tensor], torch.Tensor]:
        """A function of the scales: what raising each would add to the error, and what it saves.

        A block's largest value is taken as its 8-norm, which is smooth.
        """
        powers = self.rows.square().clamp_(min=1e-3).square_().square_()
        blocks = powers.unflatten(1, (-1, self.block)).transpose(0, 1).contiguous()

        def unweighted(scales: torch.Tensor) -> torch.Tensor:
            squares = (scales ** (2 * self.exponent)).reshape(-1, self.block)
            sums = blocks @ (scale_powers := squares**4)[:, :, None]
            peaks, costs = sums.sqrt().sqrt(), self.costs.reshape(squares.shape) / squares
            to_neighbours = scale_powers * ((peaks / sums).mT @ blocks)[:, 0] * costs.sum(1, True)
            pair = [to_neighbours.flatten(), (costs * peaks.sum(1)).flatten()]
            return torch.stack(pair[:: self.exponent])

        ones = torch.ones_like(self.costs)
        weight = self.divergence(ones) / unweighted(ones)[0].sum()
        return lambda scales: weight * unweighted(scales)


def _sampled(values: torch.Tensor, by_row: torch.Tensor) -> tuple[torch.Tensor, float]:
    """Rows, each drawn as often as its error matters, and how much all rows' errors matter."""
    sizes = values.norm(dim=1) / values.shape[1] ** 0.5
    totals = (by_row * sizes.square()).nan_to_num(0).double().cumsum(0)
    drawn = torch.searchsorted(totals, (torch.arange(_ROWS) + 0.5) / _ROWS * totals[-1])
    return values[drawn] / sizes[drawn, None], float(totals[-1])


def best_scales(roundings: Sequence[Rounding], limits: torch.Tensor) -> torch.Tensor | None:
    """None unless scales up to `limits` lower the divergence of all the roundings together."""
    if not (roundings := [each for each in roundings if each.costs.sum() > 0]):
        return None
    slopes, ones = [each.slopes() for each in roundings], torch.ones_like(limits)
    scales = ones
    for _ in range(_STEPS):
        added, saved = torch.stack([slope(scales) for slope in slopes]).sum(0)
        step = (saved / added).nan_to_num(1) ** _STEP_EXPONENT
        scales = scales * step.clamp(1 / _LARGEST_STEP, _LARGEST_STEP)
        scales = (scales / scales.median()).clamp(min=SMALLEST_SCALE).minimum(limits)
    trials = ones, scales.sqrt(), scales
    found = [sum(each.divergence(trial) for each in roundings) for trial in trials]
    return trials[found.index(min(found))] if min(found) < (1 - _LEAST_GAIN) * found[0] else None
