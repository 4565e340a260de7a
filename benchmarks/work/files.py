"""`quantize_file` on a small Llama in bfloat16, beside copying the source's bytes."""

import atexit
import shutil
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import nqk
from benchmarks.case import Arranged, Call, Work


@cache
def _scratch(name: str, side: int) -> TemporaryDirectory:
    folder = TemporaryDirectory(prefix="nqk-bench-")
    atexit.register(folder.cleanup)
    return folder


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _work(name: str, write: Callable[[Path, int], object], format: str) -> Work:
    """The model's width is an eighth of the side, which makes 10 million weights at 4096."""

    def setup(function: Callable, side: int) -> Call:
        folder = Path(_scratch(name, side).name)
        source, out = folder / name, folder / f"out-{name}"
        if not source.exists():
            write(source, max(side // 2048, 1) * 256)
        return Arranged(partial(function, source, out), reset=partial(_remove, out))

    def in_nqk(side: int) -> Call:
        return setup(partial(nqk.quantize_file, format=format), side)

    def copy(source: Path, out: Path) -> None:
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, out)

    return Work({"nqk": in_nqk, "file copy": partial(setup, copy)})


def gguf_file(format: str) -> Work:
    def write(path: Path, width: int) -> None:
        from devtools.gguf_models import save_llama

        save_llama(path, width=width, hidden=4 * width, kv_heads=4, vocabulary=8 * width, tied=True)

    return _work("model.gguf", write, format)


def safetensors_folder(format: str) -> Work:
    def write(path: Path, width: int) -> None:
        from devtools.generate_checkpoint import generate

        generate(path, width=width)

    return _work("model", write, format)
