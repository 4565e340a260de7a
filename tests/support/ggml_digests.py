"""Digests of ggml's bytes for fixed inputs, so that `make test` needs no llama.cpp.

To write them again: make llama-cpp && .venv/bin/python -m tests.support.ggml_digests
"""

import hashlib
import json
from functools import cache
from pathlib import Path

import numpy as np

from devtools.llama_cpp import ggml_quantize
from tests.support.block_cases import (
    AS_GGML,
    WIDTH,
    bell,
    edge_rows,
    heavy_tailed,
    options_for,
)

PATH = Path(__file__).with_suffix(".json")


@cache
def inputs():
    shape = 23, 3 * WIDTH
    return {"bell": bell(shape), "heavy-tailed": heavy_tailed(shape), "edges": edge_rows()}


def _digest(arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:24]


def input_digests():
    weights = options_for("q4_k", 3 * WIDTH)
    arrays = inputs() | {name: weights[name] for name in weights if name != "plain"}
    return {name: _digest([np.asarray(array, "<f4")]) for name, array in arrays.items()}


def digests(quantize, format):
    """`quantize(x, format, importance)` gives the bytes."""
    found = {}
    for name, x in inputs().items():
        plain, *weighted = (
            quantize(x, format, w) for w in options_for(format, x.shape[1]).values()
        )
        found[name] = _digest([plain])
        if weighted:
            found[f"{name}, with importance"] = _digest(weighted)
    return found


def from_ggml():
    by_format = {format: digests(ggml_quantize, format) for format in AS_GGML}
    return {"inputs": input_digests(), **by_format}


def recorded():
    return json.loads(PATH.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PATH.write_text(json.dumps(from_ggml(), indent=2) + "\n", encoding="utf-8")
