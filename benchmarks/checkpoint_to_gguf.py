"""`nqk quantize` from a checkpoint to GGUF, beside its own run from a GGUF file of floats.

With no MODEL, a Llama of 1.1 billion random bfloat16 weights is generated. Times are of whole
processes, and medians of alternating runs.
"""

import argparse
import filecmp
import tempfile
from collections.abc import Mapping
from pathlib import Path

from safetensors.numpy import save_file

from benchmarks.processes import (
    NQK_QUANTIZE,
    in_turns,
    job_here,
    job_results,
    measure,
    weights_in_words,
)
from benchmarks.publish.pages import add_publish_flag
from devtools.generate_checkpoint import describe_llama
from devtools.gguf_models import weights
from nqk._containers.gguf.model import GgufModel

BILLION = {"intermediate_size": 5632, "vocab_size": 32_000, "tie_word_embeddings": False}
BILLION |= {"num_attention_heads": 32, "num_key_value_heads": 4}
GOAL, RUNS = 1.2, 3
RESULTS = job_results("checkpoint")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", help="a bfloat16 folder or hub name to use instead")
    add("--format", default="Q4_K_M", help="a preset (default: %(default)s)")
    add("--folder", type=Path, help="where to put the files, which are removed at the end")
    add("--layers", type=int, default=22, help="of the generated model (default: %(default)s)")
    add_publish_flag(parser)
    return parser.parse_args()


def generate_llama(folder: Path, layers: int) -> Mapping[str, tuple[int, ...]]:
    """Returns the tensors' shapes. Those of one shape share their values, which changes no time."""
    shapes = describe_llama(folder, layers, 2048, **BILLION)
    values = {shape: weights(shape, dtype="bfloat16") for shape in set(shapes.values())}
    save_file({name: values[shape] for name, shape in shapes.items()}, folder / "model.safetensors")
    return shapes


def main(arguments: argparse.Namespace, folder: Path) -> None:
    nqk, preset = (*NQK_QUANTIZE, "--format"), arguments.format
    floats, one, two = (folder / f"{name}.gguf" for name in ("floats", "one", "two"))
    if not (model := arguments.model):
        generate_llama(model := folder / "model", arguments.layers)
    measure(*nqk, "BF16", model, floats)
    measure(*nqk, preset, model, one)  # It fills the caches of kernels and of pages.
    commands = {
        "From BF16 GGUF": (two, [*nqk, preset, floats, two]),
        "From the checkpoint": (one, [*nqk, preset, model, one]),
    }
    costs = in_turns(commands, RUNS)
    if not filecmp.cmp(one, two, shallow=False):
        raise SystemExit("The files differ")
    size = weights_in_words(sum(tensor.size for tensor in GgufModel(floats).tensors))
    name = arguments.model or "a generated Llama"
    job = f"Medians of {RUNS} runs to {preset} from {name} of {size}"
    RESULTS.report([job_here(job, costs)], arguments.publish)
    (from_gguf, _), (from_checkpoint, _) = costs.values()
    ratio = from_checkpoint / from_gguf
    print(f"{ratio:.2f} times as long; goal {GOAL}: {'MISSED' if ratio > GOAL else 'met'}")


if __name__ == "__main__":
    options = parse_arguments()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        main(options, Path(scratch))
