"""A drop-in for the gguf package's `quantize`, `dequantize` and per-type classes.

Every other public name of `gguf` is found here too, and is the package's own.
"""

import sys as _sys
from functools import partial as _partial
from typing import Any as _Any

from nqk.compat import _libraries
from nqk.compat._gguf import rows as _gguf_rows

_library = _libraries.import_library("gguf", "gguf")
_quants = _library.quants
_Lazy = _quants.LazyNumpyTensor


class _WholeTensor:
    """A mixin for gguf's classes, which gives the kernels all rows in one call."""

    def __init_subclass__(cls) -> None:
        """Overrides gguf's hook, which would register the new class in place of its own."""

    @classmethod
    def quantize(cls: _Any, tensor: _Any) -> _Any:
        if not cls.can_quantize(tensor):
            raise _quants.QuantError(
                f"{cls.qtype.name} needs rows that are a multiple of {cls.block_size} long, "
                f"but the tensor has shape {tensor.shape}"
            )
        shape = _partial(_quants.quant_shape_to_byte_shape, quant_type=cls.qtype)
        return _now_or_later(cls.quantize_rows, tensor, "uint8", shape)

    @classmethod
    def dequantize(cls: _Any, tensor: _Any) -> _Any:
        shape = _partial(_quants.quant_shape_from_byte_shape, quant_type=cls.qtype)
        return _now_or_later(cls.dequantize_rows, tensor, "float32", shape)


def _now_or_later(function: _Any, tensor: _Any, dtype: str, shape: _Any) -> _Any:
    if isinstance(tensor, _Lazy):
        return _Lazy._wrap_fn(function, meta_noop=(dtype, shape))(tensor)
    shape(tensor.shape)  # Raises gguf's error for a row of partial blocks.
    return function(tensor)


def _stand_in(qtype: _Any) -> _Any:
    """Makes a class for a type that gguf names, but has no class for."""
    size, nbytes = _library.GGML_QUANT_SIZES[qtype]
    fits = staticmethod(lambda tensor: tensor.shape[-1] % size == 0)
    traits = {"qtype": qtype, "block_size": size, "type_size": nbytes, "can_quantize": fits}
    return type(qtype.name, (), traits)


_LIBRARY_CLASSES = {
    q: _quants._type_traits.get(q) or _stand_in(q) for q in _library.GGML_QUANT_SIZES
}
_SERVED: dict[_Any, _Any] = {
    qtype: type(
        qtype.name,
        (_WholeTensor, library_class),
        {"__module__": __name__, **_gguf_rows.ROW_METHODS},
    )
    for qtype, library_class in _LIBRARY_CLASSES.items()
    if _gguf_rows.SIZES.get(qtype.name) == (library_class.block_size, library_class.type_size)
}
globals().update({q.name: served for q, served in _SERVED.items() if q in _quants._type_traits})
_quantize_by_library = _gguf_rows.with_fast_float16(_quants, lambda *both: _quants.quantize(*both))

quants = _sys.modules[__name__]  # so that `gguf.quants.quantize` is ours as well

__all__ = ["dequantize", "quantize"]
__all__ += ["GGMLQuantizationType", "QuantError"]  # noqa: F822
__all__ += ["quant_shape_from_byte_shape", "quant_shape_to_byte_shape"]  # noqa: F822
__all__ += [qtype.name for qtype in _quants._type_traits]


def quantize(data: _Any, qtype: _Any) -> _Any:
    """The bytes of `data` as `qtype`. A lazy tensor stays lazy, and types nqk lacks go to gguf.

    A bad row length raises `gguf.QuantError`. A value that a block cannot hold raises
    `nqk.QuantizationError`.

    >>> quantize(np.ones((2, 256), np.float32), GGMLQuantizationType.Q4_K).shape
    (2, 144)
    """
    return _SERVED[qtype].quantize(data) if qtype in _SERVED else _quantize_by_library(data, qtype)


def dequantize(data: _Any, qtype: _Any) -> _Any:
    """The float32 values that the bytes `data` of type `qtype` stand for.

    >>> dequantize(np.zeros((2, 144), np.uint8), GGMLQuantizationType.Q4_K).shape
    (2, 256)
    """
    return _SERVED[qtype].dequantize(data) if qtype in _SERVED else _quants.dequantize(data, qtype)


def __getattr__(name: str) -> _Any:
    if name.startswith("_") or not hasattr(_library, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_library, name)
