"""Chooses one of each tensor's candidates: those with the least predicted KL that fit a budget."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from nqk._errors import OptionError, keyword
from nqk._model.container import MixedContainer
from nqk._model.plan import Plan, Step
from nqk._model.request import Budget
from nqk._pipeline.knapsack import pick
from nqk._pipeline.measurements import Measurements

Candidates = Sequence[Sequence[Step]]

_LEAST_FILL = 0.99
_COST_OF_A_REFUSAL = 1e6  # A type that cannot hold the weights is a last resort.


def _weights(plan: Plan) -> int:
    return sum(step.tensor.size for step in plan.steps)


def _used_and_limit(plan: Plan, budget: Budget) -> tuple[int, int]:
    """The bytes used and allowed. As in llama.cpp, bits per weight leave out the metadata."""
    if budget.size is not None:
        return plan.blueprint.nbytes, budget.size
    return plan.blueprint.tensor_bytes, int((budget.bits or 0) * _weights(plan) / 8)


def _excess(plan: Plan, budget: Budget) -> int:
    used, limit = _used_and_limit(plan, budget)
    return used - limit


def check_budget(container: MixedContainer, candidates: Candidates, smallest: Plan) -> None:
    if (budget := container.request.budget) and _excess(smallest, budget) > 0:
        bits = math.ceil(800 * smallest.blueprint.tensor_bytes / _weights(smallest)) / 100
        raise OptionError(
            f"{keyword('size' if budget.size else 'bits')} is too small: the smallest file has"
            f" {smallest.blueprint.nbytes:,} bytes, or {bits:g} bits a weight, so ask for more"
            + container.advice_for_less(candidates)
        )


def choose(
    container: MixedContainer,
    candidates: Candidates,
    smallest: Plan,
    measure: Callable[[], Measurements],
) -> Plan:
    """Returns the best plan within the budget. With no budget, `smallest` is the only plan."""
    if not (budget := container.request.budget):
        return smallest
    choices = {own[0].tensor.name: own for own in candidates if own[1:]}
    stored = {name: list(map(container.stored_as, own)) for name, own in choices.items()}
    least, limit = sum(own[0][1] for own in stored.values()), _used_and_limit(smallest, budget)[1]
    most = least - _excess(smallest, budget)
    if sum(own[-1][1] for own in stored.values()) <= most:
        largest = container.lay_out([own[-1] for own in candidates])
        if _excess(largest, budget) <= 0:
            return _noted(
                largest, budget, "Every tensor fits in the largest type that it may have."
            )
    measured = measure()
    items = [
        [(size, min(measured.costs[name][kind], _COST_OF_A_REFUSAL)) for kind, size in own]
        for name, own in stored.items()
    ]
    while True:
        numbers = pick(items, most, most - int(limit * (1 - _LEAST_FILL)))
        picked = dict(zip(choices, numbers, strict=True))
        plan = container.lay_out([own[picked.get(own[0].tensor.name, 0)] for own in candidates])
        if (excess := _excess(plan, budget)) <= 0:
            advice = container.advice_for_better() if measured.basis == "weights" else ""
            how = f"Types were chosen by {measured.describe()}. {advice}"
            return _noted(plan, budget, how.rstrip())
        most = max(most - excess, least)  # for more shards' headers


def _noted(plan: Plan, budget: Budget, how: str) -> Plan:
    used, limit = _used_and_limit(plan, budget)
    bits = 8 * plan.blueprint.tensor_bytes / _weights(plan)
    note = f"{bits:.2f} bits a weight fill {used / limit:.1%} of the budget. {how}"
    if used < _LEAST_FILL * limit:
        note += " No fuller mix of the allowed types is as good."
    return replace(plan, notes=[*plan.notes, note])
