"""Picks one option for each item, for the least total cost within a size."""

from collections.abc import Sequence

import numpy as np

Options = Sequence[tuple[int, float]]
"""The size and cost of each of an item's options. The first is the smallest."""

_UNITS_FOR_AN_ITEM, _FEWEST_UNITS, _LARGEST_TABLE = 64, 1 << 14, 1 << 26
_MOST_TRIES = 400
_PRICE_OF_FILLING = 1.2  # times the least cost


def pick(items: Sequence[Options], most: int, least: int) -> list[int]:
    """Each item's option. Their sizes add up to `most` at most, and to `least` if that is cheap.

    It is not where one large item could grow only by starving all the rest.
    """
    base = sum(options[0][0] for options in items)
    units = min(max(_UNITS_FOR_AN_ITEM * len(items), _FEWEST_UNITS), _LARGEST_TABLE // len(items))
    unit = max((most - base) / units, 1)
    steps = [[round((size - options[0][0]) / unit) for size, _ in options] for options in items]
    costs, choices = _least_costs(items, steps, int((most - base) / unit) + 1)
    # Sizes were rounded to units, so each total is checked in bytes.
    reached = np.flatnonzero(np.isfinite(costs))

    def best_of(totals: np.ndarray, smallest: int) -> list[int] | None:
        by_cost = totals[np.argsort(costs[totals], kind="stable")]
        for total in by_cost[:: len(by_cost) // _MOST_TRIES + 1]:
            if _size(items, picks := _traced_back(choices, steps, int(total))) <= most:
                picks = _topped_up(items, picks, most)
                if _size(items, picks) >= smallest:
                    return picks
        return None

    best = best_of(reached, 0) or _topped_up(items, [0] * len(items), most)
    if _size(items, best) >= least:
        return best
    filled = best_of(reached[base + reached * unit >= least], least) or best
    return filled if _cost(items, filled) <= _PRICE_OF_FILLING * _cost(items, best) else best


def _size(items: Sequence[Options], picks: Sequence[int]) -> int:
    return sum(options[pick][0] for options, pick in zip(items, picks, strict=True))


def _cost(items: Sequence[Options], picks: Sequence[int]) -> float:
    return sum(options[pick][1] for options, pick in zip(items, picks, strict=True))


def _least_costs(
    items: Sequence[Options], steps: Sequence[Sequence[int]], totals: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each exact total of units, the least cost, and each item's choice on the way to it."""
    costs, choices = np.full(totals, np.inf), np.zeros((len(items), totals), np.uint8)
    costs[0] = 0
    for options, own_steps, chosen in zip(items, steps, choices, strict=True):
        before, costs = costs, np.full(totals, np.inf)
        for number, ((_, cost), step) in enumerate(zip(options, own_steps, strict=True)):
            if step < totals:
                wins = (tried := before[: totals - step] + cost) < costs[step:]
                np.copyto(costs[step:], tried, where=wins)
                np.copyto(chosen[step:], number, where=wins, casting="unsafe")
    return costs, choices


def _traced_back(choices: np.ndarray, steps: Sequence[Sequence[int]], total: int) -> list[int]:
    picks = []
    for chosen, own_steps in zip(choices[::-1], steps[::-1], strict=True):
        picks.append(int(chosen[total]))
        total -= own_steps[picks[-1]]
    return picks[::-1]


def _topped_up(items: Sequence[Options], picks: list[int], most: int) -> list[int]:
    """Spends what is left, each time where it saves most."""
    while True:
        left = most - _size(items, picks)
        saving, item, number = max(
            (options[pick][1] - cost, item, number)
            for item, (options, pick) in enumerate(zip(items, picks, strict=True))
            for number, (size, cost) in enumerate(options)
            if number == pick or 0 <= size - options[pick][0] <= left
        )
        if saving <= 0:
            return picks
        picks[item] = number
