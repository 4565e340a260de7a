"""`nqk quantize`: writes a smaller copy of a model."""

import argparse
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import nqk
from nqk._calibration.settings import CONTEXT, SAMPLES, SHORTEST_CONTEXT
from nqk._cli.cluster import cluster_executor
from nqk._cli.options import add_shared_options, at_least, prepare_process, print_json
from nqk._cli.plan_files import check_plan_files, save_plan_files
from nqk._cli.progress import staged_progress
from nqk._containers.gguf.families.records import FAMILIES
from nqk._containers.gguf.presets import PRESETS
from nqk._containers.gguf.type_rules import read_rules, split_rule
from nqk._containers.safetensors.model_types import MODEL_TYPES
from nqk._errors import OptionError, printable
from nqk._formats import ROW
from nqk._model.results import FileResult
from nqk._storage import CASTS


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
    add(
        "source",
        metavar="SOURCE",
        help="a GGUF file, a safetensors file or folder, or a Hugging Face name",
    )
    add(
        "destination",
        metavar="DESTINATION",
        help="a .gguf file for llama.cpp, a folder for transformers, a .safetensors or .onnx file",
    )
    add("--format", action="append", help="one of those below, in any letter case")
    add("--dry-run", action="store_true", help="show the sizes and choices, and write nothing")
    add("--force", action="store_true", help="replace the destination if it exists")
    for option, meaning in (
        ("--include", "also quantize these, such as lm_head or ffn_gate_inp"),
        ("--exclude", "keep these as they are, such as down_proj or 'blk.[01]'"),
    ):
        add(
            option,
            action="append",
            default=[],
            metavar="PATTERN",
            help=f"{meaning}; may be repeated",
        )
    add("--scheduler", metavar="ADDRESS", help="a Dask cluster that shares this storage")
    add_shared_options(parser)
    _add_budget_options(parser)
    _add_calibration_options(parser)
    _add_gguf_options(parser)
    _add_safetensors_options(parser)
    parser.set_defaults(run=run, rule_files=[])


def _add_budget_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "a chosen size",
        "In place of --format, gives each tensor of a GGUF file the type that does least harm in"
        " all. It chooses best with --calibrate, and next best with --imatrix.",
    ).add_argument
    add("--size", metavar="SIZE", help="of the whole file, such as 4.5GB or 800MiB")
    add("--bits", type=float, metavar="N", help="for each weight, such as 3.2")
    add("--types", action="append", default=[], metavar="LIST", help="use only these, as q4_k,q6_k")
    add("--measurements", metavar="FILE", help="keep them here, or use them for another size")
    add("--save-plan", type=Path, metavar="FILE", help="write the types for --tensor-type-file")
    add("--plot", type=Path, metavar="FILE", help="draw bits by layer and role: .png, .svg or .pdf")


def _add_calibration_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "calibration",
        "Runs the model on text and fits each layer with GPTQ, for less error at the same size."
        " It needs the `calibrate` extra, and goes on from the last finished block if it is"
        " stopped.",
    ).add_argument
    add(
        "--calibrate",
        nargs="?",
        const=True,
        default=False,
        metavar="TEXT",
        help="text, JSON, CSV or Parquet, of texts or chats; with none, the model writes its own",
    )
    add("--samples", type=at_least(1), metavar="N", help=f"sequences (default: {SAMPLES})")
    add(
        "--context",
        type=at_least(SHORTEST_CONTEXT),
        metavar="N",
        help=f"tokens in a sequence (default: {CONTEXT})",
    )
    add("--seed", type=at_least(0), metavar="N", help="for the model's own text (default: 0)")
    add("--damp", type=float, metavar="X", help="more trusts the text less (default: by layer)")


def _add_gguf_options(parser: argparse.ArgumentParser) -> None:
    formats = ", ".join(name.upper() for name in PRESETS)
    add = parser.add_argument_group(
        "GGUF",
        f"Formats, as in llama-quantize: {formats}. The source is any GGUF file, or a checkpoint"
        f" of these model types: {', '.join(sorted(FAMILIES))}.",
    ).add_argument
    add("--pure", action="store_true", help="give every matrix the format's main type")
    add("--imatrix", metavar="FILE", help="an importance matrix from llama-imatrix")
    add(
        "--tensor-type",
        action="append",
        default=[],
        type=_explaining(split_rule),
        metavar="REGEX=TYPE",
        help="the type of the tensors that match, as in attn_v=q8_0; may be repeated",
    )
    add(
        "--tensor-type-file",
        action=_RuleFile,
        type=_explaining(lambda name: (Path(name), read_rules(Path(name)))),
        metavar="FILE",
        help="a file of such rules",
    )
    add("--token-embedding-type", metavar="TYPE", help="the token embedding's type")
    add("--output-tensor-type", metavar="TYPE", help="the output head's type")
    add("--allow-requantize", action="store_true", help="take tensors that are quantized already")
    add("--leave-output-tensor", action="store_true", help="copy the output head as it is")
    for option, meaning in (("--include-weights", "only"), ("--exclude-weights", "all but")):
        add(
            option,
            action="append",
            default=[],
            metavar="TEXT",
            help=f"use {meaning} the matrix's entries with this in their name; may be repeated",
        )
    add(
        "--override-kv",
        action="append",
        default=[],
        type=_override,
        metavar="KEY=TYPE:VALUE",
        help="set metadata; TYPE is int, float, bool or str; may be repeated",
    )
    add(
        "--prune-layers",
        action="extend",
        default=[],
        type=lambda text: [at_least(0)(number.strip()) for number in text.split(",")],
        metavar="N,N",
        help="leave out these layers, counted from 0",
    )
    add("--keep-split", action="store_true", help="write the shards that the source has")
    add("--split-max-size", metavar="SIZE", help="write shards of at most this size, such as 48GB")


def _add_safetensors_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "safetensors and ONNX",
        f"Formats: {', '.join(CASTS)}, which cast any checkpoint; and int4, int8, float8, mxfp8,"
        " mxfp6, mxfp4, nvfp4, which write a compressed-tensors checkpoint of these model types:"
        f" {', '.join(sorted(MODEL_TYPES))}. An ONNX model takes int4 or int8.",
    ).add_argument
    add(
        "--block",
        type=lambda text: ROW if text.lower() in ("row", str(ROW)) else at_least(1)(text),
        metavar="N",
        help="how many weights share a scale, or 'row' (default: 32 for int4 and ONNX, else row)",
    )
    add(
        "--symmetric",
        action=argparse.BooleanOptionalAction,
        help="store no zero points, or store them (default: what servers load; float8 has none)",
    )
    add("--search-scales", action="store_true", help="for integers: slower, with less error")


class _RuleFile(argparse.Action):
    """Puts a file's rules in their place among the others, and remembers that it was read."""

    def __call__(self, _: object, arguments: argparse.Namespace, value: Any, *__: Any) -> None:
        path, rules = value
        arguments.tensor_type = [*arguments.tensor_type, *rules]
        arguments.rule_files = [*arguments.rule_files, path]


def _explaining(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse would replace the message of a ValueError with its own."""

    def parsed(text: str) -> Any:
        try:
            return parse(text)
        except (ValueError, OSError) as error:
            raise argparse.ArgumentTypeError(printable(str(error))) from None

    return parsed


def _override(text: str) -> tuple[str, Any]:
    key, _, rest = text.partition("=")
    kind, colon, value = rest.partition(":")
    truths = {"true": True, "false": False}
    parsers = {"int": int, "float": float, "bool": truths.__getitem__, "str": str}
    try:
        return key, parsers[kind if colon else ""](value)  # type: ignore[operator]
    except (KeyError, ValueError):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not KEY=TYPE:VALUE, such as general.name=str:Mine or a.b=bool:true"
        ) from None


def run(arguments: argparse.Namespace) -> None:
    if arguments.threads and arguments.scheduler is not None:
        raise OptionError("--threads does not reach a cluster; set NQK_NUM_THREADS on its workers")
    prepare_process(arguments)
    sources = check_plan_files(arguments)
    result, (*ignored, last) = _quantize(arguments), arguments.format or [""]
    save_plan_files(result, arguments, sources)
    if ignored := [format for format in ignored if format.lower() != last.lower()]:
        note = (
            f"Only the last --format counts, {last}; nothing was written as {', '.join(ignored)}."
        )
        result = replace(result, notes=(*result.notes, note))
    if arguments.json:
        print_json(result)
    else:
        from nqk._cli.quantize_summary import lines

        print(*lines(result), sep="\n")


def _quantize(arguments: argparse.Namespace) -> FileResult:
    tensor_types: dict[str, str] = {}
    for pattern, type_name in arguments.tensor_type:
        tensor_types.setdefault(pattern, type_name)  # The first match wins.
    with ExitStack() as stack:
        executor, progress = None, stack.enter_context(staged_progress())
        if arguments.scheduler is not None:
            executor = stack.enter_context(cluster_executor(arguments.scheduler))
        return nqk.quantize_file(
            arguments.source,
            arguments.destination,
            arguments.format[-1] if arguments.format else None,
            size=arguments.size,
            bits=arguments.bits,
            types=arguments.types,
            measurements=arguments.measurements,
            block=arguments.block,
            symmetric=arguments.symmetric,
            search_scales=arguments.search_scales,
            include=arguments.include,
            exclude=arguments.exclude,
            executor=executor,
            pure=arguments.pure,
            imatrix=arguments.imatrix,
            tensor_types=tensor_types,
            token_embedding_type=arguments.token_embedding_type,
            output_tensor_type=arguments.output_tensor_type,
            allow_requantize=arguments.allow_requantize,
            leave_output_tensor=arguments.leave_output_tensor,
            include_weights=arguments.include_weights,
            exclude_weights=arguments.exclude_weights,
            override_kv=dict(arguments.override_kv),
            prune_layers=arguments.prune_layers,
            keep_split=arguments.keep_split,
            split_max_size=arguments.split_max_size,
            dry_run=arguments.dry_run,
            force=arguments.force,
            progress=partial(progress, "Quantizing"),
            calibrate=arguments.calibrate,
            samples=arguments.samples,
            context=arguments.context,
            seed=arguments.seed,
            damp=arguments.damp,
            calibration_progress=progress,
            revision=arguments.revision,
        )
