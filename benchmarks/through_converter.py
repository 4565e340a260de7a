"""`nqk quantize --llama-cpp`, beside llama.cpp's converter followed by llama-quantize.

With no MODEL, an OLMo of 1.1 billion random bfloat16 weights is generated, with GPT-2's vocabulary.
nqk has no record for that family. Times are of whole processes, and nqk's is a median.
"""

import argparse
import filecmp
import json
import os
import sys
import tempfile
from pathlib import Path

from safetensors.numpy import save_file

from benchmarks.checkpoint_to_gguf import BILLION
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
from devtools.llama_cpp import in_checkout, program, version
from nqk._containers.gguf.metadata import decoded
from nqk._containers.gguf.model import GgufModel

GOAL, RUNS = 4, 3
RESULTS = job_results("converter")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", help="a bfloat16 folder to use instead")
    add("--format", default="Q4_K_M", help="a preset (default: %(default)s)")
    add("--layers", type=int, default=21, help="of the generated model (default: %(default)s)")
    add("--folder", type=Path, help="where to put the files, which are removed at the end")
    add_publish_flag(parser)
    return parser.parse_args()


def generate(folder: Path, layers: int) -> Path:
    """The converter takes only a vocabulary that it knows, and the checkout has GPT-2's."""
    known = GgufModel(in_checkout("models/ggml-vocab-gpt-2.gguf")).metadata
    tokens, merges = (decoded(known, f"tokenizer.ggml.{key}") for key in ("tokens", "merges"))
    olmo = {"model_type": "olmo", "architectures": ["OlmoForCausalLM"], "vocab_size": len(tokens)}
    shapes = describe_llama(folder, layers, 2048, **BILLION | olmo)
    tokenizer = json.loads((file := folder / "tokenizer.json").read_bytes())
    vocabulary = {token: id for id, token in enumerate(tokens)}
    tokenizer["model"] |= {"vocab": vocabulary, "merges": merges}
    file.write_text(json.dumps(tokenizer), encoding="utf-8")
    # OLMo's own class would add a padding token, for which the embedding has no row.
    settings = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")
    values = {shape: weights(shape, dtype="bfloat16") for shape in set(shapes.values())}
    matrices = {name: values[shape] for name, shape in shapes.items() if len(shape) == 2}
    save_file(matrices, folder / "model.safetensors")  # Its norms have no weights.
    return folder


def main(arguments: argparse.Namespace, folder: Path) -> None:
    model, preset = (
        arguments.model or generate(folder / "model", arguments.layers),
        arguments.format,
    )
    # pip compiles what it installs, but not every installer does. Both sides import torch.
    os.environ |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    ours, floats, theirs = (folder / f"{name}.gguf" for name in ("ours", "floats", "theirs"))
    converter = in_checkout("convert_hf_to_gguf.py")
    nqk = *NQK_QUANTIZE, model, ours, "--format", preset, "--llama-cpp", converter.parent
    measure(*nqk)  # It fills the caches of kernels, of bytecode and of pages.
    convert = sys.executable, converter, model, "--outtype", "bf16", "--outfile", floats
    quantize = program("llama-quantize"), floats, theirs, preset, os.cpu_count()
    steps = in_turns({"converter": (floats, convert), "llama-quantize": (theirs, quantize)}, 1)
    seconds, peaks = zip(*steps.values(), strict=True)
    costs = {"The converter, then llama-quantize": (sum(seconds), max(peaks))}
    costs |= in_turns({"nqk": (ours, nqk)}, RUNS)
    if not filecmp.cmp(ours, theirs, shallow=False):
        raise SystemExit("The files differ")
    size = weights_in_words(sum(tensor.size for tensor in GgufModel(ours).tensors))
    name = arguments.model or "a generated OLMo"
    job = f"{preset} from {name} of {size}, with llama.cpp {version()}"
    RESULTS.report([job_here(job, costs)], arguments.publish)
    ratio = sum(seconds) / costs["nqk"][0]
    print(f"{ratio:.2f} times as fast; goal {GOAL}: {'MISSED' if ratio < GOAL else 'met'}")


if __name__ == "__main__":
    options = parse_arguments()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        main(options, Path(scratch))
