"""Turns one run's measurements into ratios beside their goals."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from benchmarks.case import Case, MemoryCase


@dataclass
class Measurements:
    """By case name, and then by contender."""

    seconds: dict[str, dict[str, float]] = field(default_factory=dict)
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

    @property
    def verdict(self) -> str:
        if self.goal is None:
            return ""
        met = self.value >= self.goal if self.higher_is_better else self.value <= self.goal
        return "met" if met else "MISSED"


def ratios(run: Measurements, cases: list[Case], memory_cases: list[MemoryCase]) -> Iterator[Ratio]:
    for case in cases:
        for peer, ours, theirs in _pairs(run.seconds.get(case.name, {})):
            times = (1e3 * ours, 1e3 * theirs)
            if peer in case.faster:
                yield Ratio(case.name, f"{peer}/nqk", theirs / ours, case.faster[peer], True, times)
            else:
                goal = case.within.get(peer)
                yield Ratio(case.name, f"nqk/{peer}", ours / theirs, goal, False, times)
        for peer, ours, theirs in _pairs(run.errors.get(case.name, {})):
            goal = case.error_within if peer in case.within | case.faster else None
            yield Ratio(case.name, f"error nqk/{peer}", ours / theirs, goal)
    for row in memory_cases:
        if row.name in run.extra_memory:
            name = f"memory: {row.name}"
            yield Ratio(name, f"extra/{row.unit}", run.extra_memory[row.name], row.allowance)


def _pairs(figures: dict[str, float]) -> list[tuple[str, float, float]]:
    peers = [name for name in figures if name != "nqk" and "nqk" in figures]
    return [(peer, figures["nqk"], figures[peer]) for peer in peers]


def table(rows: list[Ratio]) -> Iterator[str]:
    layout = "{:37}{:28}{:>8}{:>9}{:>8}{:>9} {}"
    yield layout.format("Case", "Ratio", "nqk ms", "peer ms", "Value", "Goal", "").rstrip()
    for previous, row in zip([None, *rows], rows, strict=False):
        name = "" if previous and previous.case == row.case else row.case
        times = [f"{value:.2f}" for value in row.milliseconds] or ["", ""]
        goal = "" if row.goal is None else f"{'>=' if row.higher_is_better else '<='} {row.goal:g}"
        yield layout.format(name, row.of, *times, f"{row.value:.3f}", goal, row.verdict).rstrip()
    verdicts = [row.verdict for row in rows]
    yield f"{verdicts.count('met')} goals met, {verdicts.count('MISSED')} missed"
