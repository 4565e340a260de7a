"""The published run of the sweep: each shape's cost for a weight, over its usual case's."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from benchmarks.ratios import Ratio
from devtools import ROOT

PUBLISHED = ROOT / "docs/shapes.json"


class Sweep(NamedTuple):
    setting: str
    costs: dict[str, float]


def published() -> Sweep:
    return Sweep(**json.loads(PUBLISHED.read_text(encoding="utf-8")))


def save(setting: str, rows: Iterable[Ratio]) -> None:
    costs = {row.case: round(row.value, 2) for row in rows if row.of == "nqk/usual"}
    text = json.dumps(Sweep(setting, costs)._asdict(), indent=1)
    PUBLISHED.write_text(f"{text}\n", encoding="utf-8")
