"""ggml's tensor types, with those that nqk can only copy."""

from typing import Any

import ml_dtypes
import numpy as np

from nqk._errors import unknown_name
from nqk._files.errors import OptionError
from nqk._files.storage import Storage
from nqk._files.tensors import StoredType
from nqk._formats import FORMATS, BlockFormat


def _type(name: str, number: int, size: int, nbytes: int, dtype: Any = None) -> StoredType:
    return StoredType(name, size, nbytes, dtype and np.dtype(dtype), number)


_BLOCK_FORMATS = [row for row in FORMATS.values() if isinstance(row, BlockFormat)]
_WRITABLE = [
    _type("f32", 0, 1, 4, "<f4"),
    _type("f16", 1, 1, 2, "<f2"),
    _type("bf16", 30, 1, 2, ml_dtypes.bfloat16),
    *(_type(f.name, f.ggml_type, f.block_size, f.block_bytes) for f in _BLOCK_FORMATS),
]
_DECODED_BY_GGUF = [
    _type("iq2_xxs", 16, 256, 66),
    _type("iq2_xs", 17, 256, 74),
    _type("iq3_xxs", 18, 256, 98),
    _type("iq1_s", 19, 256, 50),
    _type("iq3_s", 21, 256, 110),
    _type("iq2_s", 22, 256, 82),
    _type("iq1_m", 29, 256, 56),
]
_FLOAT64 = _type("f64", 28, 1, 8, "<f8")
_ONLY_COPIED = [
    _type("q8_1", 9, 32, 36),
    _type("q8_k", 15, 256, 292),
    _type("i8", 24, 1, 1),
    _type("i16", 25, 1, 2),
    _type("i32", 26, 1, 4),
    _type("i64", 27, 1, 8),
    _type("q1_0", 41, 128, 18),
]

DECODABLE = frozenset((*_WRITABLE, *_DECODED_BY_GGUF, _FLOAT64))
TYPES = {kind.name: kind for kind in (*_WRITABLE, *_DECODED_BY_GGUF, _FLOAT64, *_ONLY_COPIED)}
TYPE_OF_NUMBER = {kind.ggml_number: kind for kind in TYPES.values()}
FLOAT_ALIASES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def find_writable(name: str) -> StoredType:
    """The type that a user's name, in any letter case, stands for."""
    kind = TYPES.get(FLOAT_ALIASES.get(name.lower(), name.lower()))
    known = [kind.name for kind in _WRITABLE]
    if kind is None:
        raise OptionError(str(unknown_name("tensor type", name, known)))
    if kind not in _WRITABLE:
        raise OptionError(f"nqk cannot write {kind.name} tensors; choose from {', '.join(known)}")
    return kind


def storage_of(kind: StoredType) -> Storage:
    """How to encode weights as a writable type."""
    return Storage(FORMATS[kind.dtype.name if kind.dtype else kind.name])


def type_of(storage: Storage) -> StoredType:
    """The inverse of `storage_of`."""
    return TYPES[FLOAT_ALIASES.get(storage.format.name, storage.format.name)]
