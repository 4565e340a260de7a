"""The results, and the manual's tables and chart that are made from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from benchmarks.publish.pages import Rows, settings, table

_CHARTED_MODEL = "GPT-2"
_LABELS = {
    "imatrix": "`--imatrix`",
    "calibrate": "`--calibrate`",
    "own": "`--calibrate`, on its own text",
    "size": "`--size --calibrate`",
    "size-own": "`--size --calibrate`, on its own text",
    "size-imatrix": "`--size --imatrix`",
    "size-alone": "`--size`, with no matrix on either side",
}


@dataclass(frozen=True)
class Row:
    model: str
    preset: str
    way: str
    setting: str
    """The CPU, the threads, and llama.cpp's commit."""
    tokens: int
    seconds: float
    matrix_seconds: float | None
    peak_bytes: int
    peer_bytes: int
    our_bytes: int
    peer: dict[str, float]
    """The KL divergence on each text."""
    ours: dict[str, float]

    def key(self) -> tuple[str, str, str]:
        return self.model, self.preset, self.way

    @property
    def label(self) -> str:
        return _LABELS.get(self.way) or f"AutoRound, `--iters {self.way.rpartition('-')[2]}`"


def quality_table(rows: Sequence[Row]) -> str:
    def cells(row: Row) -> list[str]:
        ratios = [row.ours[text] / row.peer[text] for text in rows[0].peer]
        size, baseline = f"{row.our_bytes / row.peer_bytes:.1%}", f"{mean(row.peer.values()):.3f}"
        figures = (f"{ratio:.2f}" for ratio in (*ratios, max(ratios)))
        return [row.model, row.preset, baseline, row.label, size, *figures]

    heads = "Model", "Baseline", "Its mean KL", "Run", "Size"
    return table([*heads, *map(str.capitalize, rows[0].peer), "Worst"], map(cells, rows))


def time_table(rows: Sequence[Row]) -> str:
    def cells(row: Row) -> list[str]:
        matrix = row.matrix_seconds
        beside = (f"{matrix:,.0f}", f"{row.seconds / matrix:.1f}") if matrix else ("", "")
        facts = row.model, f"{row.tokens:,}", row.preset, row.label
        return [*facts, f"{row.seconds:,.0f}", *beside, f"{row.peak_bytes / 1e9:.1f}"]

    heads = "Model", "Tokens", "Preset", "Run", "Seconds", "`llama-imatrix`", "Ratio", "Peak GB"
    return f"{table(heads, map(cells, rows))}\n\nOn {settings(rows)}."


def headline(rows: Sequence[Row]) -> str:
    def cells(row: Row) -> list[str]:
        divergences = (f"{mean(each.values()):.3f}" for each in (row.peer, row.ours))
        worst = max(row.ours[text] / row.peer[text] for text in row.peer)
        size = f"{row.peer_bytes / 1e6:,.0f} MB"
        return [row.model, row.preset, size, *divergences, f"{worst:.2f}"]

    ratio = "nqk over llama-quantize, on its worst text"
    heads = "Model", "Preset", "Size", "llama-quantize", "nqk", ratio
    return table(heads, (cells(row) for row in rows if row.way == "size"))


def draw(rows: Sequence[Row], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes, rows = (
        figure.subplots(),
        [r for r in rows if r.matrix_seconds and r.model == _CHARTED_MODEL],
    )
    peers = sorted({(row.peer_bytes / 1e6, mean(row.peer.values()), row.preset) for row in rows})
    sizes, divergences, _ = zip(*peers, strict=True)
    axes.plot(sizes, divergences, "s-", color="#777777", label="llama-quantize --imatrix")
    for size, divergence, preset in peers:
        axes.annotate(preset, (size, divergence), (4, 4), textcoords="offset points", fontsize=8)
    for label in dict.fromkeys(row.label for row in rows):
        points = sorted(
            (r.our_bytes / 1e6, mean(r.ours.values())) for r in rows if r.label == label
        )
        axes.plot(*zip(*points, strict=True), "o-", label=f"nqk {label.replace('`', '')}")
    axes.set(xlabel="File size, MB", ylabel="Mean KL divergence (less is better)", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "nqk"}):
        figure.savefig(path, metadata={"Date": None})


TABLES = {
    "quality": Rows(
        "calibration", {"quality": quality_table, "headline": headline}, draw, row=Row, key=Row.key
    ),
    "time": Rows("calibration_time", {"costs": time_table}, row=Row, key=Row.key),
}
