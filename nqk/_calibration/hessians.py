"""The Hessian of a layer's input, its damping, and the refit that undoes earlier layers' error.

Some tokens are held out at first. The damping and the share of the refit are those that serve a
sample of them best, and they then join the rest.

A sequence's first token is an attention sink: all later ones read it, so its error may cost a
thousand times another's. First tokens join the Hessian last, with a weight of their own.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch

import nqk
from nqk._api import products
from nqk._api.factor import Factored, Factoring, factor_hessian
from nqk._api.products import pack
from nqk._errors import OVERFLOW
from nqk._inference.layers import product

USUAL_DAMP = 0.2

_DAMP_STEP, _MOST_STEPS, _LEAST_DAMP, _MOST_DAMP = 3, 4, 0.002, 20
_USUAL_SHARE = 0.5
_SAMPLED_TOKENS, _SAMPLED_ROWS = 512, 128
_TOKENS_AT_ONCE = 1024
_LARGEST_TOKEN = 3  # times the median token's norm
_LARGEST_FIRST_TOKENS = 32  # times the trace of all others, which float32 must still resolve


def outlier_token_weights(*arrays: torch.Tensor) -> torch.Tensor:
    """A factor for each token, so that a few huge ones, such as the first, do not rule the sums."""
    factors = torch.ones(len(arrays[0]), 1)
    for norms in (values.norm(dim=1, keepdim=True) for values in arrays):
        if (limit := _LARGEST_TOKEN * norms.median()) > 0:
            factors = factors.minimum(limit / norms)
    return factors


def some_rows(matrix: torch.Tensor, most: int = _SAMPLED_ROWS) -> torch.Tensor:
    return matrix[:: -(-len(matrix) // most)]


class Moments:
    """`Y'Y` for a layer's quantized input `Y`, and `Y'Z` for other values `Z` of those tokens."""

    def __init__(self, columns: int, other_columns: int) -> None:
        self._lower = np.zeros((columns, columns), np.float32)
        self.cross = torch.zeros(columns, other_columns, dtype=torch.float32)
        self.held: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._first: list[tuple[torch.Tensor, torch.Tensor]] = []

    def add(self, inputs: torch.Tensor, other: torch.Tensor, *, is_held_out: bool = False) -> None:
        if is_held_out:
            kept = inputs.any(1)  # Tokens that were set aside would thin the sample.
            self.held += [(inputs[kept], other[kept])] if kept.any() else []
            return
        for y, z in zip(inputs.split(_TOKENS_AT_ONCE), other.split(_TOKENS_AT_ONCE), strict=True):
            products.product(columns := pack(y.T), columns, self._lower, adds=True, only_lower=True)
            products.product(columns, z.T, self.cross.numpy(), adds=True)

    def set_first_aside(
        self,
        inputs: torch.Tensor,
        other: torch.Tensor,
        is_first: torch.Tensor,
        factors: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Keeps the first tokens for `add_first`. Returns what to multiply each token by for `add`.

        Both include the `factors` that tokens have already, as a column.
        """
        factors = torch.ones(len(inputs), 1) if factors is None else factors
        self._first.append(
            (inputs[is_first] * factors[is_first], other[is_first] * factors[is_first])
        )
        return factors * outlier_token_weights(inputs, other) * ~is_first[:, None]

    def add_first(self, weight: float) -> torch.Tensor:
        """Adds the first tokens, with `weight` times the others' share. Returns their inputs."""
        if not self._first:
            return torch.zeros(0, len(self._lower))
        inputs, other = (torch.cat(parts) for parts in zip(*self._first, strict=True))
        most = _LARGEST_FIRST_TOKENS * self.diagonal().sum() / inputs.square().sum()
        factor = min(weight, float(most.nan_to_num(1)) or 1) ** 0.5
        self.add(inputs.mul_(factor), other.mul_(factor))
        return inputs

    def diagonal(self) -> torch.Tensor:
        return torch.from_numpy(self._lower).diagonal()

    def some_held(self) -> tuple[torch.Tensor, torch.Tensor]:
        step = -(-sum(len(inputs) for inputs, _ in self.held) // _SAMPLED_TOKENS)
        inputs, other = (torch.cat([pair[n][::step] for pair in self.held]) for n in range(2))
        return inputs, other

    def hessian(self) -> torch.Tensor:
        """The sum so far. It is not a copy, since a wide layer's takes most of a gigabyte."""
        hessian = torch.from_numpy(products.mirror(self._lower))
        if not (hessian.diagonal().isfinite().all() and self.cross.sum().isfinite()):
            raise nqk.QuantizationError(OVERFLOW)
        return hessian


def _damping_diagonal(diagonal: torch.Tensor) -> torch.Tensor:
    """The diagonal that damping scales: each column's variance, averaged with the typical one."""
    typical = diagonal[diagonal > 0].sqrt().mean().square()
    return (diagonal + typical) / 2


def _divided(rows: torch.Tensor, factored: Factored, *, is_transposed: bool) -> torch.Tensor:
    return torch.from_numpy(factored.divide(rows.numpy(), is_transposed=is_transposed))


def _costs(whitened: torch.Tensor, factored: Factored) -> torch.Tensor:
    pivots = torch.from_numpy(factored.pivots()[np.argsort(factored.order)])
    return whitened.square().sum(0) * pivots.square()


class _Trial(NamedTuple):
    """A damping, tried on held-out tokens."""

    damp: float
    factored: Factored
    whitened: torch.Tensor
    costs: torch.Tensor
    """Of a rounding error in each column, once GPTQ has made up for it."""

    @classmethod
    def of(
        cls, hessian: torch.Tensor, damping: torch.Tensor, held: torch.Tensor, damp: float
    ) -> "_Trial":
        diagonal = hessian.diagonal().clone()
        hessian.diagonal().add_(damp * damping)
        factored = factor_hessian(hessian.numpy(), 0, run=1)
        hessian.diagonal().copy_(diagonal)
        whitened = _divided(held, factored, is_transposed=True)
        costs = _costs(whitened, factored)
        return cls(damp, factored, whitened, costs + (torch.inf if factored.damp else 0))

    def solved(self) -> torch.Tensor:
        """Each held-out token times the damped Hessian's inverse."""
        return _divided(self.whitened, self.factored, is_transposed=False) * self.factored.unit


def _best_trial(hessian: torch.Tensor, held: torch.Tensor, first_damp: float) -> _Trial:
    """The cost has one valley, so this walks downhill."""
    tried = partial(_Trial.of, hessian, _damping_diagonal(hessian.diagonal()), held)
    best = tried(first_damp)
    for step in (_DAMP_STEP, 1 / _DAMP_STEP):
        for _ in range(_MOST_STEPS):
            if not _LEAST_DAMP <= (damp := best.damp * step) <= _MOST_DAMP:
                break
            if not (trial := tried(damp)).costs.sum() < best.costs.sum():
                del trial
                break
            best = trial
        if best.damp != first_damp:
            break
    return best


def surviving_shares(
    inputs: torch.Tensor, is_held: torch.Tensor, is_first: torch.Tensor, first_weight: float
) -> torch.Tensor:
    """For each column, how much of a rounding error's cost is left after GPTQ.

    The first row is for ordinary tokens, and the second for first tokens.
    """
    moments, seen, held = Moments(inputs.shape[1], 0), inputs[~is_held], inputs[is_held]
    if not (seen.any() and held.any()):
        return torch.ones(2, inputs.shape[1])
    seen *= moments.set_first_aside(seen, seen[:, :0], is_first[~is_held])
    held *= outlier_token_weights(held)
    moments.add(seen, seen[:, :0])
    damping = _damping_diagonal(moments.diagonal())
    moments.add_first(first_weight)
    damp = USUAL_DAMP / (1 if len(seen) < 2 * seen.shape[1] else 10)
    trial, shares = _Trial.of(moments.hessian(), damping, held, damp), []
    for rows in (~is_first[is_held], is_first[is_held]):
        costs = _costs(trial.whitened[rows], trial.factored)
        floor = costs.median() / 100
        shares.append((costs + floor) / (held[rows].square().sum(0) + floor))
    return torch.stack(shares).nan_to_num(1).clamp(max=2)


class LayerInput:
    """The damped Hessian of what some layers read. They share it, and its factor."""

    def __init__(
        self,
        moments: Moments,
        damp: float | None,
        *,
        is_residual: bool = False,
        first_damp: float = USUAL_DAMP,
        first_token_weight: float = 1,
    ) -> None:
        """A given `damp` is a share of the mean diagonal. Otherwise the search starts from
        `first_damp`. A residual projection's `Z` is the output wanted of it, and any other layer's
        is how far its input is from the original's."""
        self._is_residual, self._sample = is_residual, None
        self.damp = first_damp if damp is None else damp
        self.surviving_share = 1.0
        """How much of rounding's cost GPTQ leaves on the held-out tokens, if there are any."""
        self._usual_share = _USUAL_SHARE if damp is None else 1.0
        if damp is None and moments.held and (seen := moments.hessian()).diagonal().any():
            held, other = moments.some_held()
            trial = _best_trial(seen, held, first_damp)
            solved, self.damp = trial.solved(), trial.damp
            self.surviving_share = float(trial.costs.sum() / held.square().sum())
            del trial
            shrunk = held - self.damp * _damping_diagonal(seen.diagonal()) * solved
            self._sample = held, other, shrunk, product(solved, moments.cross.T)
        while moments.held:
            moments.add(*moments.held.pop())
        diagonal = moments.diagonal()
        scaled = _damping_diagonal(diagonal) if damp is None else diagonal.double().mean().float()
        self._ridge = (self.damp * scaled).nan_to_num(0).expand(len(diagonal))
        self._first = moments.add_first(first_token_weight)
        self.damped, self._cross = moments.hessian(), moments.cross
        self.is_silent = not diagonal.any()
        diagonal += self._ridge
        self.factoring = Factoring.of(self.damped)

    def output_errors(self, values: torch.Tensor, *others: torch.Tensor) -> list[float]:
        """The RMS of each other matrix's output, over that of `values`. Some rows stand for all.

        First tokens that were set aside do not count.
        """
        rows = torch.cat([values, *others])
        squares = (product(rows, self.damped) - rows * self._ridge) * rows
        by_row = squares.sum(1, dtype=torch.float64) - (rows @ self._first.T).square().sum(1)
        size, *errors = by_row.reshape(1 + len(others), -1).sum(1).tolist()
        return [(max(error, 0) / size) ** 0.5 if size > 0 else 0.0 for error in errors]

    def refitted(self, matrix: torch.Tensor, run: int) -> tuple[torch.Tensor, float]:
        """`W + share * E'Y H^-1`, which undoes some of the error `E` so far, and that share.

        `run` is that of the factor which the solver will need.
        """
        if not (self._cross.numel() and (share := self._share(matrix))):
            return matrix, 0.0
        factored = self.factoring.factor(0.0, run)
        # A residual projection's `E'Y` is `Z'Y - W Y'Y`, which this gives with no product.
        if self._is_residual:
            ridge = self._ridge + factored.shift / factored.unit
            rows = (matrix * ridge).add_(self._cross.T)
        else:
            rows = product(matrix, self._cross)
        for is_transposed in (True, False):
            rows = _divided(rows, factored, is_transposed=is_transposed)
        kept = 1 - share if self._is_residual else 1
        return rows.mul_(share * factored.unit).add_(matrix, alpha=kept), share

    def _share(self, matrix: torch.Tensor) -> float:
        """The share of the refit that undoes most of the held-out tokens' error."""
        if self._sample is None:
            return self._usual_share
        (held, other, shrunk, predicted), rows = self._sample, pack(some_rows(matrix))
        if self._is_residual:
            error = some_rows(other.T) - product(rows, held)
            undone = some_rows(predicted.T) - product(rows, shrunk)
        else:
            error, undone = product(rows, other), product(rows, predicted)
        return float(((error * undone).sum() / undone.square().sum()).nan_to_num(0).clamp(0, 1))
