"""A native build of llama.cpp: its programs, and ggml's libraries on NumPy arrays.

`make llama-cpp` builds it. LLAMA_CPP names another checkout, with its programs in build/bin.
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

from devtools import ROOT
from devtools.c_library import compile_library

_TRIES = 10
_TYPE_COUNT = 44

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
    const char *ggml_type_name(int type);
    struct cpu_traits {
        void (*from_float)(const float *values, void *data, int64_t count);
        void *dot_product;
        int activations;
    };
    const struct cpu_traits *ggml_get_type_traits_cpu(int type);
    void dequantize_row_q8_K(const void *data, float *values, int64_t count);
    void dequantize_row_q8_0(const void *data, float *values, int64_t count);
""")


def in_checkout(relative):
    """The path of a file of llama.cpp's, such as "convert_hf_to_gguf.py"."""
    path = ROOT / (os.environ.get("LLAMA_CPP") or "build/llama.cpp") / relative
    if not path.exists():
        raise FileNotFoundError(
            f"{path} is missing: run `make llama-cpp`, or set LLAMA_CPP to a built checkout"
        )
    return path


def program(name):
    """The path of a program such as "llama-quantize"."""
    return in_checkout(f"build/bin/{name}")


def run(name, *arguments, last_words="", stream="stdout"):
    """What a program wrote to a stream. With `last_words`, it is run until it has logged them."""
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
            return getattr(done, stream)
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


def embeddings(model, texts):
    """A row for each text: its vector, unnormalized, or its scores. A tab parts a pair of texts."""
    prompts = "-p", "<next>".join(texts), "--embd-separator", "<next>", "--no-escape"
    plain = "--embd-normalize", -1, "--embd-output-format", "raw", "-fa", "off", "-t", 1
    output = run("llama-embedding", "-m", model, *prompts, *plain, last_words="\n\n")
    return np.loadtxt(output.splitlines(), ndmin=2)


def version():
    """The commit that was built, such as "f5e6915"."""
    source = in_checkout("build/common/build-info.cpp").read_text(encoding="utf-8")
    return re.search(r'LLAMA_COMMIT = "(\w+)"', source)[1]


def library_path(name="base"):
    return in_checkout(f"build/bin/libggml-{name}.{'dylib' if sys.platform == 'darwin' else 'so'}")


@cache
def _library(name="base"):
    return _ffi.dlopen(str(library_path(name)))


def _floats(array):
    assert array.dtype == np.float32
    return _ffi.from_buffer("float[]", array)


def type_name(number):
    return _ffi.string(_library().ggml_type_name(number)).decode().lower()


@cache
def type_number(format):
    """From ggml itself, which has types that the published gguf package lacks."""
    return [*map(type_name, range(_TYPE_COUNT))].index(format.lower())


def empty_blocks(shape, format):
    traits = _library().ggml_get_type_traits(type_number(format))
    size, nbytes = traits.block_size, traits.block_bytes
    assert shape[-1] % size == 0
    return np.zeros((*shape[:-1], shape[-1] // size * nbytes), np.uint8)


def ggml_quantize(x, format, importance=None, out=None):
    """The bytes of `ggml_quantize_chunk` for a dense float32 array. It releases the GIL."""
    out = empty_blocks(x.shape, format) if out is None else out
    kind, columns = type_number(format), x.shape[-1]
    assert importance is None or importance.shape == (columns,)
    weights = _ffi.NULL if importance is None else _floats(importance)
    written = _library().ggml_quantize_chunk(
        kind, _floats(x), _ffi.from_buffer(out), 0, x.size // columns, columns, weights
    )
    assert written == out.nbytes
    return out


def ggml_dequantize(tensor):
    values = np.empty(tensor.shape, np.float32)
    traits = _library().ggml_get_type_traits(type_number(tensor.format))
    traits.to_float(_ffi.from_buffer(tensor.data), _floats(values), values.size)
    return values


def _cpu_traits(format):
    return _library("cpu").ggml_get_type_traits_cpu(type_number(format))


def ggml_activations(format):
    """The type to which the CPU back end rounds the inputs of a matrix in this format."""
    return type_name(_cpu_traits(format).activations)


def ggml_rounded(x, activations):
    """Activations as the CPU back end rounds them, restored to float32."""
    data, values = empty_blocks(x.shape, activations), np.empty_like(x)
    _cpu_traits(activations).from_float(_floats(x), _ffi.from_buffer(data), x.size)
    restore = getattr(_library(), f"dequantize_row_{activations.replace('k', 'K')}")
    restore(_ffi.from_buffer(data), _floats(values), x.size)
    return values
