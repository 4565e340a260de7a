"""What Numba was told, by its environment variables or by the machine."""

from llvmlite import binding
from numba.core import codegen, config

TRIPLE: str = binding.get_process_triple()
CPU_NAME: str = binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
FEATURES: str = (
    codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
)


def checks_bounds() -> bool:
    return bool(config.BOUNDSCHECK)


def only_interprets() -> bool:
    return bool(config.DISABLE_JIT)


def cache_folder() -> str:
    return str(config.CACHE_DIR)


def optimization() -> tuple[int, bool, bool]:
    """LLVM's level, and whether it vectorizes loops and straight code."""
    return int(config.OPT), bool(config.LOOP_VECTORIZE), bool(config.SLP_VECTORIZE)
