"""`nqk quantize` as a whole process: its time beside llama-quantize's, and its private memory.

With no MODEL, a Llama of 1.1 billion random bfloat16 weights is generated. Private memory is the
peak of Linux's RssAnon, read every 10 ms. It leaves out the children that compile in a cold run.
"""

import argparse
import filecmp
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf

from devtools import gguf_models as models
from devtools.llama_cpp import program
from nqk._containers.gguf.model import GgufModel

SIZES = {"layers": 22, "width": 2048, "hidden": 5632, "heads": 32, "kv_heads": 4}
VOCABULARY = 32_000
COLD_GOAL = 2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, nargs="?", help="a GGUF file to use instead")
    add("--format", default="Q4_K_M", help="a preset (default: %(default)s)")
    add("--threads", type=int, default=os.cpu_count(), help="for both (default: every core)")
    add("--folder", type=Path, help="where to put the files, which are removed at the end")
    add(
        "--tenfold",
        action="store_true",
        help="run nqk alone on ten times the layers and vocabulary, as zeros in a sparse file",
    )
    add("--cold", action="store_true", help="time nqk with an empty kernel cache")
    return parser.parse_args()


def generate(path: Path) -> Path:
    """Tensors of one shape share their values, which makes no difference to either program."""
    sizes = SIZES | {"vocabulary": VOCABULARY}
    shapes = models.llama_shapes(**sizes)
    values = {shape: models.weights(shape) for shape in set(shapes.values())}
    tensors = {name: values[shape] for name, shape in shapes.items()}
    return models.save(path, tensors, lambda writer: models.describe_llama(writer, **sizes))


def generate_tenfold(path: Path) -> Path:
    sizes = SIZES | {"layers": 10 * SIZES["layers"], "vocabulary": 10 * VOCABULARY}

    def describe(writer: gguf.GGUFWriter) -> None:
        models.describe_llama(writer, **sizes)

    return models.save_hollow(path, models.llama_shapes(**sizes), describe)


def private_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status")
    found = status.exists() and re.search(r"RssAnon:\s*(\d+) kB", status.read_text())
    return 1024 * int(found[1]) if found else 0


def time_and_memory(*command: object) -> tuple[float, int]:
    """The seconds that the command takes, and the peak of its private bytes."""
    with tempfile.TemporaryFile() as log:
        start, peak = time.perf_counter(), 0
        process = subprocess.Popen([*map(str, command)], stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, private_bytes(process.pid))
            time.sleep(0.01)
        seconds = time.perf_counter() - start
        if process.returncode:
            log.seek(0)
            raise SystemExit(log.read()[-1000:].decode(errors="replace"))
    return seconds, peak


def measure(name: str | None, *command: object) -> float:
    """The seconds that the command takes. They are printed if it has a name."""
    seconds, peak = time_and_memory(*command)
    if name:
        memory = f"{peak / 1e6:6.0f} MB private" if peak else ""
        print(f"{name:15}{seconds:7.2f} s{memory}", flush=True)
    return seconds


def main(arguments: argparse.Namespace, folder: Path) -> None:
    make = generate_tenfold if arguments.tenfold else generate
    model = arguments.model or make(folder / "model.gguf")
    sizes = [tensor.size for tensor in GgufModel(model).tensors]
    print(f"{sum(sizes):,} weights, at most {max(sizes):,} in a tensor")
    print(f"{arguments.format} on {arguments.threads} threads")
    ours, theirs = folder / "nqk.gguf", folder / "llama.gguf"
    nqk = [sys.executable, "-m", "nqk", "quantize", "--format", arguments.format]
    nqk += ["--threads", arguments.threads]
    # The first run fills the caches of kernels and of pages. A small model does for the kernels.
    small = models.save_llama(folder / "small.gguf", "float16") if arguments.tenfold else None
    measure(None, *nqk, small or model, ours)
    ours.unlink()
    if hasattr(os, "sync"):
        os.sync()
    if arguments.cold:
        os.environ["NQK_CACHE_DIR"] = str(folder / "kernels")
    seconds = measure("nqk, cold" if arguments.cold else "nqk", *nqk, model, ours)
    if arguments.tenfold:
        return
    peer = program("llama-quantize"), model, theirs, arguments.format, arguments.threads
    ratio = seconds / measure("llama-quantize", *peer)
    if arguments.cold:
        verdict = "met" if ratio <= COLD_GOAL else "MISSED"
        print(f"nqk takes {ratio:.2f} times as long; goal {COLD_GOAL}x: {verdict}")
    else:
        print(f"nqk is {1 / ratio:.1f} times as fast")
    if not filecmp.cmp(ours, theirs, shallow=False):
        raise SystemExit("The two files differ")
    print("The two files are equal")


if __name__ == "__main__":
    options = parse_arguments()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        main(options, Path(scratch))
