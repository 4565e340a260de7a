"""The installed llama.cpp: its programs, and libggml-base on NumPy arrays.

`make test-hosts` and `make bench` install it. LLAMA_CPP names another prefix.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import cffi
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from tests import ROOT
from tests.reference.build import compile_library

_TRIES = 10

_ffi = cffi.FFI()
_ffi.cdef("""
    size_t ggml_quantize_chunk(int type, const float *values, void *data, int64_t start,
                               int64_t rows, int64_t columns, const float *importance);
    struct traits {
        const char *name;
        int64_t block_size, interleave;
        size_t block_bytes;
        bool is_quantized;
        void (*to_float)(const void *data, float *values, int64_t count);
    };
    const struct traits *ggml_get_type_traits(int type);
""")


def _installed(relative):
    path = Path(os.environ.get("LLAMA_CPP") or ROOT / "build" / "llama.cpp", relative).absolute()
    if not path.exists():
        raise FileNotFoundError(
            f"{path} is missing: run `make llama-cpp`, or set LLAMA_CPP to an install of b9222"
        )
    return path


def program(name):
    """The path of a program such as "llama-quantize"."""
    return _installed(f"bin/{name}")


def run(name, *arguments, last_words=""):
    """A program's standard output. With `last_words`, it is run until it has logged them."""
    environment = dict(os.environ)
    if last_words and sys.platform == "linux":
        environment["LD_PRELOAD"] = str(compile_library(Path(__file__).with_name("linger")))
    for _ in range(_TRIES):
        done = subprocess.run(
            [program(name), *map(str, arguments)],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        assert done.returncode == 0, done.stderr[-1000:]
        if last_words in done.stdout + done.stderr:
            return done.stdout
    raise AssertionError(f"{name} never logged {last_words!r}:\n{done.stderr[-1000:]}")


def perplexity_figures(model, *options):
    """From `llama-perplexity --kl-divergence`, under the names of `nqk compare --json`."""
    output = run("llama-perplexity", "-m", model, *options, "--kl-divergence", last_words="top p:")
    patterns = {
        "original_perplexity": r"Mean PPL\(base\)",
        "quantized_perplexity": r"Mean PPL\(Q\)",
        "kl_divergence": r"Mean\s+KLD",
        "top_token_agreement": "Same top p",
    }
    found = {k: float(re.search(rf"{p}\s*:\s*(\S+)", output)[1]) for k, p in patterns.items()}
    return found | {"top_token_agreement": found["top_token_agreement"] / 100}


def tokens_of(model, text, *options):
    """llama-tokenize's ids. It reads the spelling of a special token as that token."""
    (file := model.with_suffix(".txt")).write_bytes(text.encode())
    output = run("llama-tokenize", "-m", model, "-f", file, "--ids", "--no-escape", *options)
    return json.loads(output.splitlines()[-1])


def last_output(model, text, *options):
    """The text's ids and the last one's logits, or with --embedding the text's vector."""
    with tempfile.TemporaryDirectory() as folder:
        exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "--no-warmup", "--no-escape"
        saving = "--save-logits", "--logits-output-dir", folder, "--tensor-filter", "^$"
        run("llama-debug", "-m", model, "-p", text, *exact, *saving, *options)
        values, tokens = sorted(Path(folder).glob("*.bin"), key=lambda path: len(path.name))
        return np.fromfile(tokens, np.int32).tolist(), np.fromfile(values, np.float32)


def version():
    """Such as "b9222", from the record that conda keeps: its builds do not know their own."""
    records = _installed("").glob("conda-meta/llama.cpp-*.json")
    return next((f"b{record.name.split('-')[1]}" for record in records), "of unknown version")


def library_path():
    return _installed(f"lib/libggml-base.{'dylib' if sys.platform == 'darwin' else 'so'}")


@cache
def _library():
    return _ffi.dlopen(str(library_path()))


def _floats(array):
    assert array.dtype == np.float32
    return _ffi.from_buffer("float[]", array)


def empty_blocks(shape, format):
    size, nbytes = GGML_QUANT_SIZES[GGMLQuantizationType[format.upper()]]
    assert shape[-1] % size == 0
    return np.zeros((*shape[:-1], shape[-1] // size * nbytes), np.uint8)


def ggml_quantize(x, format, importance=None, out=None):
    """The bytes of `ggml_quantize_chunk` for a dense float32 array. It releases the GIL."""
    out = empty_blocks(x.shape, format) if out is None else out
    kind, columns = GGMLQuantizationType[format.upper()], x.shape[-1]
    assert importance is None or importance.shape == (columns,)
    weights = _ffi.NULL if importance is None else _floats(importance)
    written = _library().ggml_quantize_chunk(
        kind, _floats(x), _ffi.from_buffer(out), 0, x.size // columns, columns, weights
    )
    assert written == out.nbytes
    return out


def ggml_dequantize(tensor):
    values = np.empty(tensor.shape, np.float32)
    traits = _library().ggml_get_type_traits(GGMLQuantizationType[tensor.format.upper()])
    traits.to_float(_ffi.from_buffer(tensor.data), _floats(values), values.size)
    return values
