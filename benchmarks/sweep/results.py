"""The published run of the sweep: each shape's cost for a weight, over its usual case's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from benchmarks.publish.pages import Rows, paragraph, table
from benchmarks.ratios import Ratio


@dataclass(frozen=True)
class Sweep:
    setting: str
    costs: dict[str, float]


def _slowest(sweeps: Sequence[Sweep]) -> str:
    [sweep] = sweeps
    costs = sweep.costs
    slow = sorted((case for case in costs if costs[case] > 4), key=costs.__getitem__, reverse=True)
    text = paragraph(
        f"In one run on {sweep.setting}, {len(costs) - len(slow)} of the {len(costs)} shapes cost"
        " at most four times their function's usual case for each weight."
    )
    rows = [(case, f"{costs[case]:.1f}") for case in slow]
    heads = "The other shapes", "Times the usual cost"
    return f"{text}\n\n{table(heads, rows)}" if rows else text


RESULTS = Rows("shapes", {"slowest": _slowest}, row=Sweep, key=lambda _: "the only one")


def publish(setting: str, rows: Iterable[Ratio]) -> None:
    costs = {row.case: round(row.value, 2) for row in rows if row.of == "nqk/usual"}
    RESULTS.publish([Sweep(setting, costs)])
