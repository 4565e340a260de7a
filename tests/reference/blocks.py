"""ggml's block formats."""

from dataclasses import dataclass
from functools import cache

import gguf
import numpy as np

from tests.reference.binding import Refused, check, dense, ffi, lib, pointer


@dataclass(frozen=True)
class Blocks:
    data: np.ndarray
    format: str


def is_block_format(format):
    return lib.blk_find_format(format.encode()) != ffi.NULL


@cache
def _grid(format):
    holder = getattr(gguf.quants, "IQ1_S" if format == "iq1_m" else format.upper())
    holder.init_grid()
    return pointer(dense(holder.grid, np.int8), "int8_t")


def record_of(format):
    record = ffi.new("blk_format *", lib.blk_find_format(format.encode())[0])
    if record.book.words:
        record.grid = _grid(format)
    return record


def _float32(array):
    with np.errstate(over="ignore", under="ignore"):
        return dense(array, np.float32)


def quantize(x, format, *, importance=None):
    record, x = record_of(format), _float32(x)
    weights = None if importance is None else _float32(importance)
    *outer, columns = x.shape
    data = np.empty((*outer, columns // record.size * record.bytes), np.uint8)
    source = pointer(x, "float"), int(np.prod(outer)), columns, pointer(weights, "float")
    check(lib.blk_quantize(record, *source, pointer(data, "uint8_t")))
    return Blocks(data, format)


def dequantize(q, *, dtype="float32"):
    record, data = record_of(q.format), dense(q.data)
    values = np.empty((*data.shape[:-1], data.shape[-1] // record.bytes * record.size), np.float32)
    blocks = data.size // record.bytes
    lib.blk_dequantize(record, pointer(data, "uint8_t"), blocks, pointer(values, "float"))
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        out = values.astype(dtype)
        if (np.isinf(out) & np.isfinite(values)).any():
            raise Refused("REF_VALUE_TOO_LARGE")
    return out
