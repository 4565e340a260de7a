"""The sections that are made from the runs of `make bench`, as Markdown."""

import re
from collections.abc import Iterable, Iterator

from benchmarks.cases import CASES, MEMORY_CASES, TIMES_GGML_WITH_CODEBOOKS
from benchmarks.publish.figures import Figure, Figures
from benchmarks.publish.pages import paragraph, table

Cell = Figure | str | None


def _cell(cell: Cell) -> str:
    return f"{cell.median} ({cell.range})" if isinstance(cell, Figure) else cell or ""


def _table(heads: str, rows: Iterable[Iterable[Cell]]) -> str:
    return table(heads.split(" | "), ([*map(_cell, row)] for row in rows))


def _named(pattern: str) -> Iterator[str]:
    """The cases whose names start so, but for those of another size."""
    names = (case.name for case in CASES if not case.name.endswith(" elements"))
    return (name for name in names if re.match(pattern, name))


def _machine(figures: Figures) -> str:
    setting, versions = figures.setting, figures.versions
    *most, last = (f"{name} {versions[name]}" for name in versions)
    return (
        f"{len(figures.runs)} runs on {setting.cpu} with {setting.vectors} vectors and"
        f" {setting.threads} threads, using {', '.join(most)} and {last}"
    )


def machine(figures: Figures) -> str:
    return paragraph(f"The figures are of {_machine(figures)}.")


def streaming(figures: Figures) -> str:
    peers = "copy", "torch", "onnxruntime", "numpy"
    return _table(
        "Case | ms | Copy | torch | ONNX Runtime | NumPy",
        (
            (case, figures.time(case).median, *(figures.share(case, peer) for peer in peers))
            for case in _named(r"cast (?!\d)|(de)?quantize(_linear)? |round|(un)?pack_bits")
        ),
    )


def searches(figures: Figures) -> str:
    return _table(
        "Case | ms | Times the call without importance",
        (
            (case.removeprefix("search "), figures.time(case).median, figures.share(case, "plain"))
            for case in _named("search")
        ),
    )


def blocks(figures: Figures) -> str:
    return _table(
        "Format | ms | Times faster than ggml | With importance | Time, of the copy | Decoding",
        (
            (
                format := case.split()[1],
                figures.time(case).median,
                figures.speedup(case, "ggml"),
                figures.speedup(f"{case} importance", "ggml"),
                figures.share(case, "copy"),
                figures.share(f"decode {format}", "copy"),
            )
            for case in _named(r"encode \w+$")
            if case.split()[1] not in TIMES_GGML_WITH_CODEBOOKS
        ),
    )


def codebooks(figures: Figures) -> str:
    return _table(
        "Format | ms | Times faster than ggml | Decoding",
        (
            (
                format,
                figures.time(f"encode {format}").median,
                figures.speedup(f"encode {format}", "ggml"),
                figures.share(f"decode {format}", "copy"),
            )
            for format in TIMES_GGML_WITH_CODEBOOKS
        ),
    )


def _beside_the_copy(figures: Figures, pattern: str) -> str:
    rows = ((c, figures.time(c).median, figures.share(c, "copy")) for c in _named(pattern))
    return _table("Case | ms | Time, of the copy", rows)


def microscaling(figures: Figures) -> str:
    return _beside_the_copy(figures, "microscale|nf4")


def results(figures: Figures) -> str:
    return _beside_the_copy(figures, r"torch|\w+ a result")


def matmul_nbits(figures: Figures) -> str:
    def row(scales: str, case: str, peer: str, name: str) -> list[Cell]:
        excess = f"{figures.error(case, peer) - 1:+.1%}"
        return [scales, figures.time(case).median, name, figures.speedup(case, peer), excess]

    return _table(
        "Scales | ms | ONNX Runtime's quantizer | Times faster | Error, beyond its own",
        [
            row("From the range", "nbits plain", "onnxruntime", "The default"),
            row("Searched", "nbits searched", "hqq", "`hqq`"),
        ],
    )


def drop_ins(figures: Figures) -> str:
    def row(case: str) -> list[Cell]:
        speedup = next(filter(None, (figures.speedup(case, name) for name in libraries)), None)
        return [case, figures.time(case).median, speedup, figures.share(case, "copy")]

    libraries = "gguf", "bitsandbytes", "coremltools", "keras"
    heads = "Case | ms | Times faster than the library | Time, of the copy"
    return _table(heads, map(row, _named("gguf|bnb|coreml|keras|onnx|tinytorch")))


def gptq(figures: Figures) -> str:
    def row(case: str) -> list[Cell]:
        speedups = (figures.speedup(case, peer) for peer in ("paper", "paper, transposed"))
        excess = f"{figures.error(case, 'paper') - 1:+.2%}"
        return [case.split()[1], figures.time(case).median, *speedups, excess]

    heads = "Side | ms | Times faster than the paper's layout | Than the transposed one"
    return _table(f"{heads} | Layer error, beyond theirs", map(row, _named("gptq")))


def hessian(figures: Figures) -> str:
    return _table(
        "Case | ms | Time, of NumPy's | Of the copy",
        (
            (case, figures.time(case).median, *(figures.share(case, p) for p in ("numpy", "copy")))
            for case in _named("Hessian")
        ),
    )


def files(figures: Figures) -> str:
    return _table(
        "Case | ms | Times a copy of the source",
        (
            (case, figures.time(case).median, figures.share(case, "file copy"))
            for case in _named("quantize_file")
        ),
    )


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
            yield figures.time(case, 1e-6).median
            yield from (figures.share(case, "copy"), figures.share(case, peer))

    counts = sorted({case.side**2 for case in CASES if case.name.endswith(" elements")})
    heads = "Elements | bfloat16, microseconds | Copy | torch | Q8_0, microseconds | Copy | ggml"
    return _table(heads, map(row, counts))


def small_cast(figures: Figures) -> str:
    case = "cast 1024 values"
    return paragraph(
        f"Without `out=`, a cast of 1024 values to float16 takes {figures.time(case, 1e-6).median}"
        f" microseconds, which is {_cell(figures.share(case, 'numpy'))} times the time of NumPy's"
        " `astype`."
    )


def memory(figures: Figures) -> str:
    return _table(
        "Case | Extra memory, % | Of",
        (
            (case.name, figures.extra_memory(case.name).median, f"the {case.unit}")
            for case in MEMORY_CASES
        ),
    )


def headline(figures: Figures) -> str:
    uint4, gptq = (figures.least_speedup(case).value for case in ("quantize uint4 32", "gptq 4096"))
    return paragraph(
        f"On a 4096 x 4096 matrix, quantizing to 4-bit integers is {uint4:.1f} times as fast as in"
        f" torch or NumPy. GPTQ is {gptq:.1f} times as fast as the paper's algorithm in torch."
        f" Both were measured on {figures.setting.text}."
    )


SECTIONS = {
    section.__name__: section
    for section in (
        *(machine, streaming, searches, blocks, codebooks, microscaling, matmul_nbits),
        *(drop_ins, results, gptq, hessian, files, threads, sizes, small_cast, memory, headline),
    )
}
