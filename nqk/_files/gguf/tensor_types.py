"""ggml's tensor types, with those that nqk can only copy."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from nqk._errors import unknown_name
from nqk._files.errors import OptionError
from nqk._formats import FORMATS, BlockFormat


@dataclass(frozen=True)
class TensorType:
    name: str
    number: int
    block_size: int
    block_bytes: int
    dtype: np.dtype[Any] | None = None
    """None unless the elements are floats."""

    @property
    def is_quantized(self) -> bool:
        return self.block_size > 1

    def nbytes(self, weights: int) -> int:
        return weights // self.block_size * self.block_bytes


_BLOCK_FORMATS = [row for row in FORMATS.values() if isinstance(row, BlockFormat)]
_WRITABLE = [
    TensorType("f32", 0, 1, 4, np.dtype("<f4")),
    TensorType("f16", 1, 1, 2, np.dtype("<f2")),
    TensorType("bf16", 30, 1, 2, np.dtype(ml_dtypes.bfloat16)),
    *(TensorType(f.name, f.ggml_type, f.block_size, f.block_bytes) for f in _BLOCK_FORMATS),
]
_DECODED_BY_GGUF = [
    TensorType("iq2_xxs", 16, 256, 66),
    TensorType("iq2_xs", 17, 256, 74),
    TensorType("iq3_xxs", 18, 256, 98),
    TensorType("iq1_s", 19, 256, 50),
    TensorType("iq3_s", 21, 256, 110),
    TensorType("iq2_s", 22, 256, 82),
    TensorType("iq1_m", 29, 256, 56),
]
_FLOAT64 = TensorType("f64", 28, 1, 8, np.dtype("<f8"))
_ONLY_COPIED = [
    TensorType("q8_1", 9, 32, 36),
    TensorType("q8_k", 15, 256, 292),
    TensorType("i8", 24, 1, 1),
    TensorType("i16", 25, 1, 2),
    TensorType("i32", 26, 1, 4),
    TensorType("i64", 27, 1, 8),
    TensorType("q1_0", 41, 128, 18),
]

DECODABLE = frozenset((*_WRITABLE, *_DECODED_BY_GGUF, _FLOAT64))
TYPES = {kind.name: kind for kind in (*_WRITABLE, *_DECODED_BY_GGUF, _FLOAT64, *_ONLY_COPIED)}
TYPE_OF_NUMBER = {kind.number: kind for kind in TYPES.values()}
FLOAT_ALIASES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def find_writable(name: str) -> TensorType:
    """The type that a user's name, in any letter case, stands for."""
    kind = TYPES.get(FLOAT_ALIASES.get(name.lower(), name.lower()))
    known = [kind.name for kind in _WRITABLE]
    if kind is None:
        raise OptionError(str(unknown_name("tensor type", name, known)))
    if kind not in _WRITABLE:
        raise OptionError(f"nqk cannot write {kind.name} tensors; choose from {', '.join(known)}")
    return kind
