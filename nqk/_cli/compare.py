"""`nqk compare`: what a model lost by being quantized."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nqk._calibration.settings import CONTEXT, SHORTEST_CONTEXT, require_extra
from nqk._cli.compare_tables import decoder_lines, encoder_lines, output_lines
from nqk._cli.options import add_shared_options, at_least, prepare_process, print_json
from nqk._cli.plots import INK, check_plot, save_plot, shortened
from nqk._cli.progress import staged_progress
from nqk._containers.registry import export_of, onnx_twin, open_model, paths_of
from nqk._errors import OptionError, printable
from nqk._model.destination import check_destination
from nqk._model.options import as_path
from nqk._model.tensors import Model

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def add_parser(commands: "argparse._SubParsersAction[Any]") -> None:
    parser = commands.add_parser(
        "compare",
        allow_abbrev=False,
        help="measure how far quantized models' outputs are from the original's",
        description="Run a model and its quantized copies, and print each one's size and loss. For"
        " decoders that is KL divergence, perplexity and top-token agreement on the second half of"
        " each chunk, as in llama-perplexity. For encoders and rerankers it is the embeddings'"
        " cosine or the scores' error, and the agreement of rankings. Any ONNX model can be run on"
        " --inputs, and ONNX is timed. ONNX needs the `onnxruntime` extra, and all else the"
        " `calibrate` extra.",
    )
    add, kinds = (
        parser.add_argument,
        "a GGUF or ONNX file, a model's or an adapter's folder, or a Hugging Face name",
    )
    add("original", metavar="ORIGINAL", help=kinds)
    add("quantized", nargs="+", metavar="QUANTIZED", help="the same model, quantized")
    add("--text", metavar="FILE", help="as for --calibrate (default for a decoder: its own)")
    add("--inputs", metavar="FILE", help="an .npz with an array for each input of an ONNX model")
    add(
        "--context",
        type=at_least(SHORTEST_CONTEXT),
        metavar="N",
        help=f"tokens in a chunk, or the most in an encoder's passage (default: {CONTEXT})",
    )
    add(
        "--chunks",
        type=at_least(1),
        metavar="N",
        help="to score (default: all of a file, or 8; for an encoder, 128 passages)",
    )
    add("--plot", type=Path, metavar="FILE", help="draw the loss against size: .png, .svg or .pdf")
    add("--force", action="store_true", help="let --plot replace its file")
    add_shared_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    given = {name: getattr(arguments, name) for name in ("text", "inputs")}
    files = {name: as_path(value, name) for name, value in given.items() if value is not None}
    for name in ("text", "context", "chunks") if "inputs" in files else ():
        if getattr(arguments, name):
            raise OptionError(f"--{name} does not apply with --inputs")
    prepare_process(arguments)
    if arguments.plot:
        check_plot(arguments.plot)
    elif arguments.force:
        raise OptionError("--force applies only to --plot")
    models = _open(arguments)
    if arguments.plot:
        sources = [*(path for named in models for path in paths_of(*named)), *files.values()]
        check_destination(arguments.plot, sources, force=arguments.force)
    with staged_progress() as progress:
        results, lines = _compare(models, arguments, progress, **files)
    if arguments.json:
        print_json(results if results[1:] else results[0])
    else:
        notes = dict.fromkeys(f"Note: {note}" for result in results for note in result.notes)
        print(*map(printable, [*lines, *notes]), sep="\n")
    if arguments.plot:
        save_plot(partial(draw, results), arguments.plot, sources, force=arguments.force)


def _open(arguments: argparse.Namespace) -> list[tuple[str, Model]]:
    """The original comes first. If the others are ONNX and it has ONNX too, that is taken."""
    origin = arguments.revision, arguments.base, arguments.onnx_file
    first = open_model(arguments.original, *origin, in_float32=True)
    others = [(name, open_model(name, in_float32=True)) for name in arguments.quantized]
    if all(export_of(model) for _, model in others):
        first = onnx_twin(first) or first
    return [(arguments.original, first), *others]


def _compare(
    models: list[tuple[str, Model]],
    arguments: argparse.Namespace,
    progress: Callable[[str, int, int], None],
    text: Path | None = None,
    inputs: Path | None = None,
) -> tuple[Sequence[Any], Iterator[str]]:
    """Each model's result, and the lines that show them. Only what is needed is imported."""
    are_onnx = [bool(export_of(model)) for _, model in models]
    sizes = arguments.context or CONTEXT, arguments.chunks
    if inputs or any(are_onnx):
        for_text = ["pyarrow", "tokenizers"] if text else []
        require_extra("comparing ONNX", "onnxruntime", ["onnx", "onnxruntime", *for_text])
    if inputs:
        from nqk._inference.compare_outputs import compare_outputs

        outputs = compare_outputs(models, inputs, progress)
        return outputs, output_lines(outputs)
    if not all(are_onnx):
        require_extra("nqk compare")
        from nqk._inference.compare import compare
        from nqk._inference.encoders.in_torch import is_encoder

        if not (any(are_onnx) or is_encoder(models[0][1])):
            predictions = compare(models, text, *sizes, progress)
            return predictions, decoder_lines(predictions, is_sampled=not text)
    if not text:
        raise OptionError(
            "only a decoder in GGUF or safetensors writes its own text; pass --text with a passage"
            " on each line" + ", or --inputs with an .npz file" * all(are_onnx)
        )
    from nqk._inference.encoders.compare import compare_encoders

    encoders = compare_encoders(models, text, *sizes, progress)
    return encoders, encoder_lines(encoders)


def draw(results: Sequence[Any]) -> "Figure":
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(6.5, 4.5))).subplots()
    is_decoder = hasattr(results[0], "kl_divergence")
    losses = [r.kl_divergence if is_decoder else r.relative_error for r in results]
    for result, loss in zip(results, losses, strict=True):
        if loss is not None:
            point, spread = (result.bytes / 1e6, loss), is_decoder and result.kl_standard_error
            axes.errorbar(*point, spread or None, fmt="o", color=INK)
            label = shortened(Path(result.model).name)
            axes.annotate(label, point, (5, 5), textcoords="offset points", parse_math=False)
    if all(losses):
        axes.set_yscale("log")
    measure = "KL divergence" if is_decoder else "Relative error of the output"
    axes.set(xlabel="Size, MB", ylabel=f"{measure} (less is better)")
    axes.spines[["top", "right"]].set_visible(False)
    return figure
