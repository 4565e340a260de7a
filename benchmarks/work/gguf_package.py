"""The gguf package's own `quantize`, with and without the patch."""

import sys
from functools import cache, partial
from importlib import import_module
from types import ModuleType

import gguf

import nqk
from benchmarks.case import Call, Work
from benchmarks.inputs import weights


def _unload_gguf() -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] == "gguf"]
    return {name: sys.modules.pop(name) for name in names}


@cache
def _patched_gguf() -> ModuleType:
    """A second import of the package, so that the first stays unpatched."""
    first = _unload_gguf()
    try:
        nqk.patch("gguf")
        return import_module("gguf")
    finally:
        _unload_gguf()
        sys.modules.update(first)


def gguf_quantize(type_name: str) -> Work:
    def through(package: ModuleType, side: int) -> Call:
        return partial(package.quantize, weights(side), package.GGMLQuantizationType[type_name])

    return Work(
        {"nqk": lambda side: through(_patched_gguf(), side), "gguf": partial(through, gguf)}
    )
