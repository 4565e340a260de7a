"""`nqk report`: what each format would cost a model."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from nqk._cli.options import add_shared_options, at_least, prepare_process, print_json
from nqk._cli.plots import check_plot, save_plot
from nqk._cli.progress import progress_bar
from nqk._cli.report_plot import draw
from nqk._cli.text import counted
from nqk._containers.registry import open_model, paths_of
from nqk._errors import CheckpointError, OptionError
from nqk._formats import full_name
from nqk._model.destination import check_destination
from nqk._pipeline.report import downloaded, make_report
from nqk._storage import DEFAULT_BLOCK, FOR_WEIGHTS, Storage

DEFAULT_FORMATS = (
    "bfloat16",
    "q8_0",
    "int8:row:symmetric",
    "float8_e4m3fn:row",
    "uint6:32",
    "uint4:32",
    "q4_k",
    "iq4_nl",
    "int4:32:symmetric",
    "float4_e2m1fn:32",
    "uint4:128",
    "uint3:32",
    "uint2:32",
)


def add_parser(commands: "argparse._SubParsersAction[Any]") -> None:
    parser = commands.add_parser(
        "report",
        allow_abbrev=False,
        help="measure a model's size, error and speed in several formats",
        description="Quantize every weight matrix of a model in several formats, and print the"
        " size, error and speed of each, and the size of each GGUF preset."
        " A GGUF file is also searched for NaN, infinite and"
        " broken scales. The model is only read.",
        epilog=f"Format names: {', '.join(FOR_WEIGHTS)}.",
    )
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a GGUF, ONNX or safetensors file, a folder of safetensors, or a Hugging Face name"
        " such as HuggingFaceTB/SmolLM2-135M-Instruct",
    )
    parser.add_argument(
        "--format",
        action="append",
        metavar="FORMAT",
        help="NAME[:BLOCK][:symmetric][:SCALE_TYPE], where BLOCK weights of a row share a scale"
        f" ({DEFAULT_BLOCK} if left out) or 'row'; 16-bit and wider floats and ggml's formats take"
        " the name alone; repeat the option or use commas"
        f" (default: {', '.join(DEFAULT_FORMATS)})",
    )
    parser.add_argument(
        "--scale-dtype",
        type=full_name,
        choices=("float16", "bfloat16", "float32"),
        default="float16",
        help="the type of the integers' and minifloats' scales (default: %(default)s)",
    )
    parser.add_argument(
        "--worst",
        type=at_least(0),
        default=2,
        metavar="N",
        help="how many of each format's worst tensors to list (default: %(default)s)",
    )
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="draw error against bits per weight in a .png, .svg or .pdf file; needs matplotlib",
    )
    parser.add_argument("--force", action="store_true", help="let --plot replace its file")
    add_shared_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    texts = ",".join(arguments.format or DEFAULT_FORMATS).split(",")
    try:
        storages = list(dict.fromkeys(Storage.parse(t, arguments.scale_dtype) for t in texts))
    except ValueError as error:
        raise OptionError(str(error)) from None
    if arguments.plot:
        check_plot(arguments.plot)
    elif arguments.force:
        raise OptionError("--force applies only to --plot")
    prepare_process(arguments)

    origin = arguments.revision, arguments.base, arguments.onnx_file
    model = open_model(arguments.model, *origin, weights_only=True)
    if arguments.plot:
        sources = paths_of(arguments.model, model)
        check_destination(arguments.plot, sources, force=arguments.force)
    model = downloaded(model, storages)
    with progress_bar("Quantizing") as progress:
        report = make_report(arguments.model, model, storages, progress)
    if arguments.plot and not report.damaged:
        save_plot(partial(draw, report), arguments.plot, sources, force=arguments.force)
    if arguments.json:
        print_json(report)
    else:
        from nqk._cli.report_tables import render

        print(render(report, arguments.worst), end="")
    if names := {damage.name for damage in report.damaged or ()}:
        count = counted(len(names), "damaged tensor", "damaged tensors")
        unplotted = ", so no plot was drawn" if arguments.plot else ""
        raise CheckpointError(f"{arguments.model} has {count}{unplotted}; use an undamaged copy")
