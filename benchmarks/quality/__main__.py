"""Quantizes one model in several ways, and prints each one's KL divergence over its peer's.

A case is PRESET:WAY. The peer is `llama-quantize --imatrix` at that preset. PRESET-pure is pure
with a Q8_0 embedding, and PRESET-f16 keeps the embedding and the head in F16. Finished steps are
kept in --work and not repeated, so name a new folder for a new measurement.
"""

import argparse
from pathlib import Path

import nqk
from benchmarks.quality import texts
from benchmarks.quality.results import Row, draw, table
from benchmarks.quality.runs import Runs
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
    "size-blocks": "as size, with the embedding and the head kept at the peer's types",
    "size-imatrix": "--size with the importance matrix, and no torch",
    "size-alone": "--size with nothing else; the peer has no matrix either",
}


def parse_arguments() -> argparse.Namespace:
    ways = "; ".join(f"{name}: {meaning}" for name, meaning in _WAYS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The ways are {ways}.")
    add = parser.add_argument
    add("gguf", type=Path, help="the model, in BF16 or F16")
    add("cases", nargs="+", help="such as Q4_K_M:size")
    add("--calibration", type=Path, required=True, help="prose, which is mixed with code")
    add("--evaluation", type=Path, action="append", default=[], help="a further text to judge on")
    add("--work", type=Path, default=Path("build/quality"))
    add("--chart", type=Path, help="an image of KL against size to draw")
    add("--samples", type=int, default=SAMPLES)
    add("--context", type=int, default=CONTEXT)
    add("--chunks", type=int, default=8, help="to judge on, from each text")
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
    size = ["--size", peer.stat().st_size]
    types = {tensor.name: tensor.type.name for tensor in GgufModel(peer).tensors}
    tables = (name for name in ("token_embd.weight", "output.weight") if name in types)
    return {
        "imatrix": [*preset, "--imatrix", runs.imatrix(text)],
        "calibrate": [*preset, *runs.calibrating(text)],
        "own": [*preset, *runs.calibrating(None)],
        "size": [*size, *runs.calibrating(text)],
        "size-own": [*size, *runs.calibrating(None)],
        "size-blocks": [
            *size,
            *(f"--tensor-type=^{n}={types[n]}" for n in tables),
            *runs.calibrating(text),
        ],
        "size-imatrix": [*size, "--imatrix", runs.imatrix(text)],
        "size-alone": size,
    }[way]


def measure(case: str, runs: Runs, text: Path, judges: list[Path]) -> Row:
    name, _, way = case.partition(":")
    if way not in _WAYS:
        raise SystemExit(f"{case}: after the colon comes one of {', '.join(_WAYS)}")
    format, _, ending = name.partition("-")
    if (options := _ENDINGS.get(ending)) is None:
        raise SystemExit(f"{case}: a preset may end with -pure or -f16")
    peer = runs.peer(name, format, options, None if way == "size-alone" else text)
    options_of_ours = options_for(way, ["--format", format, *options], peer, runs, text)
    ours, seconds = runs.ours(f"nqk-{name}-{way}.gguf", *options_of_ours)
    figures = ([runs.divergence(model, judge) for judge in judges] for model in (peer, ours))
    return Row(name, way, seconds, peer.stat().st_size, ours.stat().st_size, *figures)


def main() -> None:
    arguments = parse_arguments()
    arguments.work.mkdir(parents=True, exist_ok=True)
    sizes = arguments.threads, arguments.samples, arguments.context, arguments.chunks
    runs, (text, judges) = Runs(arguments.work, arguments.gguf, *sizes), write_texts(arguments)
    rows = [measure(case, runs, text, judges) for case in arguments.cases]
    print(*table(rows, [judge.stem for judge in judges]), sep="\n")
    if arguments.chart:
        draw(rows, arguments.chart)


if __name__ == "__main__":
    main()
