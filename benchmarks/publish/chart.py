"""The chart of docs/performance.md: how many times faster than the fastest baseline."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.publish.figures import Figures

_FORMATS = ("iq4_xs", "q4_k", "q6_k", "q3_k", "q8_0", "q4_0")
_BLUE, _ORANGE = "#1f5fa8", "#c8641e"
_BARS = [
    *((format.upper(), f"encode {format}", _BLUE) for format in _FORMATS),
    ("uint4, groups of 32", "quantize uint4 32", _ORANGE),
    ("GPTQ", "gptq 4096", _ORANGE),
    ("bfloat16", "cast bfloat16", _ORANGE),
]
# Text stays text, and nothing in the file depends on the day.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "nqk", "font.size": 9}


@matplotlib.rc_context(_STYLE)
def draw(figures: Figures, path: Path) -> None:
    labels, cases, colors = zip(*_BARS, strict=True)
    speedups = [figures.least_speedup(case) for case in cases]
    figure = Figure(figsize=(7.5, 2.7), layout="constrained")
    axes = figure.add_subplot()
    ranges = [[s.value - s.low for s in speedups], [s.high - s.value for s in speedups]]
    bars = axes.barh(labels, [s.value for s in speedups], xerr=ranges, color=colors, ecolor="#444")
    axes.bar_label(bars, [f"{s.value:.1f}x" for s in speedups], padding=3)
    axes.set(xticks=[], xlim=(0, 1.1 * max(s.high for s in speedups)))
    axes.set(ylim=(len(labels) - 0.4, -0.6))
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    runs = f"median and range of {len(figures.runs)} runs"
    title = f"Times faster on 4096 x 4096 weights: {runs}\n{figures.setting.text}"
    axes.set_title(title, loc="left", size=9)
    llama_cpp, torch = figures.versions["llama.cpp"], figures.versions["torch"]
    keys = [
        Patch(color=_BLUE, label=f"than llama.cpp {llama_cpp}"),
        Patch(color=_ORANGE, label=f"than torch {torch}, or a faster baseline"),
    ]
    axes.legend(handles=keys, loc="lower right", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
