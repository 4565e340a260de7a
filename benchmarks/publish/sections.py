"""The generated parts of the pages, as Markdown."""

import re
import textwrap
from collections.abc import Iterable, Iterator

from benchmarks.cases import CASES
from benchmarks.publish.figures import Figure, Figures

Cell = Figure | str | None


def _cell(cell: Cell) -> str:
    if not isinstance(cell, Figure):
        return cell or ""
    text = f"**{cell.text}**" if cell.is_missed else cell.text
    return text if cell.goal is None else f"{text} ({cell.goal:g})"


def _table(heads: str, rows: Iterable[Iterable[Cell]]) -> str:
    lines = [f"| {heads} |", "|---" * (heads.count("|") + 1) + "|"]
    return "\n".join(lines + [f"| {' | '.join(map(_cell, row))} |" for row in rows])


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False)


def _named(pattern: str) -> Iterator[str]:
    """The cases whose names start so, but for those of another size."""
    names = (case.name for case in CASES if not case.name.endswith(" elements"))
    return (name for name in names if re.match(pattern, name))


def _machine(figures: Figures, *packages: str) -> str:
    run = figures.run
    *most, last = (f"{name} {run.versions[name]}" for name in packages or run.versions)
    return f"{run.hardware} with {run.threads} threads, {', '.join(most)} and {last}"


def headline(figures: Figures) -> str:
    cases = "encode q4_k", "quantize uint4 32", "gptq 4096"
    q4_k, uint4, gptq = map(figures.least_speedup, cases)
    return _paragraph(
        f"Q4_K is {q4_k:.1f} times as fast as llama.cpp's C, with the same bytes;"
        f" uint4 in groups of 32 is {uint4:.1f} times as fast as torch's or NumPy's operations;"
        f" GPTQ is {gptq:.1f} times as fast as the paper's algorithm in torch, in its best layout."
        f" Measured on {_machine(figures, 'llama.cpp', 'torch')}"
        " ([method and misses](docs/performance.md))."
    )


def machine(figures: Figures) -> str:
    verdicts = [row.verdict for row in figures.rows]
    met, missed = verdicts.count("met"), verdicts.count("MISSED")
    return _paragraph(
        f"The run is of {_machine(figures)}. It meets {met} goals, and misses {missed}."
    )


def streaming(figures: Figures) -> str:
    peers = "copy", "torch", "onnxruntime", "numpy"
    return _table(
        "Case | ms | Copy | torch | ONNX Runtime | NumPy",
        (
            (case, figures.milliseconds(case), *(figures.share(case, peer) for peer in peers))
            for case in _named("cast|quantize|dequantize|round")
        ),
    )


def blocks(figures: Figures) -> str:
    return _table(
        "Format | ms | Times faster than ggml | With importance | Time, of the copy | Decoding",
        (
            (
                format := case.split()[1],
                figures.milliseconds(case),
                figures.speedup(case, "ggml"),
                figures.speedup(f"{case} importance", "ggml"),
                figures.share(case, "copy"),
                figures.share(f"decode {format}", "copy"),
            )
            for case in _named(r"encode \w+$")
        ),
    )


def drop_ins(figures: Figures) -> str:
    hosts = {"gguf": "gguf", "coreml": "coremltools", "keras": "keras"}
    return _table(
        "Case | ms | Times faster than the host",
        (
            (case, figures.milliseconds(case), figures.speedup(case, host))
            for prefix, host in hosts.items()
            for case in _named(prefix)
        ),
    )


def gptq(figures: Figures) -> str:
    def row(case: str) -> list[Cell]:
        speedups = (figures.speedup(case, peer) for peer in ("paper", "paper, transposed"))
        error = figures.error(case, "paper")
        excess = f"{error.value - 1:+.2%}"
        excess = f"**{excess}**" if error.is_missed else excess
        return [
            case.split()[1],
            figures.milliseconds(case),
            *speedups,
            f"{excess} ({error.goal - 1:.1%})",
        ]

    heads = "Side | ms | Times faster than the paper's layout | Than the transposed one"
    return _table(f"{heads} | Layer error, beyond theirs", map(row, _named("gptq")))


def threads(figures: Figures) -> str:
    return _table(
        "Case | Times faster than one thread",
        (
            (case.removeprefix("threads: "), figures.speedup(case, "one thread"))
            for case in _named("threads")
        ),
    )


def sizes(figures: Figures) -> str:
    def row(elements: int) -> Iterator[Cell]:
        yield f"2^{elements.bit_length() - 1}"
        for job, peer in (("cast bfloat16", "torch"), ("encode q8_0", "ggml")):
            case = f"{job} of {elements} elements"
            yield f"{1e3 * figures.milliseconds(case).value:,.0f}"
            yield from (figures.share(case, "copy"), figures.share(case, peer))

    counts = sorted({case.side**2 for case in CASES if case.name.endswith(" elements")})
    heads = "Elements | bfloat16, microseconds | Copy | torch | Q8_0, microseconds | Copy | ggml"
    return _table(heads, map(row, counts))


def memory(figures: Figures) -> str:
    return _table(
        "Case | Extra memory, % | Of",
        (
            (
                row.case.removeprefix("memory: "),
                Figure(100 * row.value, 100 * row.goal, row.verdict == "MISSED"),
                row.of.replace("extra/", "the "),
            )
            for row in figures.rows
            if row.of.startswith("extra/")
        ),
    )


SECTIONS = {
    section.__name__: section
    for section in (headline, machine, streaming, blocks, drop_ins, gptq, threads, sizes, memory)
}
