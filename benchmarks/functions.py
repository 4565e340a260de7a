"""The cases that guard each public function, by spending their time in it."""

import functools
import pkgutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from benchmarks.cases import CASES

GUARDS = {
    "nqk.Hessian.add": ["Hessian.add batched", "Hessian.add one sample a call"],
    "nqk.Hessian.matrix": ["Hessian.matrix"],
    "nqk.cast": ["cast bfloat16"],
    "nqk.dequantize": ["dequantize uint4 32", "decode q4_k"],
    "nqk.dequantize_linear": ["dequantize_linear int8 row"],
    "nqk.gptq": ["gptq 2048"],
    **{f"nqk.{name}": [f"{name} a result"] for name in ("concatenate", "load", "pack", "save")},
    "nqk.pack_bits": ["pack_bits 4"],
    "nqk.quantize": ["quantize uint4 32", "encode q4_k"],
    "nqk.quantize_file": ["quantize_file GGUF Q4_K_M", "quantize_file safetensors int4"],
    "nqk.quantize_linear": ["quantize_linear int8 tensor"],
    "nqk.round": ["round half_even"],
    "nqk.unpack_bits": ["unpack_bits 4"],
    "nqk.compat.bitsandbytes.dequantize_4bit": ["bnb dequantize_4bit"],
    "nqk.compat.bitsandbytes.quantize_4bit": ["bnb quantize_4bit"],
    "nqk.compat.coremltools.compute_qparams": ["coreml float32 int8 row"],
    "nqk.compat.coremltools.compute_qparams_by_dtype": ["coreml float32 int4 32"],
    "nqk.compat.coremltools.dequantize_by_scale_and_zp": ["coreml dequantize_by_scale_and_zp"],
    "nqk.compat.coremltools.quantize_weight": ["coreml quantize_weight"],
    "nqk.compat.coremltools.quantize_weight_by_dtype": ["coreml quantize_weight_by_dtype"],
    "nqk.compat.gguf.dequantize": ["gguf drop-in dequantize Q8_0"],
    "nqk.compat.gguf.quantize": ["gguf drop-in quantize Q8_0"],
    "nqk.compat.keras.gptq_quantize_matrix": ["keras gptq 128"],
    "nqk.compat.onnx.qdq_to_dq": ["onnx qdq_to_dq"],
    "nqk.compat.onnx.quantize_matmuls": ["onnx quantize_matmuls"],
    **{
        f"nqk.compat.torch.{name}": [f"torch {name}"]
        for name in ("cast", "dequantize", "fake_quantize", "quantize", "round", "round_weights")
    },
    "nqk.compat.tinytorch.dequantize_int8": ["tinytorch dequantize_int8"],
    "nqk.compat.tinytorch.quantize_int8": ["tinytorch quantize_int8"],
}

_OTHER_KERNELS = [
    "cast to float8_e4m3fn",
    "search uint4 32",
    "microscale fp4:fp8",
    "search int8 tensor",
    *(f"encode {format}" for format in ("q6_k", "q4_k importance", "q8_0", "q4_0", "iq4_xs")),
    "gguf Q4_0",
]
_QUICK = {name for names in [*GUARDS.values(), _OTHER_KERNELS] for name in names}
QUICK = [case for case in CASES if case.name in _QUICK]


@contextmanager
def wrapped(name: str, wrap: Callable[[Callable], Callable]) -> Iterator[None]:
    """Replaces the function, method or property of that name for a while."""
    path, _, attribute = name.rpartition(".")
    owner = pkgutil.resolve_name(path)
    original = getattr(owner, attribute)
    is_property = isinstance(original, property)
    setattr(owner, attribute, property(wrap(original.fget)) if is_property else wrap(original))
    try:
        yield
    finally:
        setattr(owner, attribute, original)


def at_half_speed(function: Callable) -> Callable:
    @functools.wraps(function)
    def slowed(*arguments, **options):
        start = time.perf_counter()
        result = function(*arguments, **options)
        end = 2 * time.perf_counter() - start
        while time.perf_counter() < end:
            pass
        return result

    return slowed
