"""Turns one run's measurements into ratios beside their goals."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from benchmarks.case import Case, MemoryCase


@dataclass
class Measurements:
    """By case name, and then by contender."""

    seconds: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """One time for each round that the contender played, from the first."""
    errors: dict[str, dict[str, float]] = field(default_factory=dict)
    extra_memory: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Ratio:
    case: str
    of: str
    value: float
    goal: float | None
    higher_is_better: bool = False
    milliseconds: tuple[float, ...] = ()
    spread: tuple[float, ...] = ()
    """The quartiles of the rounds' ratios, if there were several."""

    @property
    def verdict(self) -> str:
        if self.goal is None:
            return ""
        met = self.value >= self.goal if self.higher_is_better else self.value <= self.goal
        return "met" if met else "MISSED"


def paired(
    case: str,
    seconds: dict[str, list[float]],
    peer: str,
    goal: float | None = None,
    as_speedup: bool = False,
) -> Ratio:
    """nqk's time over the peer's, or the reverse: the median of the rounds that both played."""
    over, under = (peer, "nqk") if as_speedup else ("nqk", peer)
    each = [a / b for a, b in zip(seconds[over], seconds[under], strict=False)]
    spread = statistics.quantiles(each, method="inclusive")[::2] if len(each) > 1 else ()
    times = tuple(1e3 * statistics.median(seconds[name]) for name in ("nqk", peer))
    value = statistics.median(each)
    return Ratio(case, f"{over}/{under}", value, goal, as_speedup, times, tuple(spread))


def ratios(run: Measurements, cases: list[Case], memory_cases: list[MemoryCase]) -> Iterator[Ratio]:
    for case in cases:
        goals = case.within | case.faster
        seconds, errors = run.seconds.get(case.name, {}), run.errors.get(case.name, {})
        for peer in _peers(seconds):
            yield paired(case.name, seconds, peer, goals.get(peer), peer in case.faster)
        for peer in _peers(errors):
            goal = case.error_within if peer in goals else None
            yield Ratio(case.name, f"error nqk/{peer}", errors["nqk"] / errors[peer], goal)
    for row in memory_cases:
        if row.name in run.extra_memory:
            name = f"memory: {row.name}"
            yield Ratio(name, f"extra/{row.unit}", run.extra_memory[row.name], row.allowance)


def _peers(figures: dict) -> list[str]:
    return [name for name in figures if name != "nqk"]


def table(rows: list[Ratio]) -> Iterator[str]:
    case, of = (2 + max(len(getattr(row, part)) for row in rows) for part in ("case", "of"))
    layout = f"{{:{case}}}{{:{of}}}{{:>9}}{{:>9}}{{:>9}}{{:>16}}{{:>9}} {{}}"
    heads = "Case", "Ratio", "nqk ms", "peer ms", "Median", "Middle half", "Goal", ""
    yield layout.format(*heads).rstrip()
    for previous, row in zip([None, *rows], rows, strict=False):
        name = "" if previous and previous.case == row.case else row.case
        times = [f"{value:.2f}" for value in row.milliseconds] or ["", ""]
        figures = f"{row.value:.3f}", " to ".join(f"{value:.2f}" for value in row.spread)
        goal = "" if row.goal is None else f"{'>=' if row.higher_is_better else '<='} {row.goal:g}"
        yield layout.format(name, row.of, *times, *figures, goal, row.verdict).rstrip()
    if any(verdicts := [row.verdict for row in rows]):
        yield f"{verdicts.count('met')} goals met, {verdicts.count('MISSED')} missed"
