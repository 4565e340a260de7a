"""The formats' names, from which a type checker knows the kind of a result."""

from typing import Literal

AffineName = Literal[
    "int2", "int3", "int4", "int5", "int6", "int7", "int8", "int16", "uint2", "uint3", "uint4",
    "uint5", "uint6", "uint7", "uint8", "uint16", "float8_e4m3fn", "float8_e4m3fnuz",
    "float8_e5m2", "float8_e5m2fnuz", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn", "nf4",
    "fp8", "float8", "fp6", "fp4", "mxfp8", "mxfp6", "int4:32", "int4:64", "int4:128",
    "int4:row", "uint4:32", "uint4:64", "uint4:128", "uint4:row", "int8:32", "int8:64",
    "int8:128", "int8:row", "uint8:32", "uint8:64", "uint8:128", "uint8:row", "nf4:64",
    "fp8:row", "fp4:16:fp8", "fp4:32:e8m0", "ocp_mxfp4", "nvidia_nvfp4",
]  # fmt: skip
BlockName = Literal[
    "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl",
    "iq4_xs", "iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "q1_0", "q2_0",
    "tq1_0", "tq2_0", "mxfp4", "nvfp4", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K",
    "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S",
    "IQ3_XXS", "IQ3_S", "Q1_0", "Q2_0", "TQ1_0", "TQ2_0", "MXFP4", "NVFP4", "ggml_mxfp4",
    "ggml_nvfp4",
]  # fmt: skip
