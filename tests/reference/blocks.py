"""ggml's block formats."""

from dataclasses import dataclass

import numpy as np

from tests.reference.binding import Refused, check, dense, ffi, lib, pointer


@dataclass(frozen=True)
class Blocks:
    data: np.ndarray
    format: str


def _record(format):
    return lib.blk_find_format(format.encode())


def is_block_format(format):
    return _record(format) != ffi.NULL


def _float32(array):
    with np.errstate(over="ignore", under="ignore"):
        return dense(array, np.float32)


def quantize(x, format, *, importance=None):
    record, x = _record(format), _float32(x)
    weights = None if importance is None else _float32(importance)
    *outer, columns = x.shape
    data = np.empty((*outer, columns // record.size * record.bytes), np.uint8)
    source = pointer(x, "float"), int(np.prod(outer)), columns, pointer(weights, "float")
    check(lib.blk_quantize(record, *source, pointer(data, "uint8_t")))
    return Blocks(data, format)


def dequantize(q, *, dtype="float32"):
    record, data = _record(q.format), dense(q.data)
    values = np.empty((*data.shape[:-1], data.shape[-1] // record.bytes * record.size), np.float32)
    blocks = data.size // record.bytes
    lib.blk_dequantize(record, pointer(data, "uint8_t"), blocks, pointer(values, "float"))
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        out = values.astype(dtype)
        if (np.isinf(out) & np.isfinite(values)).any():
            raise Refused("REF_VALUE_TOO_LARGE")
    return out
