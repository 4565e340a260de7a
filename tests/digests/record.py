"""The digest of a case's results, and those on record."""

import dataclasses
import hashlib
import json
from pathlib import Path

import numpy as np

PATH = Path(__file__).with_name("digests.json")

_FIELDS = "data", "codes", "scale", "zero_point", "group_index", "tensor", "loss", "damp"


def _bytes_of(result):
    if dataclasses.is_dataclass(result):
        result = [getattr(result, name) for name in _FIELDS if hasattr(result, name)]
    if isinstance(result, list | tuple):
        return b"".join(map(_bytes_of, result))
    if isinstance(result, np.ndarray):
        return f"{result.dtype.name}{result.shape}".encode() + result.tobytes()
    return b"None" if result is None else float(result).hex().encode()


def digest(results):
    content = _bytes_of(list(results))
    assert content, "the case gave nothing"
    return hashlib.sha256(content).hexdigest()[:24]


def recorded():
    return json.loads(PATH.read_text(encoding="utf-8"))
