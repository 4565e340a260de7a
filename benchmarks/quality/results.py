"""The table and the chart."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

_LABELS = {
    "size": "nqk --size --calibrate",
    "size-blocks": "the same, with the preset's embedding type",
    "size-imatrix": "nqk --size --imatrix",
}


@dataclass(frozen=True)
class Row:
    preset: str
    way: str
    seconds: float
    peer_bytes: int
    our_bytes: int
    peer: list[float]
    """The KL divergence on each text."""
    ours: list[float]


def table(rows: Sequence[Row], texts: Sequence[str]) -> Iterator[str]:
    heads = ["Case", "Seconds", "Size", "Peer's mean KL", *texts, "Mean", "Worst"]
    yield f"| {' | '.join(heads)} |"
    yield "|---" * len(heads) + "|"
    for row in rows:
        ratios = [ours / peer for ours, peer in zip(row.ours, row.peer, strict=True)]
        facts = f"{row.seconds:.1f} | {row.our_bytes / row.peer_bytes:.2%} | {mean(row.peer):.4f}"
        cells = " | ".join(f"{ratio:.2f}" for ratio in (*ratios, mean(ratios), max(ratios)))
        yield f"| {row.preset}:{row.way} | {facts} | {cells} |"


def draw(rows: Sequence[Row], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    peers = sorted({(row.peer_bytes / 1e6, mean(row.peer), row.preset) for row in rows})
    sizes, divergences, _ = zip(*peers, strict=True)
    axes.plot(sizes, divergences, "s-", color="#777777", label="llama-quantize --imatrix")
    for size, divergence, preset in peers:
        axes.annotate(preset, (size, divergence), (4, 4), textcoords="offset points", fontsize=8)
    for way in dict.fromkeys(row.way for row in rows):
        points = sorted((row.our_bytes / 1e6, mean(row.ours)) for row in rows if row.way == way)
        axes.plot(*zip(*points, strict=True), "o-", label=_LABELS.get(way, f"nqk, {way}"))
    axes.set(xlabel="File size, MB", ylabel="Mean KL divergence (less is better)", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "nqk"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
