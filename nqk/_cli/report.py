"""`nqk report`: what each format would cost a model."""

import argparse
import dataclasses
import json
from typing import Any

import nqk
from nqk._cli.options import add_shared_options, at_least
from nqk._cli.progress import progress_bar, quieten_hub
from nqk._files.recipes import DEFAULT_BLOCK, parse_recipe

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
        " size, error and speed of each. The model is only read.",
        epilog=f"Format names: {', '.join(nqk.FORMATS)}.",
    )
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a safetensors file, a folder of them, or a Hugging Face name such as"
        " HuggingFaceTB/SmolLM2-135M-Instruct",
    )
    parser.add_argument(
        "--format",
        action="append",
        metavar="FORMAT",
        help="NAME[:BLOCK][:symmetric], where BLOCK is how many weights of a row share a scale"
        f" ({DEFAULT_BLOCK} if left out) or 'row'; 16-bit and wider floats and ggml's formats take"
        " the name alone; repeat the option or use commas"
        f" (default: {', '.join(DEFAULT_FORMATS)})",
    )
    parser.add_argument(
        "--scale-dtype",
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
    add_shared_options(parser)
    parser.set_defaults(run=run, refuse=parser.error)


def run(arguments: argparse.Namespace) -> None:
    texts = ",".join(arguments.format or DEFAULT_FORMATS).split(",")
    try:
        recipes = list(dict.fromkeys(parse_recipe(text, arguments.scale_dtype) for text in texts))
    except ValueError as error:
        arguments.refuse(str(error))

    # Each import waits until it is needed, so that a mistake is answered before Numba loads.
    from nqk._files.checkpoint import open_checkpoint

    quieten_hub()
    tensors = open_checkpoint(arguments.model)
    with progress_bar("Quantizing") as progress:
        from nqk._files.report import make_report

        if arguments.threads:
            nqk.set_num_threads(arguments.threads)
        report = make_report(arguments.model, tensors, recipes, progress)
    if arguments.json:
        print(json.dumps(dataclasses.asdict(report), indent=2, allow_nan=False))
    else:
        from nqk._cli.report_tables import render

        print(render(report, arguments.worst), end="")
