"""The time and memory of `--bits --calibrate` on a generated Llama, and on one twice as deep."""

import argparse
import tempfile
from pathlib import Path
from time import perf_counter

from devtools import SAMPLE_TEXT
from devtools.gguf_models import save_llama
from devtools.memory import peak_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--context", type=int, default=128)
    arguments = parser.parse_args()
    options = "--bits", 6, "--types", "q4_0,q8_0", "--force", "--calibrate", SAMPLE_TEXT
    sizes = "--samples", arguments.samples, "--context", arguments.context
    with tempfile.TemporaryDirectory() as scratch:
        source, destination = Path(scratch, "source.gguf"), Path(scratch, "quantized.gguf")
        # The first run is not shown, since compiling the kernels takes memory too.
        for run, layers in enumerate((1, arguments.layers, 2 * arguments.layers)):
            save_llama(source, layers=layers, width=arguments.width, hidden=2 * arguments.width)
            start, size = perf_counter(), source.stat().st_size
            peak = peak_bytes(source, destination, *options, *sizes)
            if run:
                cost = f"{perf_counter() - start:.0f} s, peak {peak / 1e6:.0f} MB"
                print(f"{layers} blocks, a file of {size / 1e6:.0f} MB: {cost}")


if __name__ == "__main__":
    main()
