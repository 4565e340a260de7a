"""The gguf package's own `quantize`, with and without the patch, and nqk's drop-in."""

import sys
from functools import cache, partial
from importlib import import_module
from types import ModuleType

import nqk
from benchmarks.case import Arranged, Call, Setup, Work
from benchmarks.inputs import weights

_SLOW_TYPES, _SLOW_SHARE = {"MXFP4"}, 8


def _unload_gguf() -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] == "gguf"]
    return {name: sys.modules.pop(name) for name in names}


@cache
def _patched_gguf() -> ModuleType:
    """A second import of the package, so that the first stays unpatched."""
    import_module("gguf")
    first = _unload_gguf()
    try:
        nqk.patch("gguf")
        return import_module("gguf")
    finally:
        _unload_gguf()
        sys.modules.update(first)


def gguf_quantize(type_name: str) -> Work:
    """The package takes seconds for MXFP4, in groups of 16 rows, so it gets an eighth of them."""

    def through(package: ModuleType, x) -> Call:
        return partial(package.quantize, x, package.GGMLQuantizationType[type_name])

    def in_gguf(side: int) -> Call:
        rows = side // _SLOW_SHARE if type_name in _SLOW_TYPES else side
        return Arranged(through(import_module("gguf"), weights(side)[:rows]), share=rows / side)

    return Work({"nqk": lambda side: through(_patched_gguf(), weights(side)), "gguf": in_gguf})


def gguf_drop_in(function: str, type_name: str) -> Work:
    """`nqk.compat.gguf`'s "quantize" or "dequantize", beside the package's."""

    def in_module(name: str) -> Setup:
        def setup(side: int) -> Call:
            module, x = import_module(name), weights(side)
            given = x if function == "quantize" else nqk.quantize(x, type_name).data
            return partial(getattr(module, function), given, module.GGMLQuantizationType[type_name])

        return setup

    return Work({"nqk": in_module("nqk.compat.gguf"), "gguf": in_module("gguf")})
