"""The results of `benchmarks.quantize_gguf`, and the manual's table that is made from them."""

import json
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from benchmarks.publish.pages import table, with_sections
from devtools import ROOT

PAGE, PUBLISHED = ROOT / "docs/gguf.md", ROOT / "docs/gguf.json"


@dataclass(frozen=True)
class Row:
    """`seconds` and `private_bytes` are by the program: nqk, and llama-quantize if it ran."""

    model: str
    format: str
    setting: str
    seconds: dict[str, float]
    private_bytes: dict[str, int]
    kernel_ratio: float | None = None
    """ggml's time over nqk's, for the encoders alone, in the file's mix of types."""

    @property
    def ratio(self) -> float:
        return self.seconds["llama-quantize"] / self.seconds["nqk"]


def _cells(row: Row) -> list[str]:
    costs = (f"{s:.1f} s, {row.private_bytes[who] / 1e6:.0f} MB" for who, s in row.seconds.items())
    return [row.model, row.format, *costs, f"{row.ratio:.1f}", f"{row.kernel_ratio:.1f}"]


def section(rows: Sequence[Row]) -> str:
    heads = "Model", "Preset", "nqk", "llama-quantize", "Times faster", "The kernels alone"
    compared = [row for row in rows if row.kernel_ratio]
    sentences = [f"On {'; '.join(dict.fromkeys(row.setting for row in compared))}."]
    sentences += [
        f"On {row.model} to `{row.format}`, nqk peaks at {row.private_bytes['nqk'] / 1e6:.0f} MB."
        for row in rows
        if not row.kernel_ratio
    ]
    text = textwrap.fill(" ".join(sentences), 100, break_on_hyphens=False)
    return f"{table(heads, map(_cells, compared))}\n\n{text}"


def published() -> list[Row]:
    return [Row(**row) for row in json.loads(PUBLISHED.read_text(encoding="utf-8"))]


def filled_page(rows: Sequence[Row]) -> str:
    return with_sections(PAGE, lambda _: section(rows))


def publish(new: Row) -> None:
    """Puts the row into the manual, in place of any of the same model and preset."""
    rows = list({(row.model, row.format): row for row in [*published(), new]}.values())
    PUBLISHED.write_text(json.dumps(rows, default=asdict, indent=1) + "\n", encoding="utf-8")
    PAGE.write_text(filled_page(rows), encoding="utf-8")
