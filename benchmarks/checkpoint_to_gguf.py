"""`nqk quantize` from a checkpoint to GGUF, beside its own run from GGUF and llama-quantize's.

With no MODEL, a Llama of 1.1 billion random bfloat16 weights is generated. Times are of whole
processes, and medians of alternating runs. Private memory is as in `quantize_gguf`.
"""

import argparse
import filecmp
import os
import statistics
import sys
import tempfile
from pathlib import Path

from safetensors.numpy import save_file

from benchmarks.checkpoint_memory import write_sparse
from benchmarks.quantize_gguf import measure
from devtools.generate_checkpoint import describe_llama
from devtools.gguf_models import weights
from devtools.llama_cpp import program

BILLION = {"intermediate_size": 5632, "vocab_size": 32_000, "tie_word_embeddings": False}
BILLION |= {"num_attention_heads": 32, "num_key_value_heads": 4}
MIXTURE = {"intermediate_size": 14336, "vocab_size": 262_144, "num_local_experts": 8}
GOALS = {"from GGUF": 1.2, "llama-quantize": 1 / 5}
RUNS = 5


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", help="a bfloat16 folder or hub name to use instead")
    add("--format", default="Q4_K_M", help="a preset (default: %(default)s)")
    add("--folder", type=Path, help="where to put the files, which are removed at the end")
    add(
        "--tenfold",
        action="store_true",
        help="only the memory, for a Mixtral of ten billion weights that are mostly zeros",
    )
    return parser.parse_args()


def generate(folder: Path) -> Path:
    """Tensors of one shape share their values, which makes no difference to any of the runs."""
    shapes = describe_llama(folder, 22, 2048, **BILLION)
    values = {shape: weights(shape, dtype="bfloat16") for shape in set(shapes.values())}
    save_file({name: values[shape] for name, shape in shapes.items()}, folder / "model.safetensors")
    return folder


def main(arguments: argparse.Namespace, folder: Path) -> None:
    nqk, preset = [sys.executable, "-m", "nqk", "quantize", "--force", "--format"], arguments.format
    one, two, peers = (folder / f"{name}.gguf" for name in ("one", "two", "peer"))
    if arguments.tenfold:
        print(f"{sum(write_sparse(folder / 'model', 6, 4096, **MIXTURE)):,} weights")
        for name in ("first run", "second run"):
            measure(name, *nqk, preset, folder / "model", one)
        return
    model, floats = arguments.model or generate(folder / "model"), folder / "floats.gguf"
    measure(None, *nqk, "BF16", model, floats)
    commands = {
        "one step": [*nqk, preset, model, one],
        "from GGUF": [*nqk, preset, floats, two],
        "llama-quantize": [program("llama-quantize"), floats, peers, preset, os.cpu_count()],
    }
    measure(None, *commands["one step"])  # It fills the caches of kernels and of pages.
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for run in range(RUNS):
        for name in list(commands)[: 2 if run else 3]:
            os.sync()
            seconds[name].append(measure(name, *commands[name]))
    for name, goal in GOALS.items():
        ratio = statistics.median(seconds["one step"]) / statistics.median(seconds[name])
        print(
            f"One step over {name}: {ratio:.3f}; goal {goal}: {'MISSED' if ratio > goal else 'met'}"
        )
    if not all(filecmp.cmp(one, other, shallow=False) for other in (two, peers)):
        raise SystemExit("The files differ")
    print("The three files are equal")


if __name__ == "__main__":
    options = parse_arguments()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        main(options, Path(scratch))
