"""The time of a calibrated release of three sizes, beside that of the middle size alone.

The model is a generated Llama, of 1.1 billion random bfloat16 weights at 22 layers. Times are of
whole processes, after a small run that fills the kernel cache.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.processes import NQK_QUANTIZE, in_turns, job_here, job_results, measure
from benchmarks.publish.pages import add_publish_flag
from benchmarks.quantize_gguf import SIZES, VOCABULARY
from devtools import SAMPLE_TEXT
from devtools.gguf_models import describe_llama, llama_shapes, save, save_llama, weights

BITS = "3.2", "4.3", "5.5"
GOAL = 2
RESULTS = job_results("release")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--layers", type=int, default=SIZES["layers"], help="(default: %(default)s)")
    add("--width", type=int, default=SIZES["width"], help="(default: %(default)s)")
    add("--samples", type=int, default=64, help="sequences (default: %(default)s)")
    add("--context", type=int, default=512, help="tokens in each (default: %(default)s)")
    add("--folder", type=Path, help="where to put the files, which are removed at the end")
    add_publish_flag(parser)
    return parser.parse_args()


def generate(path: Path, layers: int, width: int, context: int) -> Path:
    """Each role has one matrix for all the layers, which changes none of the work."""
    sizes = SIZES | {"layers": layers, "width": width, "hidden": width * 11 // 4}
    sizes["vocabulary"] = VOCABULARY
    shapes = llama_shapes(**sizes)
    roles = {
        name.split(".", 2)[-1] if name.startswith("blk.") else name: s for name, s in shapes.items()
    }
    values = {role: weights(shape, seed=seed) for seed, (role, shape) in enumerate(roles.items())}
    tensors = {n: values[n.split(".", 2)[-1] if n.startswith("blk.") else n] for n in shapes}
    print(f"{sum(tensor.size for tensor in tensors.values()):,} weights")
    return save(path, tensors, lambda writer: describe_llama(writer, context=context, **sizes))


def main(arguments: argparse.Namespace, folder: Path) -> None:
    samples, context = arguments.samples, arguments.context
    sample = SAMPLE_TEXT.read_text(encoding="utf-8")
    # The vocabulary spells a byte with a token.
    (text := folder / "text.txt").write_text(
        sample * (1 + samples * context // len(sample)), "utf-8"
    )
    nqk = *NQK_QUANTIZE, "--calibrate", text
    small = "--samples", 4, "--context", 32, "--bits", ",".join(BITS)
    measure(*nqk, *small, save_llama(folder / "small.gguf"), f"{folder}/small/")
    model = generate(folder / "model.gguf", arguments.layers, arguments.width, context)
    nqk += "--samples", samples, "--context", context, model
    file, release = folder / "one.gguf", folder / "release"
    commands = {
        "One size": (file, [*nqk, file, "--bits", BITS[1]]),
        "Three sizes": (release, [*nqk, f"{release}/", "--bits", ",".join(BITS)]),
    }
    costs = in_turns(commands, 1)
    job = (
        f"One run each, with {samples} sequences of {context} tokens and a generated Llama of"
        f" {arguments.layers} blocks of width {arguments.width}"
    )
    RESULTS.report([job_here(job, costs)], arguments.publish)
    (one, _), (three, _) = costs.values()
    ratio = three / one
    print(f"Three sizes over one: {ratio:.2f}; goal {GOAL}: {'MISSED' if ratio > GOAL else 'met'}")


if __name__ == "__main__":
    options = parse_arguments()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        main(options, Path(scratch))
