"""The suite: one row for each case, with its goals."""

from functools import partial

import nqk
from benchmarks.case import Case, MemoryCase, Setup
from benchmarks.inputs import weights
from benchmarks.work import drop_ins, ecosystems, files, hessian, onnx_folding, packing, tinytorch
from benchmarks.work.affine import dequantize, quantize, search
from benchmarks.work.blocks import decode, encode, encode_float8
from benchmarks.work.drop_ins import compute_qparams, gptq_quantize_matrix
from benchmarks.work.elementwise import allocating_cast, cast, minifloat_cast, rounding
from benchmarks.work.gguf_package import gguf_drop_in, gguf_quantize
from benchmarks.work.gptq import gptq
from benchmarks.work.linear import dequantize_linear, quantize_linear
from benchmarks.work.scaling import beside, beside_one_thread
from nqk._formats import BLOCK_FORMATS

_MODES = ("half_even", "half_away", "half_up", "toward_zero", "floor", "ceil", "stochastic")
_NO_SLOWER = {"copy": 1.0, "torch": 1.0, "onnxruntime": 1.0}
_GPTQ = {"faster": {"paper": 8.0}, "error_within": 1.005}
_FLOAT8 = [name for name in nqk.FORMATS if name.startswith(("float8_e4", "float8_e5"))]
_TIMES_GGML = {
    **dict.fromkeys(["q4_k", "iq4_nl", "iq4_xs"], 15.0),
    **dict.fromkeys(["q2_k", "q5_k", "q6_k", "q8_0", "mxfp4"], 12.0),
    **dict.fromkeys(["q3_k", "q5_0"], 6.0),
    "q4_0": 4.0,
}
TIMES_GGML_WITH_CODEBOOKS = {
    **dict.fromkeys([row.name for row in BLOCK_FORMATS if not row.equals_ggml], 3.0),
    **{"iq2_xxs": 20.0, "iq2_xs": 30.0, "iq2_s": 8.0, "iq3_xxs": 15.0, "iq3_s": 8.0},
}
_STREAMED = ["q4_1", "q5_1", "tq1_0", "tq2_0", "nvfp4"]
_K_QUANTS = ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k"]
_OTHERS_WITH_IMPORTANCE = ["q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl", "iq4_xs"]
_TIMES_GGUF = {
    **dict.fromkeys(["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "TQ1_0", "TQ2_0", "MXFP4"], 20.0),
    "BF16": 15.0,
}
_NEAR_COPY = {"copy": 1.5}
_COREML = {"int8 row": (8, "LINEAR_SYMMETRIC", [1, 0]), "int4 32": (4, "LINEAR", [1, 32])}
_KERAS = {"faster": {"keras": 20.0}, "error_within": 1.005, "side": 1024}
_TORCH_FUNCTIONS = ("cast", "round", "quantize", "dequantize", "fake_quantize", "round_weights")
_SIDES = (2**5, 2**8, 2**11, 2**14)

CASES = [
    Case("cast bfloat16", cast("bfloat16"), _NO_SLOWER),
    Case("cast float16", cast("float16"), _NO_SLOWER),
    Case("cast 1024 values", allocating_cast("float16"), {"numpy": 1.0}, side=32),
    Case("quantize_linear int8 tensor", quantize_linear(per_row=False), _NO_SLOWER),
    Case("quantize_linear int8 row", quantize_linear(per_row=True), _NO_SLOWER),
    Case("dequantize_linear int8 row", dequantize_linear(per_row=True)),
    *(Case(f"round {mode}", rounding(mode), {"copy": 1.25}) for mode in _MODES),
    Case("dequantize uint4 32", dequantize("uint4", 32), {"copy": 1.25}),
    Case("dequantize uint4 128", dequantize("uint4", 128), {"copy": 1.25}),
    Case("dequantize int8 row", dequantize("int8", -1), {"copy": 1.25}),
    Case("quantize uint4 32", quantize("uint4", 32), {"copy": 1.5}),
    Case("quantize uint4 128", quantize("uint4", 128), {"copy": 1.5}),
    Case("quantize int8 row", quantize("int8", -1), {"copy": 1.5}),
    Case("quantize int8 row symmetric", quantize("int8", -1, symmetric=True), {"copy": 1.5}),
    Case("quantize uint4 32 from bf16", quantize("uint4", 32, "bfloat16"), {"copy": 1.5}),
    Case("quantize uint4 128 from bf16", quantize("uint4", 128, "bfloat16"), {"copy": 1.5}),
    Case("quantize int8 row from bf16", quantize("int8", -1, "bfloat16"), {"copy": 1.5}),
    Case("quantize int8 tensor", quantize("int8", None), {"copy": 2.5}),
    Case("quantize int8 column", quantize("int8", (-1, 1)), {"copy": 2.5}),
    Case("quantize uint4 32 down", quantize("uint4", (32, 1)), {"copy": 2.5}),
    Case("pack_bits 4", packing.pack_nibbles(), _NEAR_COPY),
    Case("unpack_bits 4", packing.unpack_nibbles()),
    Case("search uint4 32", search("uint4", 32)),
    Case("search int8 tensor", search("int8", None), side=2048),
    *(Case(f"cast to {f}", minifloat_cast("float32", f), _NEAR_COPY) for f in _FLOAT8),
    *(Case(f"cast from {f}", minifloat_cast(f, "float32"), _NEAR_COPY) for f in _FLOAT8),
    *(Case(f"encode {f}", encode(f), faster={"ggml": goal}) for f, goal in _TIMES_GGML.items()),
    *(Case(f"encode {f}", encode(f, beside_copy=True), _NEAR_COPY) for f in _STREAMED),
    *(
        Case(f"encode {f} importance", encode(f, weighted=True), faster={"ggml": 12.0})
        for f in _K_QUANTS
    ),
    *(Case(f"encode {f} importance", encode(f, weighted=True)) for f in _OTHERS_WITH_IMPORTANCE),
    *(Case(f"decode {f}", decode(f), _NEAR_COPY) for f in [*_TIMES_GGML, *_STREAMED]),
    *(
        Case(f"encode {f}", encode(f, weighted=True), faster={"ggml": x}, side=1024)
        for f, x in TIMES_GGML_WITH_CODEBOOKS.items()
    ),
    *(
        Case(f"decode {f}", decode(f), {"copy": 2.0})
        for f in [*TIMES_GGML_WITH_CODEBOOKS, "q1_0", "q2_0"]
    ),
    Case("encode q1_0", encode("q1_0", beside_copy=True)),
    Case("encode q2_0", encode("q2_0", beside_copy=True), _NEAR_COPY),
    Case("encode f8_e4m3", encode_float8(), _NEAR_COPY),
    *(Case(f"gguf {t}", gguf_quantize(t), faster={"gguf": x}) for t, x in _TIMES_GGUF.items()),
    Case("gguf F16", gguf_quantize("F16")),
    Case("gguf drop-in quantize Q8_0", gguf_drop_in("quantize", "Q8_0")),
    Case("gguf drop-in dequantize Q8_0", gguf_drop_in("dequantize", "Q8_0")),
    *(
        Case(f"coreml {dtype} {name}", compute_qparams(dtype, *how), faster={"coremltools": 20.0})
        for dtype in ("float32", "float16")
        for name, how in _COREML.items()
    ),
    Case("coreml quantize_weight", drop_ins.quantize_weight()),
    Case("coreml quantize_weight_by_dtype", drop_ins.quantize_weight_by_dtype()),
    Case("coreml dequantize_by_scale_and_zp", drop_ins.dequantize_by_scale_and_zp()),
    Case("onnx qdq_to_dq", onnx_folding.qdq_to_dq()),
    *(
        Case(f"microscale {f}", ecosystems.spelled(f), _NEAR_COPY)
        for f in ("mxfp8", "mxfp6", "fp4:e8m0", "fp4:fp8")
    ),
    Case("nf4 64", ecosystems.spelled("nf4:64")),
    *(
        Case(name, ecosystems.bitsandbytes(restores=restores), faster={"bitsandbytes": x})
        for name, restores, x in (
            ("bnb quantize_4bit", False, 40.0),
            ("bnb dequantize_4bit", True, 4.0),
        )
    ),
    *(
        Case(name, ecosystems.matmul_nbits(searches=searches), faster=x, error_within=error)
        for name, searches, x, error in (
            ("nbits plain", False, {"onnxruntime": 10.0}, 1.005),
            ("nbits searched", True, {"hqq": 100.0}, 1.015),
        )
    ),
    Case("onnx quantize_matmuls", ecosystems.quantize_matmuls()),
    *(
        Case(f"{f} a result", ecosystems.handing_over(f))
        for f in ("pack", "save", "load", "concatenate")
    ),
    *(Case(f"torch {f}", ecosystems.in_torch(f)) for f in _TORCH_FUNCTIONS),
    Case("tinytorch quantize_int8", tinytorch.quantize_int8()),
    Case("tinytorch dequantize_int8", tinytorch.dequantize_int8()),
    Case("keras gptq row", gptq_quantize_matrix(group_size=-1), **_KERAS),
    Case("keras gptq 128", gptq_quantize_matrix(group_size=128), **_KERAS),
    Case("keras gptq 128 act order", gptq_quantize_matrix(128, activation_order=True), **_KERAS),
    Case("gptq 2048", gptq(bits=4, group=128), side=2048, **_GPTQ),
    Case("gptq 4096", gptq(bits=4, group=128), side=4096, **_GPTQ),
    Case("Hessian.add batched", hessian.add(), side=1024),
    Case("Hessian.add one sample a call", hessian.add(1), side=1024),
    Case("Hessian.matrix", hessian.matrix()),
    Case("quantize_file GGUF Q4_K_M", files.gguf_file("Q4_K_M")),
    Case("quantize_file safetensors int4", files.safetensors_folder("int4")),
    *(
        Case(f"threads: {name}", beside_one_thread(work), side=side, is_compared=False)
        for name, work, side in (
            ("cast bfloat16", cast("bfloat16"), 4096),
            ("quantize uint4 32", quantize("uint4", 32), 4096),
            ("search int8 tensor", search("int8", None), 1024),
            ("encode q4_k", encode("q4_k"), 4096),
            ("gptq 2048", gptq(bits=4, group=128), 2048),
        )
    ),
    *(
        Case(
            f"{name} of {side**2} elements",
            beside(work, *peers),
            side=side,
            is_compared=side < 4096,
        )
        for name, work, *peers in (
            ("cast bfloat16", cast("bfloat16"), "copy", "torch"),
            ("encode q8_0", encode("q8_0", beside_copy=True), "copy", "ggml"),
        )
        for side in _SIDES
    ),
]

GAINS = {
    "60aa4a3": {
        "encode q4_k": 1.3,
        **{f"encode q{bits}_k{how}": 1.4 for bits in (2, 3, 5, 6) for how in ("", " importance")},
        "search uint4 32": 3.0,
    }
}
"""By commit and then by case: how many times as fast as that commit the tree should be."""


def _on_weights(function, *arguments, source: str = "float32", **options) -> Setup:
    return lambda side: partial(function, weights(side, source), *arguments, **options)


def _restoring(side: int):
    return partial(nqk.dequantize, nqk.quantize(weights(side), "uint4", block=32))


MEMORY_CASES = [
    MemoryCase("cast bfloat16", _on_weights(nqk.cast, "bfloat16"), 0.05),
    MemoryCase("cast float16", _on_weights(nqk.cast, "float16"), 0.05),
    MemoryCase("quantize_linear", _on_weights(nqk.quantize_linear, 0.13, format="int8"), 0.05),
    MemoryCase("quantize uint4 32", _on_weights(nqk.quantize, "uint4", block=32), 0.05),
    MemoryCase(
        "quantize from bf16", _on_weights(nqk.quantize, "uint4", source="bfloat16", block=32), 0.05
    ),
    MemoryCase("quantize int8 tensor", _on_weights(nqk.quantize, "int8"), 0.05),
    MemoryCase("quantize uint4 32 down", _on_weights(nqk.quantize, "uint4", block=(32, 1)), 0.05),
    MemoryCase("dequantize uint4 32", _restoring, 0.05),
    MemoryCase("encode q4_k", _on_weights(nqk.quantize, "q4_k"), 0.05),
    MemoryCase("gptq 4096", gptq(bits=4, group=128).contenders["nqk"], 2.0, unit="Hessian"),
]
