"""The CPU that Numba compiles for. It chooses instructions and tile sizes, never results."""

from nqk._runtime.internals import settings

TRIPLE, CPU_NAME, FEATURES = settings.TRIPLE, settings.CPU_NAME, settings.FEATURES

IS_X86 = TRIPLE.startswith("x86_64")
IS_ARM = TRIPLE.startswith(("aarch64", "arm64"))
HAS_AVX2 = "+avx2" in FEATURES.split(",")
HAS_AVX512 = "+avx512f" in FEATURES.split(",")
HAS_ONLY_AVX2 = HAS_AVX2 and not HAS_AVX512
# Without the instruction, LLVM calls a routine that Numba does not link, and the process dies.
CONVERTS_FLOAT16 = IS_ARM or "+f16c" in FEATURES.split(",")
