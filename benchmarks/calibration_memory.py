"""The peak memory of `nqk quantize --calibrate` on a generated Llama, and on one twice as deep."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.checkpoint_memory import peak_bytes
from tests.support.gguf_models import save_llama


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--samples", type=int, default=8)
    arguments = parser.parse_args()
    text, sizes = Path(__file__).with_name("sample_text.txt"), ("--samples", arguments.samples)
    with tempfile.TemporaryDirectory() as scratch:
        source, destination = Path(scratch, "source.gguf"), Path(scratch, "quantized.gguf")
        # The first run is not shown, since compiling the kernels takes memory too.
        for run, layers in enumerate((1, arguments.layers, 2 * arguments.layers)):
            save_llama(source, layers=layers, width=arguments.width, hidden=2 * arguments.width)
            options = "--format", "Q4_0", "--force", "--calibrate", text, "--context", 128
            peak = peak_bytes(source, destination, *options, *sizes)
            if run:
                size = source.stat().st_size
                print(f"{layers} blocks, a file of {size / 1e6:.0f} MB: peak {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
