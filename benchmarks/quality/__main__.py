"""Quantizes one model in several ways, and prints their times and KL divergences.

A case is PRESET:WAY. The peer is `llama-quantize --imatrix` at that preset. PRESET-pure is pure
with a Q8_0 embedding, and PRESET-f16 keeps the embedding and the head in F16. Finished steps are
kept in --work and not repeated, so name a new folder for a new measurement.
"""

import argparse
import re
from pathlib import Path

import nqk
from benchmarks.quality import texts
from benchmarks.quality.generated import save_blocks
from benchmarks.quality.results import TABLES, Row
from benchmarks.quality.runs import Runs
from benchmarks.saved import setting_here
from devtools import llama_cpp
from nqk._calibration.settings import CONTEXT, SAMPLES
from nqk._containers.gguf.model import GgufModel
from nqk._inference.gguf_tokenizer import gguf_tokenizer

_ENDINGS = {
    "": (),
    "pure": ("--pure", "--token-embedding-type", "q8_0"),
    "f16": ("--token-embedding-type", "f16", "--output-tensor-type", "f16"),
}
_WAYS = {
    "imatrix": "the same preset and importance matrix",
    "calibrate": "the same preset, calibrated on the same text",
    "own": "the same preset, calibrated on the model's own text",
    "size": "--size of the peer's file, calibrated",
    "size-own": "the same, on the model's own text",
    "size-imatrix": "--size with the importance matrix, and no torch",
    "size-alone": "--size with nothing else; the peer has no matrix either",
    "auto-round-N": "AutoRound's export of the same preset, with N iterations",
}


def parse_arguments() -> argparse.Namespace:
    ways = "; ".join(f"{name}: {meaning}" for name, meaning in _WAYS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The ways are {ways}.")
    add = parser.add_argument
    add("gguf", type=Path, help="the model, in BF16 or F16; or as in 2048x8192, two blocks")
    add("cases", nargs="+", help="such as Q4_K_M:size")
    add("--calibration", type=Path, required=True, help="prose, which is mixed with code")
    add("--evaluation", type=Path, action="append", default=[], help="a further text to judge on")
    add("--work", type=Path, default=Path("build/quality"))
    add("--checkpoint", type=Path, help="the model's folder, for AutoRound")
    add("--name", help="the model's, in the tables")
    add("--publish", choices=TABLES, action="append", default=[], help="a table of the manual")
    add("--samples", type=int, default=SAMPLES)
    add("--context", type=int, default=CONTEXT)
    add("--chunks", type=int, default=8, help="to judge on, from each text; 0 only times")
    add("--threads", type=int, default=nqk.get_num_threads())
    return parser.parse_args()


def write_texts(arguments: argparse.Namespace) -> tuple[Path, list[Path]]:
    """The one to calibrate on, and those to judge on."""

    def mixed() -> str:
        tokenizer = gguf_tokenizer(GgufModel(arguments.gguf).metadata, arguments.gguf)
        text = texts.mixed_with_code(arguments.calibration.read_text(encoding="utf-8"))
        return texts.cut_to(text, arguments.samples * arguments.context, tokenizer)

    contents = {"mixed": mixed, "code": texts.other_code, "manual": texts.python_manual}
    paths = {name: arguments.work / f"{name}.txt" for name in contents}
    for name in (name for name, path in paths.items() if not path.exists()):
        paths[name].write_text(contents[name](), encoding="utf-8")
    return paths.pop("mixed"), [*arguments.evaluation, *paths.values()]


def options_for(way: str, preset: list[str], peer: Path, runs: Runs, text: Path) -> list[object]:
    aim = ["--size", peer.stat().st_size] if way.startswith("size") else preset
    if way.endswith("imatrix"):
        return [*aim, "--imatrix", runs.imatrix(text)[0]]
    calibrating = runs.calibrating(None if way.endswith("own") else text)
    return aim if way == "size-alone" else [*aim, *calibrating]


def measure(
    case: str, arguments: argparse.Namespace, runs: Runs, text: Path, judges: list[Path]
) -> Row:
    name, _, way = case.partition(":")
    iterations = re.fullmatch(r"auto-round-(\d+)", way)
    if not iterations and way not in _WAYS:
        raise SystemExit(f"{case}: after the colon comes one of {', '.join(_WAYS)}")
    format, _, ending = name.partition("-")
    if (options := _ENDINGS.get(ending)) is None:
        raise SystemExit(f"{case}: a preset may end with -pure or -f16")
    has_matrix = way != "size-alone"
    peer = runs.peer(name, format, options, text if has_matrix else None)
    if iterations:
        ours, seconds, peak = runs.auto_round(arguments.checkpoint, name, int(iterations[1]), text)
    else:
        options_of_ours = options_for(way, ["--format", format, *options], peer, runs, text)
        ours, seconds, peak = runs.ours(f"nqk-{name}-{way}.gguf", *options_of_ours)
    setting = f"{setting_here(None).cpu}, {runs.threads} threads, llama.cpp {llama_cpp.version()}"
    return Row(
        *(arguments.name or runs.gguf.stem, name, way, setting, runs.samples * runs.context),
        *(seconds, runs.imatrix(text)[1] if has_matrix else None, peak),
        *(model.stat().st_size for model in (peer, ours)),
        *(
            {judge.stem: runs.divergence(model, judge) for judge in judges}
            for model in (peer, ours)
        ),
    )


def main() -> None:
    arguments = parse_arguments()
    arguments.work.mkdir(parents=True, exist_ok=True)
    if widths := re.fullmatch(r"(\d+)x(\d+)", str(arguments.gguf)):
        arguments.gguf = arguments.work / f"{widths[0]}.gguf"
        if not arguments.gguf.exists():
            save_blocks(arguments.gguf, *map(int, widths.groups()), arguments.context)
    sizes = arguments.threads, arguments.samples, arguments.context, arguments.chunks
    runs, (text, judges) = Runs(arguments.work, arguments.gguf, *sizes), write_texts(arguments)
    judges = judges if arguments.chunks else []
    rows = [measure(case, arguments, runs, text, judges) for case in arguments.cases]
    for name in TABLES if judges else ["time"]:
        TABLES[name].report(rows, name in arguments.publish)
        print()


if __name__ == "__main__":
    main()
