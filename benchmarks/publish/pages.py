"""Putting the sections between their marks in the pages."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from benchmarks.publish.figures import Figures
from benchmarks.publish.sections import SECTIONS
from devtools import ROOT

PAGE = ROOT / "docs/performance.md"
PUBLISHED_RUNS, CHART = ROOT / "docs/performance.json", ROOT / "docs/performance.svg"

_SECTION = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]])


def with_sections(page: Path, section: Callable[[str], str]) -> str:
    text = page.read_text(encoding="utf-8")
    return _SECTION.sub(lambda marks: f"{marks[1]}\n{section(marks[2])}\n\n{marks[3]}", text)


def filled(figures: Figures) -> str:
    return with_sections(PAGE, lambda name: SECTIONS[name](figures))
