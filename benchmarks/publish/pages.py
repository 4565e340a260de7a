"""Stored results, and the sections of the pages that are made from them.

A page marks a section with `<!-- generated: RESULTS.SECTION -->` and `<!-- end -->`. The results
are in docs/figures/RESULTS.json, and their chart, if they have one, is beside them.
"""

import json
import re
import textwrap
from abc import ABC, abstractmethod
from argparse import ArgumentParser
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from devtools import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FOLDER = ROOT / "docs/figures"
SECTION = re.compile(
    r"(?P<mark><!-- generated: (?P<results>\w+)\.(?P<name>\w+) -->)(?P<text>.*?)<!-- end -->",
    re.DOTALL,
)

Stored = TypeVar("Stored")
Row = TypeVar("Row")


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]])


def paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False)


def settings(rows: Iterable[Any]) -> str:
    return "; ".join(dict.fromkeys(row.setting for row in rows))


@dataclass(frozen=True)
class Results(ABC, Generic[Stored]):
    name: str
    sections: Mapping[str, Callable[[Stored], str]]
    draw: Callable[[Stored, Path], None] | None = None

    @property
    def path(self) -> Path:
        return FOLDER / f"{self.name}.json"

    @property
    def chart(self) -> Path:
        return self.path.with_suffix(".svg")

    @abstractmethod
    def stored(self) -> Stored: ...

    def filled(self, text: str, stored: Stored) -> str:
        """A page's text, with these results' sections made again and all others as they are."""

        def fill(found: re.Match[str]) -> str:
            if found["results"] != self.name:
                return found[0]
            return f"{found['mark']}\n\n{self.sections[found['name']](stored)}\n\n<!-- end -->"

        return SECTION.sub(fill, text)

    def refresh(self) -> None:
        stored = self.stored()
        for page in PAGES:
            if (filled := self.filled(text := page.read_text(encoding="utf-8"), stored)) != text:
                page.write_text(filled, encoding="utf-8")
        if self.draw:
            self.draw(stored, self.chart)


@dataclass(frozen=True, kw_only=True)
class Rows(Results[Sequence[Row]]):
    """Results that are a list of dataclasses. A new row replaces the stored one with its `key`."""

    row: type[Row]
    key: Callable[[Row], Hashable]

    def stored(self) -> list[Row]:
        return [self.row(**fields) for fields in json.loads(self.path.read_bytes())]

    def publish(self, rows: Iterable[Row]) -> None:
        earlier = self.stored() if self.path.exists() else []
        latest = list({self.key(row): row for row in (*earlier, *rows)}.values())
        self.path.write_text(json.dumps(latest, default=asdict, indent=1) + "\n", encoding="utf-8")
        self.refresh()

    def report(self, rows: Sequence[Row], publishes: bool) -> None:
        """Prints the sections of these rows alone, and publishes the rows if asked to."""
        print(*filter(None, (section(rows) for section in self.sections.values())), sep="\n\n")
        if publishes:
            self.publish(rows)


def add_publish_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--publish", action="store_true", help="write the results into the manual")
