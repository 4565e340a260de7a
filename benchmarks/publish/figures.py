"""The figures of several whole runs, looked up by case and peer."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from benchmarks.cases import CASES, MEMORY_CASES
from benchmarks.ratios import paired
from benchmarks.saved import SavedRun

_FEWEST_RUNS = 3


@dataclass(frozen=True)
class Figure:
    """The median of the runs, and their range."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float]) -> "Figure":
        each = list(values)
        return cls(statistics.median(each), min(each), max(each))

    def _written(self, number: float) -> str:
        return f"{number:,.{0 if self.value >= 100 else 1 if self.value >= 10 else 2}f}"

    @property
    def median(self) -> str:
        return self._written(self.value)

    @property
    def range(self) -> str:
        return f"{self._written(self.low)} to {self._written(self.high)}"


def _flaw(run: SavedRun) -> str | None:
    timed = run.measurements.seconds
    absent = [c.name for c in CASES if set(timed.get(c.name, ())) != set(c.work.contenders)]
    absent += [c.name for c in MEMORY_CASES if c.name not in run.measurements.extra_memory]
    if run.setting.side:
        return f"was made with --side={run.setting.side}"
    return f"lacks {absent[0]!r}" if absent else None


def _publishable(runs: list[SavedRun]) -> list[SavedRun]:
    """Every whole run of the same code and setting as the last, so that none is picked."""
    if not (whole := [run for run in runs if not _flaw(run)]):
        reason = f"the last one {_flaw(runs[-1])}" if runs else "none is saved"
        raise ValueError(f"only whole runs of `make bench` can be published, and {reason}")
    if len(alike := [run for run in whole if run.repeats(whole[-1])]) < _FEWEST_RUNS:
        raise ValueError(
            f"publishing needs {_FEWEST_RUNS} whole runs of the same code and setting,"
            f" and found {len(alike)}; run `make bench` again"
        )
    return alike


class Figures:
    def __init__(self, runs: list[SavedRun]) -> None:
        self.runs = _publishable(runs)
        self.setting, self.versions = self.runs[0].setting, self.runs[0].versions
        self._measured = [run.measurements for run in self.runs]

    def time(self, case: str, unit: float = 1e-3) -> Figure:
        return Figure.of(statistics.median(m.seconds[case]["nqk"]) / unit for m in self._measured)

    def _ratio(self, case: str, peer: str, as_speedup: bool) -> Figure | None:
        if peer not in self._measured[0].seconds.get(case, ()):
            return None
        each = (paired(case, m.seconds[case], peer, None, as_speedup) for m in self._measured)
        return Figure.of(ratio.value for ratio in each)

    def share(self, case: str, peer: str) -> Figure | None:
        """nqk's time over the peer's, if that peer ran."""
        return self._ratio(case, peer, as_speedup=False)

    def speedup(self, case: str, peer: str) -> Figure | None:
        return self._ratio(case, peer, as_speedup=True)

    def least_speedup(self, case: str) -> Figure:
        """Over the fastest peer that does the same work."""
        names = self._measured[0].seconds[case]
        peers = (name for name in names if name != "nqk" and not name.endswith("copy"))
        return min((self.speedup(case, peer) for peer in peers), key=lambda figure: figure.value)

    def error(self, case: str, peer: str) -> float:
        return statistics.median(
            m.errors[case]["nqk"] / m.errors[case][peer] for m in self._measured
        )

    def extra_memory(self, case: str) -> Figure:
        """In percent."""
        return Figure.of(100 * m.extra_memory[case] for m in self._measured)
