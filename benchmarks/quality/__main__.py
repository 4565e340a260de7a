"""Calibrates one model in several formats, and prints each one's error beside its peer's.

Finished steps are kept in --work and not repeated, so name a new folder for a new measurement.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import nqk
from benchmarks.quality import texts
from benchmarks.quality.results import Row, draw, table
from benchmarks.quality.runs import Runs
from nqk._calibration.settings import CONTEXT, SAMPLES
from nqk._files.gguf.model import GgufModel
from nqk._inference.gguf_tokenizer import gguf_tokenizer
from nqk._inference.text import read_text

_PURE = ("--pure", "--token-embedding-type", "q8_0")
# The name, the format with its options, nqk's text, the peer's text and the goal.
_GGUF_CASES = [
    ("Q4_0", "Q4_0", _PURE, "mixed", "mixed", 0.5),
    ("Q4_0, self-sampled text", "Q4_0", _PURE, "own", "mixed", 0.55),
    ("Q4_0, prose alone", "Q4_0", _PURE, "prose", "prose", 1),
    *((name, name, (), "mixed", "mixed", 0.65) for name in ("Q4_K_M", "Q3_K_M", "IQ4_NL")),
]
_INT4 = "int4 checkpoint"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("gguf", type=Path, help="the model, in BF16 or F16")
    add("--checkpoint", help="the same model as a folder or a hub name, for the int4 case")
    add("--calibration", type=Path, required=True, help="prose to calibrate on")
    add("--evaluation", type=Path, required=True, help="other prose, to judge on")
    add("--work", type=Path, default=Path("build/quality"))
    names = [*(name for name, *_ in _GGUF_CASES), _INT4]
    add("--only", action="append", choices=names, help="one case; may be repeated")
    add("--chart", type=Path, help="an image to draw")
    add("--samples", type=int, default=SAMPLES)
    add("--context", type=int, default=CONTEXT)
    add("--chunks", type=int, default=16, help="to judge on, from each text")
    add("--threads", type=int, default=nqk.get_num_threads())
    return parser.parse_args()


def write_texts(arguments: argparse.Namespace) -> dict[str, Path]:
    tokenizer = gguf_tokenizer(GgufModel(arguments.gguf).metadata, arguments.gguf)
    prose, tokens = read_text(arguments.calibration), arguments.samples * arguments.context
    contents = {
        "prose": lambda: texts.cut_to(prose, tokens, tokenizer),
        "mixed": lambda: texts.cut_to(texts.mixed_with_code(prose), tokens, tokenizer),
        "evaluation": lambda: read_text(arguments.evaluation),
        "manual": texts.python_manual,
    }
    paths = {name: arguments.work / f"{name}.txt" for name in contents}
    for name in (name for name, path in paths.items() if not path.exists()):
        paths[name].write_text(contents[name](), encoding="utf-8")
    return paths


def tensor_types(path: Path) -> dict[str, str]:
    return {tensor.name: tensor.stored_as for tensor in GgufModel(path).tensors}


def measure(arguments: argparse.Namespace, runs: Runs, paths: dict[str, Path]) -> Iterator[Row]:
    judges = paths["evaluation"], paths["manual"]
    for name, format, options, text, peer_text, goal in _GGUF_CASES:
        if name not in (arguments.only or [name]):
            continue
        peer = runs.peer(format, options, paths[peer_text])
        ours, times = runs.ours(
            runs.gguf,
            f"nqk-{format}-{text}.gguf",
            *("--format", format, *options, *runs.calibrating(paths.get(text))),
        )
        if tensor_types(ours) != tensor_types(peer):
            raise SystemExit(f"{ours} and {peer} differ in their tensors' types")
        seconds, theirs = times["seconds"], runs.imatrix(paths[peer_text])[1]
        print(
            f"{name}: {seconds:.0f} s, {seconds / theirs:.2f} times llama-imatrix's {theirs:.0f} s;"
            f" {times['kernel_seconds'] / seconds:.1%} of it in kernels"
        )
        figures = (
            [runs.judged(m, judge)["kl_divergence"] for judge in judges] for m in (peer, ours)
        )
        yield Row(name, goal, *figures)
    if (source := arguments.checkpoint) and _INT4 in (arguments.only or [_INT4]):
        options = "--format", "int4", "--block", 32
        plain, _ = runs.ours(source, "plain-int4", *options)
        ours, _ = runs.ours(source, "nqk-int4", *options, *runs.calibrating(paths["mixed"]))
        figures = (
            [runs.compared(source, m, j)["kl_divergence"] for j in judges] for m in (plain, ours)
        )
        yield Row(_INT4, 0.5, *figures)


def main() -> None:
    arguments = parse_arguments()
    arguments.work.mkdir(parents=True, exist_ok=True)
    sizes = arguments.threads, arguments.samples, arguments.context, arguments.chunks
    runs = Runs(arguments.work, arguments.gguf, *sizes)
    rows = list(measure(arguments, runs, write_texts(arguments)))
    print("", *table(rows), sep="\n")
    if arguments.chart:
        draw(rows, arguments.chart)


if __name__ == "__main__":
    main()
