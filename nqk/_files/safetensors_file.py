"""Lists the tensors of one safetensors file."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from nqk._files.errors import CheckpointError
from nqk._files.signatures import refuse_lookalike
from nqk._files.tensors import StoredTensor

_LENGTH_BYTES = 8
_FLOATS: dict[str, np.dtype[Any]] = {
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
_OTHER_NUMBERS: dict[str, Any] = {
    "I32": "<i4",
    "I64": "<i8",
    "C64": "<c8",
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


def as_numbers(tensor: StoredTensor) -> StoredTensor:
    """Also gives a dtype to every other type that has a NaN, and to packed codes and shapes."""
    if tensor.stored_as not in _OTHER_NUMBERS:
        return tensor
    return replace(tensor, dtype=np.dtype(_OTHER_NUMBERS[tensor.stored_as]))


def read_tensors(path: Path) -> list[StoredTensor]:
    """The file's tensors, in the order of their bytes."""
    with path.open("rb") as file:
        head = file.read(64)
        try:
            safe_open(path, "numpy")
        except SafetensorError as error:
            _explain(path, head, str(error))
        # The library has checked every length and offset, but does not give the offsets out.
        length = int.from_bytes(head[:_LENGTH_BYTES], "little")
        file.seek(_LENGTH_BYTES)
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        shape, stored_as = tuple(entry["shape"]), entry["dtype"]
        offset = _LENGTH_BYTES + length + start
        tensors.append(
            StoredTensor(name, shape, stored_as, _FLOATS.get(stored_as), path, offset, stop - start)
        )
    return sorted(tensors, key=lambda tensor: tensor.offset)


def _explain(path: Path, head: bytes, complaint: str) -> NoReturn:
    # The brace comes first, since a header's length can spell a pickle's first two bytes.
    if head[_LENGTH_BYTES : _LENGTH_BYTES + 1] != b"{":
        refuse_lookalike(path, head)
        if len(head) > _LENGTH_BYTES:
            raise CheckpointError(f"{path} is not a safetensors file")
    size = path.stat().st_size
    if size <= _LENGTH_BYTES or size < _LENGTH_BYTES + int.from_bytes(head[:8], "little"):
        raise CheckpointError(f"{path} is truncated: it ends inside its header, at byte {size:,}")
    if "not fully covered" in complaint:
        raise CheckpointError(
            f"{path} is truncated or has bytes added: its header does not fit {size:,} bytes"
        )
    raise CheckpointError(f"{path} has a damaged header: {complaint.partition(': ')[2]}")
