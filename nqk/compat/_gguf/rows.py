"""What the gguf drop-in and the gguf patch share. It imports no gguf, and Numba only on use."""

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import nqk
from nqk._formats import FORMATS, BlockFormat

Array = NDArray[Any]

SIZES = {"BF16": (1, 2)} | {
    name.upper(): (row.block_size, row.block_bytes)
    for name, row in FORMATS.items()
    if isinstance(row, BlockFormat)
}
"""The values and bytes in a block of each type that nqk serves, by gguf's name for it."""

_EXACT_IN_FLOAT32 = (np.float32, np.float16, ml_dtypes.bfloat16)
_FLOAT16_INFINITY, _FLOAT16_MINUS_INFINITY = 0x7C00, 0xFC00
_FLOAT16_MINUS_ZERO = 0x8000


def _encode(library_class: Any, rows: Array) -> Array:
    if rows.dtype not in _EXACT_IN_FLOAT32:
        rows = rows.astype(np.float32)
    if library_class.qtype.name == "BF16":
        return nqk.cast(rows, "bfloat16").view(np.uint8)
    blocks = nqk.quantize(rows, library_class.qtype.name)
    assert isinstance(blocks, nqk.BlockTensor)
    if blocks.format in ("q4_0", "q5_0"):
        _sign_empty_blocks(rows, blocks.data, library_class)
    return blocks.data


def _sign_empty_blocks(rows: Array, data: Array, library_class: Any) -> None:
    """Where zeros start with -0, as after pruning by a mask, gguf's scale is +0 and ggml's -0."""
    scales = data.reshape(-1, library_class.type_size).view("<u2")[:, 0]
    places = np.flatnonzero(scales == _FLOAT16_MINUS_ZERO)
    if places.size:
        values = rows.reshape(-1, library_class.block_size)[places].astype(np.float32)
        scales[places[np.signbit(values[:, 0]) & ~values.any(axis=1)]] = 0


def _decode(library_class: Any, rows: Array) -> Array:
    data = np.ascontiguousarray(rows).view(np.uint8)
    if library_class.qtype.name == "BF16":
        return nqk.cast(data.view(ml_dtypes.bfloat16), "float32")
    return nqk.dequantize(nqk.BlockTensor(data, library_class.qtype.name))


ROW_METHODS: dict[str, Any] = {
    "quantize_rows": classmethod(lambda cls, rows: _encode(cls, rows)),
    "quantize_blocks": classmethod(lambda cls, blocks: _encode(cls, blocks)),
    "dequantize_rows": classmethod(lambda cls, rows: _decode(cls, rows)),
    "dequantize_blocks": classmethod(lambda cls, blocks: _decode(cls, blocks)),
}
"""For a per-type class. A block is a row of one block, so the same code serves both."""


def _to_float16(data: Array) -> Array:
    if type(data) is np.ndarray and data.flags.c_contiguous and data.ndim and data.size:
        result = nqk.cast(data, "float16")
        positive, negative = result.view(np.int16).max(), result.view(np.uint16).max()
        if positive < _FLOAT16_INFINITY and negative < _FLOAT16_MINUS_INFINITY:
            return result
    # NumPy keeps the memory order, and warns of an overflow.
    return data.astype(np.float16)


def with_fast_float16(quants: ModuleType, quantize: Callable[[Any, Any], Any]) -> Any:
    """`quantize`, with float32 to F16, which has no class in `quants`, done by nqk."""
    lazy = quants.LazyNumpyTensor
    later = lazy._wrap_fn(_to_float16, meta_noop=np.float16)

    @wraps(quantize)
    def fast(data: Any, qtype: Any) -> Any:
        if qtype == quants.GGMLQuantizationType.F16 and data.dtype == np.float32:
            return later(data) if isinstance(data, lazy) else _to_float16(data)
        return quantize(data, qtype)

    return fast
