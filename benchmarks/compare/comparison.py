"""Whether the tree has become slower than earlier code."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.ratios import Ratio, paired, table

EARLIER = "earlier"
Seconds = dict[str, list[float]]

_SLIP = 1.25
# One process can be lucky in its pages for as long as it lives, so more rounds would not do.
_RETIMINGS = 3


class Trial(NamedTuple):
    case: str
    side: int
    slowed: str | None = None
    """A public function that the tree runs at half speed, to show that the case notices."""

    def __str__(self) -> str:
        return f"{self.case}, with {self.slowed} slowed" if self.slowed else self.case


@dataclass
class Comparison:
    goals: dict[str, float] = field(default_factory=dict)
    """The gain that each of some cases should show. A miss fails nothing."""
    timings: dict[Trial, list[Seconds]] = field(default_factory=dict)
    unrun: dict[Trial, str] = field(default_factory=dict)
    """Why the earlier code could not run each of these."""

    def _gain(self, trial: Trial, *timings: Seconds) -> Ratio:
        pairs = [pair for t in timings for pair in zip(t["nqk"], t[EARLIER], strict=False)]
        seconds = dict(zip(("nqk", EARLIER), zip(*pairs, strict=True), strict=True))
        return paired(str(trial), seconds, EARLIER, self.goals.get(trial.case), as_speedup=True)

    def _slowdowns(self, trial: Trial) -> list[float]:
        return [1 / self._gain(trial, timing).value for timing in self.timings[trial]]

    @property
    def slipped(self) -> list[Trial]:
        """Those that took over a quarter longer in every timing."""
        return [trial for trial in self.timings if min(self._slowdowns(trial)) > _SLIP]

    def retime(self, in_new_processes: Callable[[list[Trial]], list[Seconds]]) -> None:
        for _ in range(_RETIMINGS):
            if trials := self.slipped:
                for trial, seconds in zip(trials, in_new_processes(trials), strict=True):
                    self.timings[trial].append(seconds)

    @property
    def has_passed(self) -> bool:
        return bool(self.timings) and not self.slipped

    def lines(self) -> Iterator[str]:
        """A case's gain is the median over the rounds of all its timings."""
        if self.timings:
            yield from table([self._gain(trial, *each) for trial, each in self.timings.items()])
        for trial, reason in self.unrun.items():
            yield f"Not compared, since the earlier code cannot run it: {trial} ({reason})"
        slipped = self.slipped
        for trial in self.timings:
            if len(slowdowns := self._slowdowns(trial)) > 1:
                times = ", ".join(f"{slowdown:.2f}" for slowdown in slowdowns)
                verdict = "SLIPPED" if trial in slipped else "Noise"
                yield f"{verdict}: {trial} took {times} times as long"
        count = len(self.timings)
        yield f"Compared {count} of {count + len(self.unrun)} cases; {len(slipped)} slipped."
