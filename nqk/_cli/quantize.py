"""`nqk quantize`: writes a smaller copy of a model."""

import argparse
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nqk._cli.cluster import cluster_client
from nqk._cli.flags import add_flags, as_command
from nqk._cli.options import add_shared_options, prepare_process, print_json
from nqk._cli.plan_files import check_plan_files, planned, save_plan_files
from nqk._cli.plots import check_plot
from nqk._cli.progress import staged_progress
from nqk._containers.registry import CONTAINERS
from nqk._errors import OptionError, printable
from nqk._pipeline.entry import TARGETS, release_container, start
from nqk._pipeline.quantize_file import option_groups
from nqk._pipeline.release import Release


def add_parser(commands: "argparse._SubParsersAction[Any]") -> None:
    parser = commands.add_parser(
        "quantize",
        allow_abbrev=False,
        usage="%(prog)s SOURCE DESTINATION (--format FORMAT | --size SIZE | --bits N) [options]",
        help="write a quantized copy of a GGUF, safetensors or ONNX model",
        description="Write a smaller copy of a model: GGUF for llama.cpp, safetensors for"
        " transformers, or ONNX. It appears under its name only when it is whole.",
        epilog="For example: nqk quantize HuggingFaceTB/SmolLM2-135M-Instruct out.gguf"
        " --size 100MB --calibrate, or nqk quantize my-finetune/ out/ --format int4",
    )
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a model's file or folder, or a Hugging Face name")
    add(
        "destination",
        metavar="DESTINATION",
        help="a .gguf, .safetensors or .onnx file, or a folder: for transformers; from ONNX, for"
        " Optimum and transformers.js; or with GGUF presets or sizes, a release with a model card"
        " and a Modelfile",
    )
    add(
        "--format",
        action="append",
        help="one of those below, in any letter case; a release takes several",
    )
    for group in option_groups():  # --imatrix, for one, is declared in _containers/gguf/options.py.
        add_flags(parser, group)
    add("--save-plan", type=Path, metavar="FILE", help="write the types for --tensor-type-file")
    add("--plot", type=Path, metavar="FILE", help="draw bits by layer and role: .png, .svg or .pdf")
    add("--scheduler", metavar="ADDRESS", help="a Dask cluster that shares this storage")
    add_shared_options(parser)
    for container in CONTAINERS:
        parser.add_argument_group(f"formats for {container.name}", container.formats)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    if arguments.threads and arguments.scheduler is not None:
        raise OptionError("--threads does not reach a cluster; set NQK_NUM_THREADS on its workers")
    if arguments.plot:
        check_plot(arguments.plot)
    prepare_process(arguments)
    names = {name for group in option_groups() for name, *_ in group.declared()}
    options = {name: value for name, value in vars(arguments).items() if name in names}
    source, destination, ignored = arguments.source, arguments.destination, []
    targets: dict[str, Any] = {name: getattr(arguments, name, None) or [] for name in TARGETS}
    if not release_container(source, destination, targets):
        ignored = targets["format"][:-1]
        targets = {name: values[-1:] for name, values in targets.items()}
    options |= targets
    with ExitStack() as stack:
        progress = options["calibration_progress"] = stack.enter_context(staged_progress())
        options["progress"] = partial(progress, "Quantizing")
        if arguments.scheduler is not None:
            options["executor"] = stack.enter_context(cluster_client(arguments.scheduler))
        conversion = start(source, destination, **options)
        if isinstance(conversion, Release):
            conversion.spell = as_command
        check_plan_files(conversion, arguments)
        result = conversion.run()
    if not result.files:
        save_plan_files(conversion, result, arguments)
    format = conversion.request.format
    if ignored := [other for other in ignored if other.lower() != format.lower()]:
        others = ", ".join(ignored)
        note = f"Only the last --format counts, {format}; nothing was written as {others}."
        result = replace(result, notes=(*result.notes, note))
    if arguments.json:
        print_json(result)
    else:
        from nqk._cli.quantize_summary import command_lines, lines, release_lines

        if result.files:
            summary = release_lines(result)
        else:
            summary = lines(result, None if format else planned(conversion, result))
        commands = {} if result.dry_run else conversion.commands()
        print(*map(printable, [*summary, *command_lines(commands)]), sep="\n")
