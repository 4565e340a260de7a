"""Writes kernels' assembly for Arm, on any CPU: python -m tests.arm.cross_compile FOLDER [CALL...]

It has Numba compile for Arm, so the kernels cannot run: each call of one only saves its code.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from llvmlite import binding

import nqk

X, CODES = np.ones((16, 256), np.float32), np.zeros(64, np.uint8)


def _probe(name, *arguments):
    from tests.arm import probes

    return lambda: getattr(probes, name)(*arguments)


def _calls():
    return {
        "cast": lambda: nqk.cast(nqk.cast(X, "float16"), "float8_e4m3fn"),
        "linear": lambda: nqk.dequantize_linear(nqk.quantize_linear(X, 1.0), 1.0),
        "affine": lambda: nqk.quantize(X, "uint4", block=32),
        "search": lambda: nqk.quantize(X, "uint4", block=32, importance=X[0]),
        "hessian": lambda: nqk.Hessian(256).add(X),
        "packing": lambda: nqk.unpack_bits(nqk.pack_bits(CODES, 4), 4, count=64),
        "q4_k": lambda: nqk.quantize(X, "q4_k"),
        "iq4_nl": lambda: nqk.quantize(X, "iq4_nl"),
        "from mxfp4": lambda: nqk.dequantize(nqk.BlockTensor(CODES[:17], "mxfp4")),
        "permute": _probe("permute_16", X[0], np.zeros(16, np.int32), X[1]),
        "gather": _probe("gather_16", X[0], np.zeros(16, np.int32), X[1]),
        "scalar sum": _probe("sum_16", X[0]),
    }


def _aim_at_arm():
    os.environ.update(NUMBA_CPU_NAME="neoverse-n1", NUMBA_CPU_FEATURES="+neon")
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.get_process_triple = lambda: "aarch64-unknown-linux-gnu"


def main(folder, *names):
    _aim_at_arm()
    import numba
    from numba.core.registry import CPUDispatcher

    listings = {}

    def save_instead(kernel, *arguments):
        signature = tuple(map(numba.typeof, arguments))
        kernel.compile(signature)
        listings[kernel, signature] = kernel.inspect_asm(signature)
        result = kernel.overloads[signature].signature.return_type
        return (-1, 0.0) if isinstance(result, numba.types.BaseTuple) else 0  # nothing went wrong

    CPUDispatcher.__call__ = save_instead
    calls = _calls()
    for name in names or calls:
        listings.clear()
        calls[name]()
        Path(folder, f"{name}.s").write_text("".join(listings.values()), encoding="utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        os.environ["NQK_CACHE_DIR"] = empty  # Cached code cannot be inspected.
        main(*sys.argv[1:])
