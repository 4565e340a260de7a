"""A saved run's figures, looked up by case and peer."""

from dataclasses import dataclass

from benchmarks.cases import CASES, MEMORY_CASES
from benchmarks.ratios import Ratio, ratios
from benchmarks.saved import SavedRun


@dataclass(frozen=True)
class Figure:
    value: float
    goal: float | None = None
    is_missed: bool = False

    def inverted(self) -> "Figure":
        return Figure(1 / self.value, self.goal and 1 / self.goal, self.is_missed)

    @property
    def text(self) -> str:
        return f"{self.value:.{0 if self.value >= 100 else 1 if self.value >= 10 else 2}f}"


def _figure(row: Ratio) -> Figure:
    return Figure(row.value, row.goal, row.verdict == "MISSED")


class Figures:
    def __init__(self, run: SavedRun) -> None:
        timed = run.measurements.seconds
        absent = [c.name for c in CASES if set(timed.get(c.name, ())) != set(c.work.contenders)]
        absent += [c.name for c in MEMORY_CASES if c.name not in run.measurements.extra_memory]
        if absent or run.side:
            flaw = f"lacks {absent[0]!r}" if absent else f"was made with --side={run.side}"
            raise ValueError(f"only a whole run can be published, and this one {flaw}")
        self.run = run
        self.rows = list(ratios(run.measurements, CASES, MEMORY_CASES))
        self._rows = {(row.case, row.of): row for row in self.rows}

    def milliseconds(self, case: str) -> Figure:
        return Figure(1e3 * self.run.measurements.seconds[case]["nqk"])

    def share(self, case: str, peer: str) -> Figure | None:
        """nqk's time over the peer's, if that peer ran."""
        if row := self._rows.get((case, f"{peer}/nqk")):
            return _figure(row).inverted()
        row = self._rows.get((case, f"nqk/{peer}"))
        return row and _figure(row)

    def speedup(self, case: str, peer: str) -> Figure | None:
        share = self.share(case, peer)
        return share and share.inverted()

    def least_speedup(self, case: str) -> float:
        """Over the fastest peer that does the same work."""
        seconds = self.run.measurements.seconds[case]
        peers = (name for name in seconds if name != "nqk" and not name.endswith("copy"))
        return min(seconds[name] for name in peers) / seconds["nqk"]

    def error(self, case: str, peer: str) -> Figure | None:
        row = self._rows.get((case, f"error nqk/{peer}"))
        return row and _figure(row)
