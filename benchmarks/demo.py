"""`make demo`: fits a model into the size of llama.cpp's usual preset, and compares the two."""

import shlex
import subprocess
import sys
from pathlib import Path

from devtools import ROOT

USUAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRESET_FILE, FITTED_FILE = "build/demo-q4_k_m.gguf", "build/demo.gguf"
TEXT = ROOT / "devtools/sample_text.txt"
HUB_IS_SILENT = 3


def nqk(*arguments: str, is_quiet: bool = False) -> None:
    print(f"$ nqk {shlex.join(arguments)}", flush=True)
    output = subprocess.DEVNULL if is_quiet else None
    subprocess.run([sys.executable, "-m", "nqk", *arguments], stdout=output, check=True)


def show(model: str, options: list[str]) -> None:
    print("\n1. Write Q4_K_M, the usual preset of llama.cpp.")
    nqk("quantize", model, PRESET_FILE, "--format", "Q4_K_M", "--force", is_quiet=True)
    size = Path(PRESET_FILE).stat().st_size
    print(f"\n2. Let nqk choose each tensor's type, within the same {size / 1e6:.1f} MB.")
    nqk("quantize", model, FITTED_FILE, "--size", str(size), "--force", *options)
    print("\n3. Run both beside the original. Less KL divergence is better.")
    nqk("compare", model, PRESET_FILE, FITTED_FILE, "--text", str(TEXT))
    if not options:
        print("\nFor less error at that size, in a much longer run: make demo ARGS=--calibrate")


def main() -> None:
    model, *options = sys.argv[1:]
    model = model or USUAL_MODEL
    if model == USUAL_MODEL:
        print(f"The model is {model}, a download of 270 MB the first time.")
    try:
        show(model, options)
    except subprocess.CalledProcessError as failure:
        if (failure.returncode, model) != (HUB_IS_SILENT, USUAL_MODEL):
            sys.exit(failure.returncode)
        from devtools.generate_checkpoint import generate

        print("\nNo network: a small generated model stands in, so the figures mean little.")
        generate(folder := Path("build/generated"))
        show(str(folder), options)


if __name__ == "__main__":
    main()
