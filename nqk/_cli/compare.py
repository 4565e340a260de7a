"""`nqk compare`: what a model lost by being quantized."""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nqk._calibration.settings import CONTEXT, SHORTEST_CONTEXT, require_extra
from nqk._cli.options import add_shared_options, at_least, prepare_process, print_json
from nqk._cli.plots import INK, check_plot, save_plot, shortened
from nqk._cli.progress import staged_progress
from nqk._cli.text import aligned, counted, with_prefix
from nqk._containers.registry import open_model, paths_of
from nqk._errors import OptionError, printable
from nqk._model.destination import check_destination

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from nqk._inference.compare import Comparison


def add_parser(commands: "argparse._SubParsersAction[Any]") -> None:
    parser = commands.add_parser(
        "compare",
        allow_abbrev=False,
        help="measure how far quantized models' predictions are from the original's",
        description="Run a model and its quantized copies on a text, and print their size, KL"
        " divergence, perplexity and top-token agreement. As in llama-perplexity, the second half"
        " of each chunk is scored. This needs the `calibrate` extra.",
    )
    add, kinds = (
        parser.add_argument,
        "a GGUF file, a model's or an adapter's folder, or a Hugging Face name",
    )
    add("original", metavar="ORIGINAL", help=kinds)
    add("quantized", nargs="+", metavar="QUANTIZED", help="the same model, quantized")
    add("--text", metavar="FILE", help="as for --calibrate (default: the original's own)")
    add(
        "--context",
        type=at_least(SHORTEST_CONTEXT),
        default=CONTEXT,
        metavar="N",
        help=f"tokens in a chunk (default: {CONTEXT})",
    )
    add("--chunks", type=at_least(1), metavar="N", help="to score (default: all of a file, or 8)")
    add("--plot", type=Path, metavar="FILE", help="draw KL against size: .png, .svg or .pdf")
    add("--force", action="store_true", help="let --plot replace its file")
    add_shared_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    if arguments.text == "":
        raise OptionError("--text: the file's name is empty")
    original, quantized = arguments.original, arguments.quantized
    text = arguments.text and Path(arguments.text)
    prepare_process(arguments)
    origin = arguments.revision, arguments.base
    if arguments.plot:
        check_plot(arguments.plot)
        sources = paths_of(original, open_model(original, *origin))
        sources += [path for name in quantized for path in paths_of(name)]
        sources += [text] if text else []
        check_destination(arguments.plot, sources, force=arguments.force)
    elif arguments.force:
        raise OptionError("--force applies only to --plot")
    require_extra("nqk compare")
    from nqk._inference.compare import compare

    with staged_progress() as progress:
        sizes = arguments.context, arguments.chunks
        results = compare(original, quantized, text, *sizes, progress, *origin)
    if arguments.json:
        print_json(results if results[1:] else results[0])
    else:
        print(*map(printable, _lines(results, is_sampled=not text)), sep="\n")
    if arguments.plot:
        save_plot(partial(draw, results), arguments.plot, sources, force=arguments.force)


def _lines(results: Sequence["Comparison"], *, is_sampled: bool) -> Iterator[str]:
    first = results[0]
    tokens = counted(first.tokens, "token", "tokens")
    chunks = counted(first.chunks, "chunk", "chunks")
    yield f"Scored {tokens} in {chunks}" + " of the original's own text" * is_sampled
    yield from _table(results) if results[1:] else _figures(first)
    yield from (f"Note: {note}" for note in dict.fromkeys(n for r in results for n in r.notes))


def _figures(result: "Comparison") -> Iterator[str]:
    before, after = result.original_perplexity, result.quantized_perplexity
    yield f"Perplexity:          {before:.3f} -> {after:.3f} ({after / before - 1:+.2%})"
    yield f"KL divergence:       {result.kl_divergence:.5f} +/- {result.kl_standard_error:.5f}"
    yield f"Top-token agreement: {result.top_token_agreement:.2%}"


def _table(results: Sequence["Comparison"]) -> Iterator[str]:
    rows = [["Model", "Size", "KL divergence", "Perplexity", "Top-token agreement"]]
    rows += [["the original", "", "", f"{results[0].original_perplexity:.3f}", ""]]
    for result in results:
        divergence = f"{result.kl_divergence:.5f} +/- {result.kl_standard_error:.5f}"
        figures = f"{result.quantized_perplexity:.3f}", f"{result.top_token_agreement:.2%}"
        rows.append([printable(result.model), with_prefix(result.bytes, "B"), divergence, *figures])
    return aligned(rows)


def draw(results: Sequence["Comparison"]) -> "Figure":
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(6.5, 4.5))).subplots()
    for result in results:
        point = result.bytes / 1e6, result.kl_divergence
        axes.errorbar(*point, result.kl_standard_error, fmt="o", color=INK)
        label = shortened(Path(result.model).name)
        axes.annotate(label, point, (5, 5), textcoords="offset points", parse_math=False)
    if all(result.kl_divergence > 0 for result in results):
        axes.set_yscale("log")
    axes.set(xlabel="Size, MB", ylabel="KL divergence (less is better)")
    axes.spines[["top", "right"]].set_visible(False)
    return figure
