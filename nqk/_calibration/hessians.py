"""The Hessian of a layer's input, its damping, and the refit that undoes earlier layers' error.

Some tokens are held out at first. The damping and the share of the refit are those that serve a
sample of them best, and they then join the rest.
"""

from typing import NamedTuple

import numpy as np
import torch

import nqk
from nqk._api import products
from nqk._api.factor import Factored, Factoring, factor_hessian
from nqk._api.products import pack
from nqk._inference.layers import product

USUAL_DAMP = 0.2

_DAMP_STEP, _MOST_STEPS, _LEAST_DAMP, _MOST_DAMP = 3, 4, 0.002, 20
_USUAL_SHARE = 0.5
_SAMPLED_TOKENS, _SAMPLED_ROWS = 512, 128
_TOKENS_AT_ONCE = 1024
_LARGEST_TOKEN = 3  # times the median token's norm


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

    def add(self, inputs: torch.Tensor, other: torch.Tensor, *, is_held_out: bool = False) -> None:
        if is_held_out:
            self.held += [(inputs, other)] if len(inputs) else []
            return
        for y, z in zip(inputs.split(_TOKENS_AT_ONCE), other.split(_TOKENS_AT_ONCE), strict=True):
            products.product(columns := pack(y.T), columns, self._lower, adds=True, only_lower=True)
            products.product(columns, z.T, self.cross.numpy(), adds=True)

    def some_held(self) -> tuple[torch.Tensor, torch.Tensor]:
        step = -(-sum(len(inputs) for inputs, _ in self.held) // _SAMPLED_TOKENS)
        inputs, other = (torch.cat([pair[n][::step] for pair in self.held]) for n in range(2))
        return inputs, other

    def hessian(self) -> torch.Tensor:
        """The sum so far. It is not a copy, since a wide layer's takes most of a gigabyte."""
        hessian = torch.from_numpy(products.mirror(self._lower))
        if not (hessian.diagonal().isfinite().all() and self.cross.sum().isfinite()):
            raise nqk.QuantizationError("the model's activations overflow float32")
        return hessian


def _damping_diagonal(hessian: torch.Tensor) -> torch.Tensor:
    """The diagonal that damping scales: each column's variance, averaged with the typical one."""
    diagonal = hessian.diagonal()
    typical = diagonal[diagonal > 0].sqrt().mean().square()
    return (diagonal + typical) / 2


def _divided(rows: torch.Tensor, factored: Factored, *, is_transposed: bool) -> torch.Tensor:
    return torch.from_numpy(factored.divide(rows.numpy(), is_transposed=is_transposed))


class _Trial(NamedTuple):
    """A damping, tried on held-out tokens."""

    damp: float
    factored: Factored
    whitened: torch.Tensor
    costs: torch.Tensor
    """Of a rounding error in each column, once GPTQ has made up for it."""

    @classmethod
    def of(cls, hessian: torch.Tensor, held: torch.Tensor, damp: float) -> "_Trial":
        diagonal = hessian.diagonal().clone()
        hessian.diagonal().add_(damp * _damping_diagonal(hessian))
        factored = factor_hessian(hessian.numpy(), 0, run=1)
        hessian.diagonal().copy_(diagonal)
        whitened = _divided(held, factored, is_transposed=True)
        pivots = torch.from_numpy(factored.pivots()[np.argsort(factored.order)])
        costs = (whitened * pivots).square().sum(0)
        return cls(damp, factored, whitened, costs + (torch.inf if factored.damp else 0))

    def solved(self) -> torch.Tensor:
        """Each held-out token times the damped Hessian's inverse."""
        return _divided(self.whitened, self.factored, is_transposed=False) * self.factored.unit


def _best_trial(hessian: torch.Tensor, held: torch.Tensor, first_damp: float) -> _Trial:
    """The cost has one valley, so this walks downhill."""
    best = _Trial.of(hessian, held, first_damp)
    for step in (_DAMP_STEP, 1 / _DAMP_STEP):
        for _ in range(_MOST_STEPS):
            if not _LEAST_DAMP <= (damp := best.damp * step) <= _MOST_DAMP:
                break
            if not (trial := _Trial.of(hessian, held, damp)).costs.sum() < best.costs.sum():
                del trial
                break
            best = trial
        if best.damp != first_damp:
            break
    return best


def surviving_shares(inputs: torch.Tensor, is_held: torch.Tensor) -> torch.Tensor:
    """For each column, how much of a rounding error's cost is left after GPTQ."""
    moments, seen, held = Moments(inputs.shape[1], 0), inputs[~is_held], inputs[is_held]
    if not (seen.any() and held.any()):
        return torch.ones(inputs.shape[1])
    moments.add(seen, seen[:, :0])
    damp = USUAL_DAMP / (1 if len(seen) < 2 * seen.shape[1] else 10)
    plain = held.square().sum(0)
    floor = plain.median() / 100
    shares = (_Trial.of(moments.hessian(), held, damp).costs + floor) / (plain + floor)
    return shares.nan_to_num(1).clamp(max=2)


class LayerInput:
    """The damped Hessian of what some layers read. They share it, and its factor."""

    def __init__(
        self,
        moments: Moments,
        damp: float | None,
        *,
        is_residual: bool = False,
        first_damp: float = USUAL_DAMP,
    ) -> None:
        """A given `damp` is a share of the mean diagonal. Otherwise the search starts from
        `first_damp`. A residual projection's `Z` is the output wanted of it, and any other layer's
        is how far its input is from the original's."""
        self._is_residual, self._sample = is_residual, None
        self.damp = first_damp if damp is None else damp
        self._usual_share = _USUAL_SHARE if damp is None else 1.0
        if damp is None and moments.held and (seen := moments.hessian()).diagonal().any():
            held, other = moments.some_held()
            trial = _best_trial(seen, held, first_damp)
            solved, self.damp = trial.solved(), trial.damp
            del trial
            shrunk = held - self.damp * _damping_diagonal(seen) * solved
            self._sample = held, other, shrunk, product(solved, moments.cross.T)
        while moments.held:
            moments.add(*moments.held.pop())
        self.damped, self._cross = moments.hessian(), moments.cross
        diagonal = self.damped.diagonal()
        self.is_silent = not diagonal.any()
        scaled = (
            _damping_diagonal(self.damped) if damp is None else diagonal.double().mean().float()
        )
        self._ridge = (self.damp * scaled).nan_to_num(0).expand(len(diagonal))
        diagonal += self._ridge
        self.factoring = Factoring.of(self.damped)

    def output_errors(self, values: torch.Tensor, *others: torch.Tensor) -> list[float]:
        """The RMS of each other matrix's output, over that of `values`. Some rows stand for all."""
        rows = torch.cat([values, *others])
        squares = (product(rows, self.damped) - rows * self._ridge) * rows
        size, *errors = squares.reshape(1 + len(others), -1).sum(1, dtype=torch.float64).tolist()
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
