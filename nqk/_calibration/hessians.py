"""What a layer reads: its Hessian, and how far that can be trusted.

Some tokens are held out at first. The damping and the share of the refit are those that serve them
best, and they then join the rest.
"""

from functools import cached_property
from typing import NamedTuple

import torch

import nqk
from nqk._api.factor import Factoring

_STRIP = 192
_MOST_TRIED_TOKENS = 1024
_USUAL_DAMP, _DAMP_STEP, _MOST_STEPS = 0.2, 3, 4
_USUAL_SHARE = 0.5
_LARGEST_TOKEN = 3  # times the median token's norm
_DAMP_GROWTH, _TRIES = 10, 4


def outlier_token_weights(*arrays: torch.Tensor) -> torch.Tensor:
    """A factor for each token, so that a few huge ones, such as the first, do not rule the sums."""
    factors = torch.ones(len(arrays[0]), 1)
    for norms in (values.norm(dim=1, keepdim=True) for values in arrays):
        if (limit := _LARGEST_TOKEN * norms.median()) > 0:
            factors = factors.minimum(limit / norms)
    return factors


class Moments:
    """`Y'Y` for a layer's quantized input `Y`, and `Z'Y` for other values `Z` of those tokens."""

    def __init__(self, columns: int, other_columns: int) -> None:
        self._lower = torch.zeros(columns, columns, dtype=torch.float32)
        self.cross = torch.zeros(other_columns, columns, dtype=torch.float32)
        self.held: list[tuple[torch.Tensor, torch.Tensor]] = []

    def add(self, inputs: torch.Tensor, other: torch.Tensor, *, is_held_out: bool = False) -> None:
        if is_held_out:
            self.held += [(inputs, other)] if len(inputs) else []
            return
        # Strips that stop at the diagonal take about half the work of the whole product.
        for top in range(0, len(self._lower), _STRIP):
            end = top + _STRIP
            self._lower[top:end, :end].addmm_(inputs[:, top:end].T, inputs[:, :end])
        self.cross.addmm_(other.T, inputs)

    def some_held(self) -> tuple[torch.Tensor, torch.Tensor]:
        step = -(-sum(len(inputs) for inputs, _ in self.held) // _MOST_TRIED_TOKENS)
        inputs, other = (torch.cat([pair[n][::step] for pair in self.held]) for n in range(2))
        return inputs, other

    def hessian(self) -> torch.Tensor:
        """Mirrored in place, since a wide layer's takes most of a gigabyte."""
        lower = self._lower.tril_()
        for top in range(0, len(lower), _STRIP):
            end = top + _STRIP
            lower[top:end, top:] += lower[top:, top:end].tril(-1).T
        return lower


def _prior(hessian: torch.Tensor) -> torch.Tensor:
    """What damping adds a share of. A column that the text hardly stirred still counts."""
    diagonal = hessian.diagonal()
    typical = diagonal[diagonal > 0].sqrt().mean().square()
    return (diagonal + typical) / 2


class _Trial(NamedTuple):
    """A damping, tried on held-out tokens. Columns go by rising diagonal, the reverse of GPTQ's."""

    damp: float
    order: torch.Tensor
    factor: torch.Tensor
    whitened: torch.Tensor
    costs: torch.Tensor
    """Of a rounding error in each column, once GPTQ has made up for it."""

    @classmethod
    def of(cls, hessian: torch.Tensor, held: torch.Tensor, damp: float) -> "_Trial":
        order = hessian.diagonal().argsort(stable=True)
        damped = hessian[order[:, None], order]
        damped.diagonal().add_(damp * _prior(hessian)[order])
        factor, failure = torch.linalg.cholesky_ex(damped)
        whitened = torch.linalg.solve_triangular(factor, held.T[order], upper=False)
        costs = whitened.square().sum(1) * factor.diagonal().square()
        return cls(damp, order, factor, whitened, costs + (torch.inf if failure else 0))

    def solved(self) -> torch.Tensor:
        """The damped Hessian's inverse times each held-out token, as columns."""
        solved = torch.linalg.solve_triangular(self.factor.T, self.whitened, upper=True)
        return solved[self.order.argsort()]


def _best_trial(hessian: torch.Tensor, held: torch.Tensor) -> _Trial:
    """The cost has one valley, so this walks downhill from the usual damping."""
    best = _Trial.of(hessian, held, _USUAL_DAMP)
    for step in (_DAMP_STEP, 1 / _DAMP_STEP):
        for _ in range(_MOST_STEPS):
            trial = _Trial.of(hessian, held, best.damp * step)
            if not trial.costs.sum() < best.costs.sum():
                break
            best = trial
        del trial
        if best.damp != _USUAL_DAMP:
            break
    return best


def surviving_shares(inputs: torch.Tensor, is_held: torch.Tensor) -> torch.Tensor:
    """For each column, how much of a rounding error's cost is left after GPTQ."""
    hessian, held = (seen := inputs[~is_held]).T @ seen, inputs[is_held]
    if not (hessian.any() and held.any()):
        return torch.ones(inputs.shape[1])
    trial = _Trial.of(hessian, held, _USUAL_DAMP / (1 if len(seen) < 2 * len(hessian) else 10))
    plain = held.square().sum(0)
    floor = plain.median() / 100
    shares = (trial.costs[trial.order.argsort()] + floor) / (plain + floor)
    return shares.nan_to_num(1).clamp(max=2)


class LayerInput:
    """The damped Hessian of what some layers read. They share its factors."""

    def __init__(self, moments: Moments, damp: float | None, *, is_residual: bool = False) -> None:
        """A given `damp` is a share of the mean diagonal. A writer's `Z` is the output wanted of
        it, and any other layer's is how far its input is from the original's."""
        self._is_residual, self._held = is_residual, None
        self.damp = _USUAL_DAMP if damp is None else damp
        self._is_damp_given = damp is not None
        if damp is None and moments.held and (seen := moments.hessian()).any():
            held, other = moments.some_held()
            trial = _best_trial(seen, held)
            solved, self.damp = trial.solved(), trial.damp
            echo = held.T - self.damp * _prior(seen)[:, None] * solved
            self._held = held.T, other.T, echo, moments.cross @ solved
            del trial
        while moments.held:
            moments.add(*moments.held.pop())
        self.damped, self._cross = moments.hessian(), moments.cross
        if not (self.damped.isfinite().all() and self._cross.isfinite().all()):
            raise nqk.QuantizationError("the model's activations overflow float32")
        self.is_silent = not self.damped.diagonal().any()
        self._ridge = torch.zeros(len(self.damped))
        self._factor = torch.empty(0) if self.is_silent else self._damp_until_definite()
        self.was_raised = self._is_damp_given and self.damp != damp

    def _damp_until_definite(self) -> torch.Tensor:
        diagonal = self.damped.diagonal().clone()
        prior = diagonal.double().mean().float() if self._is_damp_given else _prior(self.damped)
        for _ in range(_TRIES):
            self._ridge[...] = self.damp * prior
            self.damped.diagonal().copy_(diagonal + self._ridge)
            factor, failure = torch.linalg.cholesky_ex(self.damped)
            if not failure:
                return factor
            self.damp = max(self.damp * _DAMP_GROWTH, 1e-3)
        raise nqk.QuantizationError(
            "the Hessian is not positive definite, even with raised damping"
        )

    @cached_property
    def factoring(self) -> Factoring:
        return Factoring.of(self.damped)

    def times(self, matrix: torch.Tensor) -> torch.Tensor:
        """`matrix` times the Hessian without its damping."""
        return matrix @ self.damped - matrix * self._ridge

    def refitted(self, matrix: torch.Tensor) -> tuple[torch.Tensor, float]:
        """`W + share * E'Y H^-1`, which undoes some of the error `E` so far, and that share."""
        if not (len(self._cross) and (share := self._share(matrix))):
            return matrix, 0.0
        cross = self._cross - self.times(matrix) if self._is_residual else matrix @ self._cross
        change = torch.cholesky_solve(cross.T, self._factor).T
        if self._is_residual:  # The widest input has one reader, and its factor is a gigabyte.
            del self._factor
        return matrix + share * change, share

    def _share(self, matrix: torch.Tensor) -> float:
        if self._held is None:
            return 1.0 if self._is_damp_given else _USUAL_SHARE
        held, other, echo, foretold = self._held
        if self._is_residual:
            error, undone = other - matrix @ held, foretold - matrix @ echo
        else:
            error, undone = matrix @ other, matrix @ foretold
        return float(((error * undone).sum() / undone.square().sum()).nan_to_num(0).clamp(0, 1))
