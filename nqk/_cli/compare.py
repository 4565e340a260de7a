"""`nqk compare`: what a model lost by being quantized."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nqk._calibration.settings import CONTEXT, SHORTEST_CONTEXT, require_extra
from nqk._cli.options import add_shared_options, at_least, prepare_process, print_json
from nqk._cli.progress import staged_progress
from nqk._cli.text import counted
from nqk._errors import printable
from nqk._files.errors import OptionError

if TYPE_CHECKING:
    from nqk._inference.compare import Comparison


def add_parser(commands: "argparse._SubParsersAction[Any]") -> None:
    parser = commands.add_parser(
        "compare",
        allow_abbrev=False,
        help="measure how far a quantized model's predictions are from the original's",
        description="Run two models on a text, and print their perplexity, KL divergence and"
        " top-token agreement. As in llama-perplexity, the second half of each chunk is scored."
        " This needs the `calibrate` extra.",
    )
    add, kinds = parser.add_argument, "a GGUF file, a safetensors folder or a Hugging Face name"
    add("original", metavar="ORIGINAL", help=kinds)
    add("quantized", metavar="QUANTIZED", help="the same model, quantized")
    add("--text", required=True, metavar="FILE", help="plain text, or JSON Lines with a text field")
    add(
        "--context",
        type=at_least(SHORTEST_CONTEXT),
        default=CONTEXT,
        metavar="N",
        help=f"tokens in a chunk (default: {CONTEXT})",
    )
    add("--chunks", type=at_least(1), metavar="N", help="how many chunks to score (default: all)")
    add_shared_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    if not arguments.text:
        raise OptionError("--text: the file's name is empty")
    require_extra("nqk compare")
    prepare_process(arguments)
    from nqk._inference.compare import compare

    models, sizes = (arguments.original, arguments.quantized), (arguments.context, arguments.chunks)
    with staged_progress() as progress:
        result = compare(*models, Path(arguments.text), *sizes, progress, arguments.revision)
    if arguments.json:
        print_json(result)
    else:
        print(*map(printable, _lines(result)), sep="\n")


def _lines(result: "Comparison") -> Iterator[str]:
    before, after = result.original_perplexity, result.quantized_perplexity
    tokens = counted(result.tokens, "token", "tokens")
    yield f"Scored {tokens} in {counted(result.chunks, 'chunk', 'chunks')}"
    yield f"Perplexity:          {before:.3f} -> {after:.3f} ({after / before - 1:+.2%})"
    yield f"KL divergence:       {result.kl_divergence:.5f} +/- {result.kl_standard_error:.5f}"
    yield f"Top-token agreement: {result.top_token_agreement:.2%}"
    yield from (f"Note: {note}" for note in result.notes)
