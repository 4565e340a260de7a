"""Writes a safetensors file a piece at a time. The library's writer needs all of it in memory."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

TYPE_NAMES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_ALIGNMENT = 8


@dataclass(frozen=True)
class Entry:
    """One tensor in a file's header."""

    name: str
    stored_as: str
    shape: tuple[int, ...]
    nbytes: int

    @classmethod
    def of(cls, name: str, stored_as: str, shape: tuple[int, ...]) -> "Entry":
        bits = int(stored_as.lstrip("BFI").partition("_")[0])
        return cls(name, stored_as, shape, math.prod(shape) * bits // 8)


class Writer:
    """Writes the header at once. Each tensor is then filled from its start, in any interleaving."""

    def __init__(self, file: BinaryIO, entries: Iterable[Entry], metadata: Mapping[str, str]):
        header: dict[str, Any] = {"__metadata__": dict(sorted(metadata.items()))}
        self._file, self._places, self._ends, end = file, {}, {}, 0
        # The widest elements come first, so that every tensor is aligned with no gaps.
        for entry in sorted(entries, key=lambda e: -(e.nbytes // (math.prod(e.shape) or 1))):
            start, end = end, end + entry.nbytes
            self._places[entry.name], self._ends[entry.name] = start, end
            header[entry.name] = {
                "dtype": entry.stored_as,
                "shape": entry.shape,
                "data_offsets": (start, end),
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % _ALIGNMENT)
        self._origin = file.write(len(text).to_bytes(8, "little") + text)

    def append(self, name: str, values: NDArray[Any]) -> None:
        self._file.seek(self._origin + self._places[name])
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
        self._places[name] += self._file.write(data)

    def check_filled(self) -> None:
        for name, end in self._ends.items():
            if self._places[name] != end:
                raise ValueError(f"the data given for {name} does not fit its shape")
