"""Matrices that bitsandbytes saved in 4 bits, as QLoRA's bases are, read as floats."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nqk
from nqk._containers.safetensors.header import BYTES, TYPE_OF_DTYPE
from nqk._errors import damage_error
from nqk._model.tensors import Bytes, Reader, StoredTensor

_STATE = re.compile(r"(?s)(.+)\.quant_state\.bitsandbytes__[nf][fp]4")
_LONGEST_STATE = 10_000


@dataclass(frozen=True)
class _Restored(StoredTensor):
    codes: StoredTensor
    levels: StoredTensor
    scales: StoredTensor
    block: int
    nested: tuple[StoredTensor, StoredTensor, int, float] | None
    """The levels, scales, block size and offset of scales that are quantized in turn."""

    def _scales(self) -> NDArray[Any]:
        if not self.nested:
            return self.scales.read().reshape(-1)
        levels, scales, block, offset = self.nested
        values = levels.read().reshape(-1)[_bytes_of(self.scales).read()]
        own = scales.read().reshape(-1)[np.arange(len(values)) // block]
        return np.asarray(values * own + np.float32(offset))

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        scales, levels, byte = self._scales(), self.levels.read().reshape(-1), np.arange(256)
        pairs = np.stack([levels[byte >> 4], levels[byte & 15]], axis=1)

        def read(first: int, slab: Bytes) -> None:
            out, block = self.type.decode(slab), self.block
            start, stop = first // block, -(-(first + out.size) // block)
            codes = np.zeros((stop - start) * block // 2, np.uint8)
            read_codes(start * block // 2, codes[: self.codes.nbytes - start * block // 2])
            with np.errstate(all="ignore"):  # What is not finite is refused when it is used.
                values = pairs.take(codes, axis=0).reshape(-1, block) * scales[start:stop, None]
            nqk.cast(values.reshape(-1)[first % block :][: out.size], out.dtype.name, out=out)

        with _bytes_of(self.codes).reader() as read_codes:
            yield read


def _bytes_of(tensor: StoredTensor) -> StoredTensor:
    return replace(tensor, shape=(tensor.nbytes,), type=replace(BYTES, dtype=np.dtype(np.uint8)))


def with_four_bits_restored(tensors: Sequence[StoredTensor]) -> list[StoredTensor]:
    """Each 4-bit matrix in its own float type, in the place of its codes, scales and state."""
    found = {tensor.name: tensor for tensor in tensors}
    for state in tensors:
        if match := _STATE.fullmatch(state.name):
            try:
                found[match[1]] = _restored(match[1], found.pop(state.name), found)
            except (LookupError, TypeError, ValueError, RecursionError):
                raise damage_error(
                    f"{state.file.path}: {state.name} does not fit the tensors that it describes"
                ) from None
    return list(found.values())


def _restored(name: str, state: StoredTensor, found: dict[str, StoredTensor]) -> _Restored:
    def take(leaf: str, count: int, kind: str = "F32") -> StoredTensor:
        if (tensor := found.pop(f"{name}.{leaf}")).size != count or tensor.type.name != kind:
            raise ValueError(leaf)
        return tensor

    if state.nbytes > _LONGEST_STATE:
        raise ValueError(state.name)
    given, codes = json.loads(_bytes_of(state).read().tobytes()), found[name]
    shape, block = tuple(given["shape"]), given["blocksize"]
    outer, kind = given.get("nested_blocksize", block), TYPE_OF_DTYPE[given["dtype"]]
    if not all(type(n) is int and 0 < n < 2**31 for n in (*shape, block, outer)):
        raise ValueError(shape)
    if (
        block > 4096
        or block % 2
        or codes.nbytes != (math.prod(shape) + 1) // 2
        or not kind.is_float
    ):
        raise ValueError(block)
    count, nested = -(-math.prod(shape) // block), None
    if "nested_blocksize" in given:
        tables = take("nested_quant_map", 256), take("nested_absmax", -(-count // outer))
        nested = *tables, outer, float(given["nested_offset"])
    levels, scales = take("quant_map", 16), take("absmax", count, "U8" if nested else "F32")
    return _Restored(
        name, shape, kind, codes.file, codes.offset, codes, levels, scales, block, nested
    )
