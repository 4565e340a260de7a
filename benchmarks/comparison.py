"""Whether a run's ratios have slipped since a saved run. Times themselves drift."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.case import Case
from benchmarks.ratios import Measurements, Ratio, ratios

_SLIP = 1.2
_TIMINGS = 4  # Noise alone moves some of so many ratios by a fifth, but not every time.


class Comparison(NamedTuple):
    lines: list[str]
    has_passed: bool


def _timed(seconds: dict[str, dict[str, float]], cases: list[Case]) -> dict[tuple[str, str], Ratio]:
    return {(row.case, row.of): row for row in ratios(Measurements(seconds), cases, [])}


def _has_slipped(old: Ratio, new: Ratio) -> bool:
    return (old.value / new.value if new.higher_is_better else new.value / old.value) > _SLIP


def compare(
    before: Measurements, after: Measurements, cases: list[Case], time: Callable[[Case, str], float]
) -> Comparison:
    """A ratio has slipped if it is over a fifth worse each time that `time` takes it again."""
    saved, found = _timed(before.seconds, cases), _timed(after.seconds, cases)
    common = [key for key in found if key in saved]
    slipped = [key for key in common if _has_slipped(saved[key], found[key])]
    for _ in range(_TIMINGS - 1):
        names = {name for name, _ in slipped}
        again = {
            case.name: {name: time(case, name) for name in after.seconds[case.name]}
            for case in cases
            if case.name in names
        }
        found |= _timed(again, cases)
        slipped = [key for key in slipped if _has_slipped(saved[key], found[key])]
    lines = [
        f"{key[0]}: {key[1]} slipped from {saved[key].value:.3g} to {found[key].value:.3g}"
        for key in slipped
    ]
    lines.append(f"Compared {len(common)} of {len(saved)} saved ratios; {len(slipped)} slipped.")
    return Comparison(lines, has_passed=bool(common) and not slipped)
