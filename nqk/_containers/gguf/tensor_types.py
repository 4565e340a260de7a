"""ggml's tensor types, with those that nqk can only copy."""

from typing import Any

import ml_dtypes
import numpy as np

from nqk._errors import OptionError, unknown_name
from nqk._formats import BLOCK_FORMATS, FORMATS, full_name
from nqk._model.tensors import StoredType
from nqk._storage import FLOAT8, Storage


def _type(name: str, number: int, size: int, nbytes: int, dtype: Any = None) -> StoredType:
    return StoredType(name, size, nbytes, dtype and np.dtype(dtype), number)


_WRITABLE = [
    _type("f32", 0, 1, 4, "<f4"),
    _type("f16", 1, 1, 2, "<f2"),
    _type("bf16", 30, 1, 2, ml_dtypes.bfloat16),
    _type("f8_e4m3", 43, 1, 1, ml_dtypes.float8_e4m3fn),
    *(_type(f.name, f.ggml_type, f.block_size, f.block_bytes) for f in BLOCK_FORMATS),
]
_ONLY_READ = [_type("f64", 28, 1, 8, "<f8")]
_ONLY_COPIED = [
    _type("q8_1", 9, 32, 36),
    _type("q8_k", 15, 256, 292),
    _type("i8", 24, 1, 1),
    _type("i16", 25, 1, 2),
    _type("i32", 26, 1, 4),
    _type("i64", 27, 1, 8),
]

DECODABLE = frozenset((*_WRITABLE, *_ONLY_READ))
TYPES = {kind.name: kind for kind in (*_WRITABLE, *_ONLY_READ, *_ONLY_COPIED)}
TYPE_OF_NUMBER = {kind.ggml_number: kind for kind in TYPES.values()}
FLOAT_ALIASES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", FLOAT8: "f8_e4m3"}


def find_writable(name: str) -> StoredType:
    """The type that a user's name, in any letter case, stands for."""
    kind = TYPES.get(FLOAT_ALIASES.get(full_name(name), full_name(name)))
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


def activations_of(kind: StoredType) -> str:
    """The type to which llama.cpp rounds the inputs of a matrix that nqk can decode."""
    return storage_of(kind).format.activations
