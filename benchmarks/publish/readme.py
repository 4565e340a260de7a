"""Rewrites the README's figures from the results that are published in docs/."""

from collections.abc import Sequence
from statistics import mean

from benchmarks.publish import whole_files
from benchmarks.publish.figures import Figures
from benchmarks.publish.pages import PUBLISHED_RUNS, table, with_sections
from benchmarks.publish.sections import paragraph
from benchmarks.quality import results as calibration
from benchmarks.saved import load
from devtools import ROOT

PAGE = ROOT / "README.md"


def files(rows: Sequence[whole_files.Row]) -> str:
    def cells(row: whole_files.Row) -> list[str]:
        times = (f"{row.seconds[who]:.1f} s" for who in ("llama-quantize", "nqk"))
        return [row.model, row.format, *times, f"{row.ratio:.1f}x", f"{row.kernel_ratio:.1f}x"]

    compared = [row for row in rows if row.kernel_ratio]
    heads = "Model", "Preset", "llama-quantize", "nqk", "Speed-up", "Of the kernels alone"
    settings = "; ".join(dict.fromkeys(row.setting for row in compared))
    return f"{table(heads, map(cells, compared))}\n\nMeasured on {settings}."


def arrays(figures: Figures) -> str:
    uint4, gptq = (figures.least_speedup(case).value for case in ("quantize uint4 32", "gptq 4096"))
    return paragraph(
        f"On a 4096 x 4096 matrix, quantizing to 4-bit integers is {uint4:.1f} times as fast as in"
        f" torch or NumPy. GPTQ is {gptq:.1f} times as fast as the paper's algorithm in torch."
        f" Both were measured on {figures.setting.text}."
    )


def quality(rows: Sequence[calibration.Row]) -> str:
    def cells(row: calibration.Row) -> list[str]:
        divergences = (f"{mean(each.values()):.3f}" for each in (row.peer, row.ours))
        worst = max(row.ours[text] / row.peer[text] for text in row.peer)
        size = f"{row.peer_bytes / 1e6:,.0f} MB"
        return [row.model, row.preset, size, *divergences, f"{worst:.2f}"]

    heads = "Model", "Preset", "Size", "llama-quantize", "nqk", "Ratio on nqk's worst text"
    return table(heads, (cells(row) for row in rows if row.way == "size"))


def filled_page() -> str:
    sections = {
        "files": files(whole_files.published()),
        "arrays": arrays(Figures(load(PUBLISHED_RUNS))),
        "quality": quality(calibration.published()["quality"]),
    }
    return with_sections(PAGE, sections.__getitem__)


def refresh() -> None:
    PAGE.write_text(filled_page(), encoding="utf-8")


if __name__ == "__main__":
    refresh()
