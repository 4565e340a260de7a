"""`nqk quantize` as a whole process: its time beside llama-quantize's, and its private memory.

With no MODEL, a Llama of 1.1 billion random bfloat16 weights is generated. Private memory is the
peak of Linux's RssAnon, read every 10 ms. It leaves out the children that compile in a cold run.
"""

import argparse
import filecmp
import math
import os
import statistics
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import gguf

from benchmarks.processes import NQK_QUANTIZE, in_turns, measure
from benchmarks.publish import whole_files
from benchmarks.publish.pages import add_publish_flag
from benchmarks.saved import setting_here
from benchmarks.timing import Contender, Contest
from benchmarks.work.blocks import encode
from devtools import gguf_models as models
from devtools.llama_cpp import program, version
from nqk import set_num_threads
from nqk._containers.gguf.model import GgufModel

SIZES = {"layers": 22, "width": 2048, "hidden": 5632, "heads": 32, "kv_heads": 4}
VOCABULARY = 32_000
GENERATED = "Generated, 1.1 billion weights"
TENFOLD = "11 billion zeros in a sparse file, with 655 million in one tensor,"
COLD_GOAL = 2
GOALS = {GENERATED: 12, "SmolLM2-360M-Instruct": 4}
"""How many times as fast as llama-quantize, at Q4_K_M."""
SHARE_OF_KERNELS_GOAL = 0.8
_SIDE = 4096


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, nargs="?", help="a GGUF file to use instead")
    add("--format", default="Q4_K_M", help="a preset (default: %(default)s)")
    add("--threads", type=int, default=os.cpu_count(), help="for both (default: every core)")
    add("--folder", type=Path, help="where to put the files, which are removed at the end")
    add(
        "--tenfold",
        action="store_true",
        help="run nqk alone on ten times the layers and vocabulary, as zeros in a sparse file",
    )
    add("--cold", action="store_true", help="time nqk with an empty kernel cache")
    add("--rounds", type=int, default=5, help="runs of each, in turns (default: %(default)s)")
    add("--name", help="MODEL's name in the table (default: its file's)")
    add_publish_flag(parser)
    arguments = parser.parse_args()
    if arguments.cold and arguments.publish:
        parser.error("only runs with a warm cache are published")
    return arguments


def generate(path: Path) -> Path:
    """Tensors of one shape share their values, which makes no difference to either program."""
    sizes = SIZES | {"vocabulary": VOCABULARY}
    shapes = models.llama_shapes(**sizes)
    values = {shape: models.weights(shape) for shape in set(shapes.values())}
    tensors = {name: values[shape] for name, shape in shapes.items()}
    return models.save(path, tensors, lambda writer: models.describe_llama(writer, **sizes))


def generate_tenfold(path: Path) -> Path:
    sizes = SIZES | {"layers": 10 * SIZES["layers"], "vocabulary": 10 * VOCABULARY}

    def describe(writer: gguf.GGUFWriter) -> None:
        models.describe_llama(writer, **sizes)

    return models.save_hollow(path, models.llama_shapes(**sizes), describe)


def kernel_ratio(output: Path) -> float:
    """ggml's time over nqk's for the file's types, each timed as in `make bench`."""
    weights, totals = Counter[str](), Counter[str]()
    for tensor in GgufModel(output).tensors:
        weights[tensor.type.name.lower()] += tensor.size * tensor.type.is_quantized
    for format, count in (+weights).items():
        turns = {name: Contender(setup(_SIDE)) for name, setup in encode(format).contenders.items()}
        for name, seconds in Contest(turns).finish().items():
            totals[name] += count * statistics.median(seconds)
    return totals["ggml"] / totals["nqk"] if totals else math.nan


def _verdict(figure: float, goal: float | None) -> str:
    return f"; goal {goal}: {'met' if figure >= goal else 'MISSED'}" if goal else ""


def _print_ratios(row: whole_files.Row, kernels: float) -> None:
    goal = GOALS.get(row.model) if row.format == "Q4_K_M" else None
    share, share_goal = row.ratio / kernels, row.model == GENERATED and SHARE_OF_KERNELS_GOAL
    print(f"nqk is {row.ratio:.1f} times as fast{_verdict(row.ratio, goal)}")
    print(f"That is {share:.2f} of its kernels' {kernels:.1f}{_verdict(share, share_goal)}")


def main(arguments: argparse.Namespace, folder: Path) -> None:
    make, name = (generate_tenfold, TENFOLD) if arguments.tenfold else (generate, GENERATED)
    model = arguments.model or make(folder / "model.gguf")
    name = arguments.name or (model.stem if arguments.model else name)
    sizes = [tensor.size for tensor in GgufModel(model).tensors]
    print(f"{sum(sizes):,} weights, at most {max(sizes):,} in a tensor")
    print(f"{arguments.format} on {arguments.threads} threads")
    set_num_threads(arguments.threads)
    ours, theirs = folder / "nqk.gguf", folder / "llama.gguf"
    nqk = *NQK_QUANTIZE, "--format", arguments.format, "--threads", arguments.threads
    # The first run fills the caches of kernels and of pages. A small model does for the kernels.
    small = models.save_llama(folder / "small.gguf", "float16") if arguments.tenfold else None
    measure(*nqk, small or model, ours)
    if arguments.cold:
        os.environ["NQK_CACHE_DIR"] = str(folder / "kernels")
    rounds = 1 if arguments.cold or arguments.tenfold else arguments.rounds
    commands = {"nqk": (ours, (*nqk, model, ours))}
    if not arguments.tenfold:
        peer = program("llama-quantize"), model, theirs, arguments.format, arguments.threads
        commands["llama-quantize"] = theirs, peer
    costs = in_turns(commands, rounds)
    seconds, memory = ({who: cost[i] for who, cost in costs.items()} for i in range(2))
    row = whole_files.Row(name, arguments.format, setting_here(None).text, seconds, memory)
    if not arguments.tenfold:
        if not filecmp.cmp(ours, theirs, shallow=False):
            raise SystemExit("The two files differ")
        print("The two files are equal")
        if arguments.cold:
            verdict = "met" if 1 / row.ratio <= COLD_GOAL else "MISSED"
            print(f"nqk takes {1 / row.ratio:.2f} times as long; goal {COLD_GOAL}x: {verdict}")
            return
        _print_ratios(row, kernels := kernel_ratio(ours))
        row = replace(
            row, setting=f"{row.setting}, beside llama.cpp {version()}", kernel_ratio=kernels
        )
    if arguments.publish:
        whole_files.RESULTS.publish([row])


if __name__ == "__main__":
    options = parse_arguments()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        main(options, Path(scratch))
