"""Putting the sections between their marks in the pages."""

import re
from pathlib import Path

from benchmarks.publish.figures import Figures
from benchmarks.publish.sections import SECTIONS
from devtools import ROOT

PAGES = ROOT / "README.md", ROOT / "docs/performance.md"
PUBLISHED_RUNS, CHART = ROOT / "docs/performance.json", ROOT / "docs/performance.svg"

_SECTION = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(page: Path, figures: Figures) -> str:
    def section(marks: re.Match[str]) -> str:
        return f"{marks[1]}\n{SECTIONS[marks[2]](figures)}\n\n{marks[3]}"

    return _SECTION.sub(section, page.read_text(encoding="utf-8"))
