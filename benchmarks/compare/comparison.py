"""Whether the tree has become slower than earlier code."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.ratios import Ratio, paired, table

EARLIER = "earlier"
Seconds = dict[str, list[float]]

_SLIP, _LARGE_SLIP = 1.25, 1.5
# One process can be lucky in its pages for as long as it lives, so more rounds would not do.
_TIMINGS = 4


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

    def _is_suspect(self, trial: Trial) -> bool:
        """It slipped in every timing so far, or by a large amount in all but one.

        After a single timing, one round with a large slip is enough for another look.
        """
        first, *later = self.timings[trial]
        slowdowns = sorted(self._slowdowns(trial))
        if slowdowns[0] > _SLIP:
            return True
        if later:
            return slowdowns[1] > _LARGE_SLIP
        rounds = zip(first["nqk"], first[EARLIER], strict=False)
        return any(now / before > _LARGE_SLIP for now, before in rounds)

    @property
    def slipped(self) -> list[Trial]:
        retimed = (trial for trial, each in self.timings.items() if len(each) == _TIMINGS)
        return list(filter(self._is_suspect, retimed))

    def retime(self, in_new_processes: Callable[[list[Trial]], list[Seconds]]) -> None:
        for _ in range(_TIMINGS - 1):
            if trials := list(filter(self._is_suspect, self.timings)):
                for trial, seconds in zip(trials, in_new_processes(trials), strict=True):
                    self.timings[trial].append(seconds)

    @property
    def has_passed(self) -> bool:
        return bool(self.timings) and not any(map(self._is_suspect, self.timings))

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
