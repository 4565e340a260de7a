"""What a LoRA adapter on every linear layer adds to the time and memory of `nqk quantize`.

The base is a Llama of 1.1 billion random bfloat16 weights. Times are of whole processes, and
medians of alternating runs.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.checkpoint_to_gguf import generate_llama
from benchmarks.processes import (
    NQK_QUANTIZE,
    in_turns,
    job_here,
    job_results,
    measure,
    weights_in_words,
)
from benchmarks.publish.pages import add_publish_flag
from devtools.gguf_models import weights

MOST_TIME, MOST_BYTES = 0.3, 100e6
RESULTS = job_results("adapter")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--format", default="Q4_K_M", help="a preset (default: %(default)s)")
    add("--rank", type=int, default=16, help="the adapter's (default: %(default)s)")
    add("--dora", action="store_true", help="give the adapter DoRA's magnitudes")
    add("--layers", type=int, default=22, help="the base's (default: %(default)s)")
    add("--runs", type=int, default=3, help="of each (default: %(default)s)")
    add("--folder", type=Path, help="where to put the files, which are removed at the end")
    add_publish_flag(parser)
    return parser.parse_args()


def generate(base: Path, adapter: Path, arguments: argparse.Namespace) -> int:
    """Returns the number of the base's weights."""
    shapes, rank = generate_llama(base, arguments.layers), arguments.rank
    tensors = {}
    for name in (name for name in shapes if name.endswith("_proj.weight")):
        (rows, columns), stem = shapes[name], f"base_model.model.{name.removesuffix('.weight')}"
        tensors[f"{stem}.lora_A.weight"] = weights((rank, columns), dtype="float32")
        tensors[f"{stem}.lora_B.weight"] = weights((rows, rank), dtype="float32")
        if arguments.dora:
            tensors[f"{stem}.lora_magnitude_vector"] = np.ones(rows, np.float32)
    adapter.mkdir()
    save_file(tensors, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "use_dora": arguments.dora}
    config["base_model_name_or_path"] = str(base)
    (adapter / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")
    return sum(map(math.prod, shapes.values()))


def main(arguments: argparse.Namespace, folder: Path) -> None:
    base, adapter, output = folder / "base", folder / "adapter", folder / "out.gguf"
    size = weights_in_words(generate(base, adapter, arguments))
    nqk = *NQK_QUANTIZE, "--format", arguments.format
    measure(*nqk, adapter, output)  # It fills the caches of kernels and of pages.
    merged = f"With a {'DoRA' if arguments.dora else 'LoRA'} of rank {arguments.rank}"
    sources = {"The base alone": base, merged: adapter}
    commands = {name: (output, [*nqk, source, output]) for name, source in sources.items()}
    costs = in_turns(commands, arguments.runs)
    job = f"Medians of {arguments.runs} runs to {arguments.format} from a generated Llama of {size}"
    RESULTS.report([job_here(job, costs)], arguments.publish)
    (base_seconds, base_peak), (seconds, peak) = costs.values()
    time, memory = seconds / base_seconds - 1, peak - base_peak
    verdicts = [
        "MISSED" if is_over else "met" for is_over in (time > MOST_TIME, memory > MOST_BYTES)
    ]
    print(f"Time: {time:+.0%}; goal {MOST_TIME:.0%}: {verdicts[0]}")
    print(f"Memory: {memory / 1e6:+.0f} MB; goal {MOST_BYTES / 1e6:.0f} MB: {verdicts[1]}")


if __name__ == "__main__":
    options = parse_arguments()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        main(options, Path(scratch))
