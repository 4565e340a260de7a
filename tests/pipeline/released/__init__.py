"""What release 60aa4a3 wrote for these inputs: the files' digests, and a pickle of each kind.

To record another release, put it first on PYTHONPATH and run this package with `python -P -m`.
"""

import hashlib
from pathlib import Path

import ml_dtypes
import numpy as np

import nqk
from devtools import gguf_models as models
from tests.cli.support import matrix, save
from tests.support.checkpoints import DOWN, contents, save_llama

DIGESTS, PICKLES = (
    Path(__file__).with_name("digests.json"),
    Path(__file__).with_name("results.pickle"),
)
SIZES = {"layers": 2, "hidden": 288}
CASES = {
    "Q4_K_M": ("gguf", "out.gguf", {}),
    "Q4_0 imatrix": ("gguf", "out.gguf", {"imatrix": "imatrix.dat"}),
    "Q8_0 options": (
        "gguf",
        "out.gguf",
        {"tensor_types": {"up": "q4_0"}, "output_tensor_type": "f16"},
    ),
    "F16": ("gguf", "out.gguf", {}),
    "COPY": ("gguf", "out.gguf", {}),
    "int4": ("folder", "out", {}),
    "int4 rows": ("folder", "out", {"block": -1, "symmetric": True, "include": "lm_head"}),
    "int8": ("folder", "out", {"exclude": "down_proj", "symmetric": False}),
    "float8": ("folder", "out", {"include": "embed_tokens"}),
    "float16": ("folder", "out", {}),
    "bfloat16 merged": ("folder", "out.safetensors", {}),
    "float32 file": ("file", "out.safetensors", {}),
}


def _source(kind):
    if kind == "gguf":
        sums = models.importance_sums(models.llama_shapes(**SIZES))
        models.save_old_imatrix(Path("imatrix.dat"), sums)
        return models.save_llama(Path("in.gguf"), **SIZES)
    if kind == "folder":
        return save_llama(Path("llama"), **{DOWN: matrix(21, 96)})
    tensors = {"a": matrix().astype(ml_dtypes.bfloat16), "ids": np.arange(3, dtype=np.uint8)}
    return save(Path("in.safetensors"), **tensors, none=np.ones((0, 2), "f2"))


def run(case):
    """In the current folder. Returns the result, and each file's digest."""
    kind, destination, options = CASES[case]
    result = nqk.quantize_file(_source(kind), out := Path(destination), case.split()[0], **options)
    files = contents(out) if out.is_dir() else {destination: out.read_bytes()}
    return result, {name: hashlib.sha256(files[name]).hexdigest()[:16] for name in sorted(files)}


def arrays():
    """One of each public class that holds arrays."""
    (hessian := nqk.Hessian(32)).add(np.arange(64, dtype=np.float32).reshape(2, 32))
    weight = np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)
    solved = nqk.GptqResult(nqk.quantize(weight, "int4", block=32), 1.0, 0.01, 0)
    return {"hessian": hessian, "solved": solved, "blocks": nqk.quantize(weight, "q8_0")}
