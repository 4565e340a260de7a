"""`make demo`: writes one model in three sizes, and shows what each costs."""

import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

USUAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRESETS = {
    "Q8_0": "build/demo-q8_0.gguf",
    "Q4_K_M": "build/demo.gguf",
    "Q4_0": "build/demo-q4_0.gguf",
}
HUB_IS_SILENT = 3


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def quantize(model: str, out: str, format: str, options: list[str]) -> dict:
    arguments = ["quantize", model, out, "--format", format, *options]
    say(f"$ nqk {shlex.join(arguments)}")
    start, command = time.perf_counter(), [sys.executable, "-m", "nqk", *arguments]
    output = subprocess.check_output([*command, "--force", "--json"])
    return json.loads(output) | {"seconds": time.perf_counter() - start}


def show(model: str, options: list[str]) -> None:
    is_one_file = model.endswith(".safetensors")
    outputs = {"bfloat16": "build/demo.safetensors"} if is_one_file else PRESETS
    results = [quantize(model, out, format, options) for format, out in outputs.items()]
    print(f"\n{'Format':<9}{'MB':>7}{'Error':>8}{'Seconds':>9}")
    print(f"{'original':<9}{results[0]['source_file_bytes'] / 1e6:>7.1f}")
    for result in results:
        size, error = result["file_bytes"] / 1e6, result["relative_error"] or 0
        print(f"{result['format']:<9}{size:>7.1f}{error:>8.1%}{result['seconds']:>9.1f}")
    print(
        "\nError is the weights' RMS error. A first run's seconds include compiling and downloads."
    )
    if is_one_file:
        print(f"See what other formats cost:\n  .venv/bin/nqk report {shlex.quote(model)}")
    else:
        run = f"build/llama.cpp/bin/llama-cli -m {PRESETS['Q4_K_M']}"
        print(f"Talk to it in llama.cpp:\n  make llama-cpp && {run}")


def main() -> None:
    model, *options = sys.argv[1:]
    model = model or USUAL_MODEL
    if model == USUAL_MODEL:
        say(f"Quantizing {model}, which is a download of 270 MB the first time.")
    try:
        show(model, options)
    except subprocess.CalledProcessError as failure:
        if (failure.returncode, model) != (HUB_IS_SILENT, USUAL_MODEL):
            sys.exit(failure.returncode)
        from devtools.generate_checkpoint import generate

        say("No network: using a small generated model instead, which talks nonsense.")
        generate(folder := Path("build/generated"))
        show(str(folder), options)


if __name__ == "__main__":
    main()
