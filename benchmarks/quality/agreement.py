"""The KL divergence of each preset by `nqk compare`, beside that by `llama-perplexity`."""

import argparse
import json
import sys
from pathlib import Path

import nqk
from benchmarks.quality.runs import Runs, run
from nqk._calibration.settings import CONTEXT

_PRESETS = "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "Q3_K_M", "IQ3_XS", "IQ2_M"
_CHUNKS_FOR_THE_MATRIX = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path, help="the model, in BF16 or F16")
    parser.add_argument("text", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/agreement"))
    parser.add_argument("--chunks", type=int, default=4)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    model, text, chunks = arguments.gguf, arguments.text, arguments.chunks
    threads = nqk.get_num_threads()
    runs = Runs(arguments.work, model, threads, _CHUNKS_FOR_THE_MATRIX, CONTEXT, chunks)
    guide = "--imatrix", runs.imatrix(text)[0]
    files = [runs.ours(f"{preset}.gguf", "--format", preset, *guide)[0] for preset in _PRESETS]
    options = "--text", text, "--chunks", chunks, "--json"
    output, *_ = run(sys.executable, "-m", "nqk", "compare", model, *files, *options)
    results, _ = json.JSONDecoder().raw_decode(output)
    print("| Preset | `nqk compare` | `llama-perplexity` | Ratio |\n|---|---|---|---|")
    for preset, file, result in zip(_PRESETS, files, results, strict=True):
        ours, theirs = result["kl_divergence"], runs.divergence(file, text)
        print(f"| {preset} | {ours:.4f} | {theirs:.4f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
