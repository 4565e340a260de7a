"""The table and the chart."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

TEXTS = ("Prose", "Python's manual")


@dataclass(frozen=True)
class Row:
    name: str
    goal: float
    peer: list[float]
    """The KL divergence on each text."""
    ours: list[float]

    @property
    def ratios(self) -> list[float]:
        return [ours / peer for ours, peer in zip(self.ours, self.peer, strict=True)]


def table(rows: Sequence[Row]) -> Iterator[str]:
    yield "| Case | Goal | " + " | ".join(f"{text}: peer | nqk | Ratio" for text in TEXTS) + " |"
    yield "|---" * (2 + 3 * len(TEXTS)) + "|"
    for row in rows:
        cells = [row.name, f"{row.goal:g}"]
        for peer, ours, ratio in zip(row.peer, row.ours, row.ratios, strict=True):
            mark = "**" * (ratio > row.goal)
            cells += [f"{peer:.4f}", f"{ours:.4f}", f"{mark}{ratio:.2f}{mark}"]
        yield f"| {' | '.join(cells)} |"


def draw(rows: Sequence[Row], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.2 + 0.45 * len(rows)), layout="constrained")
    for text, axes in enumerate(figure.subplots(1, len(TEXTS), sharex=True, sharey=True)):
        places = range(len(rows))
        peer, ours = [row.peer[text] for row in rows], [row.ours[text] for row in rows]
        axes.barh([p - 0.2 for p in places], peer, 0.4, color="#aab2bd", label="Peer")
        bars = axes.barh([p + 0.2 for p in places], ours, 0.4, color="#1f6fb2", label="nqk")
        axes.bar_label(bars, [f"{row.ratios[text]:.2f}x" for row in rows], padding=3, fontsize=9)
        axes.set(title=TEXTS[text], xlabel="KL divergence (less is better)")
        axes.set_yticks(places, [row.name for row in rows])
        axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower right", ncols=2)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "nqk"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
