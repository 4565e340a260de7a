"""Draws a report's error against its bits per weight."""

from typing import TYPE_CHECKING, NamedTuple

from nqk._cli.plots import INK, shortened
from nqk._errors import CheckpointError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from nqk._pipeline.report import Report

_LABEL_INCHES = 0.2
_LEADER = "#b0b0b0"


class _Point(NamedTuple):
    error: float
    bits: float
    label: str
    is_partial: bool


def draw(report: "Report") -> "Figure":
    from matplotlib.figure import Figure  # Without pyplot, no display is needed.
    from matplotlib.ticker import LogLocator, NullFormatter

    points = sorted(
        _Point(100 * result.relative_error, result.bits_per_weight, result.format, is_partial)
        for result in report.formats
        for is_partial in [bool(result.left_out)]
        if result.relative_error and result.bits_per_weight
    )
    if not points:
        cause = "no format has any error" if report.formats else "it holds no matrix of floats"
        raise CheckpointError(
            f"there is nothing to plot for {report.model}: {cause}; leave out --plot"
        )
    height = max(5.0, 1.5 * _LABEL_INCHES * len(points))
    figure = Figure(figsize=(6.5, height))
    axes = figure.add_axes((0, 0, 1, 1), yscale="log")
    for point in points:
        face = "white" if point.is_partial else INK
        axes.plot(point.bits, point.error, "o", color=INK, markerfacecolor=face, zorder=3)
    axes.set_ylim(points[0].error / 2, points[-1].error * 2)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}%")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlabel="Bits per weight, with scales", ylabel="RMS error over RMS weight")
    axes.set_title(shortened(report.model), loc="left", parse_math=False)
    _label(axes, points, _LABEL_INCHES / height)
    exact = [result.format for result in report.formats if result.relative_error == 0]
    notes = [f"Exact, and so not drawn: {', '.join(exact)}."] if exact else []
    if any(result.left_out for result in report.formats):
        notes.append("A hollow mark covers only the matrices whose rows fit that format.")
    figure.text(0, -0.6 / height, "\n".join(notes), va="top", fontsize="small")
    return figure


def _label(axes: "Axes", points: list[_Point], gap: float) -> None:
    """Labels the points in a column beside the axes, since formats of one size crowd together."""
    to_fraction = axes.transScale + axes.transLimits
    heights = [float(to_fraction.transform((point.bits, point.error))[1]) for point in points]
    for index in range(1, len(heights)):
        heights[index] = max(heights[index], heights[index - 1] + gap)
    for index in reversed(range(len(heights))):
        heights[index] = min(heights[index], 1 - gap * (len(heights) - index))
    for point, height in zip(points, heights, strict=True):
        axes.annotate(
            point.label,
            (point.bits, point.error),
            (1.03, height),
            textcoords="axes fraction",
            va="center",
            arrowprops={"arrowstyle": "-", "color": _LEADER, "lw": 0.6, "relpos": (0, 0.5)},
            zorder=2,
        )
