"""llama-imatrix's files, in GGUF or the older .dat form. Entries are read when they are needed."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nqk._files.errors import CheckpointError
from nqk._files.gguf.cursor import Cursor, open_cursor, to_bytes
from nqk._files.gguf.header import MAGIC, MOST_ENTRIES, read_header
from nqk._files.gguf.metadata import (
    Metadata,
    first_integer,
    first_string,
    string_value,
    uint32_value,
)
from nqk._files.signatures import refuse_lookalike

_SUMS, _COUNTS = ".in_sum2", ".counts"
_FLOAT_BYTES = 4
_LONGEST_RECORDED_TEXT = 127


@dataclass(frozen=True)
class _Floats:
    offset: int
    size: int


@dataclass(frozen=True)
class Entry:
    """Sums of squared activations: one for each column of each expert."""

    sums: _Floats
    counts: _Floats | int
    """What to divide by: a count for each expert, or the .dat form's one number."""


@dataclass(frozen=True)
class Imatrix:
    path: Path
    entries: dict[str, Entry]
    dataset: str | None
    chunks: int

    def importance(self, name: str, columns: int) -> NDArray[np.float32]:
        """A row for each expert, with llama-quantize's float32 arithmetic."""
        entry = self.entries[name]
        sums = self._read(entry.sums)
        with np.errstate(all="ignore"):
            if isinstance(entry.counts, int):
                means = sums / np.float32(max(entry.counts, 1))
            else:
                # An expert that no token reached counts all its columns alike.
                counts = self._read(entry.counts)[:, None]
                means = np.where(counts > 0, sums.reshape(len(counts), -1) / counts, np.float32(1))
            if (bad := means[~(np.isfinite(means) & (means >= 0))]).size:
                raise CheckpointError(
                    f"{self.path} is damaged: it gives {name} an importance of {bad[0]:g}"
                )
        return means.reshape(-1, columns)

    def _read(self, floats: _Floats) -> NDArray[np.float32]:
        with open_cursor(self.path) as cursor:
            cursor.skip(floats.offset, "its entries")
            return np.frombuffer(cursor.take(floats.size * _FLOAT_BYTES, "its entries"), "<f4")

    def provenance(self) -> Metadata:
        """What llama-quantize records of the matrix in the model."""
        values = {"file": string_value(_shortened(str(self.path)))}
        if self.dataset is not None:
            values["dataset"] = string_value(_shortened(self.dataset))
        values["entries_count"] = uint32_value(len(self.entries))
        if 0 < self.chunks < 1 << 31:
            values["chunks_count"] = uint32_value(self.chunks)
        return {f"quantize.imatrix.{key}": value for key, value in values.items()}


def _shortened(text: str) -> str:
    return to_bytes(text)[:_LONGEST_RECORDED_TEXT].decode("utf-8", "ignore")


def read_imatrix(path: Path) -> Imatrix:
    with open_cursor(path) as cursor:
        return _from_gguf(path) if cursor.peek(len(MAGIC)) == MAGIC else _from_dat(cursor)


def _from_gguf(path: Path) -> Imatrix:
    header = read_header(path)
    tensors = {tensor.name: tensor for tensor in header.tensors}
    entries = {}
    for name in (name.rpartition(".")[0] for name in tensors if name.endswith((_SUMS, _COUNTS))):
        sums, counts = tensors.get(name + _SUMS), tensors.get(name + _COUNTS)
        if not (
            sums
            and counts
            and sums.stored_as == counts.stored_as == "f32"
            and 0 < counts.size <= sums.size
            and sums.size % counts.size == 0
        ):
            raise CheckpointError(f"{path} is damaged: the sums and counts of {name} do not match")
        entries[name] = Entry(_Floats(sums.offset, sums.size), _Floats(counts.offset, counts.size))
    if not entries:
        raise CheckpointError(f"{path} is a GGUF file, but not an importance matrix")
    dataset = first_string(header.metadata, "imatrix.datasets")
    chunks = first_integer(header.metadata, "imatrix.chunk_count") or 0
    return Imatrix(path, entries, dataset, chunks)


def _from_dat(cursor: Cursor) -> Imatrix:
    # This form has no signature. Text and other files' first bytes spell a huge count.
    head = cursor.peek(64)
    if not 0 < int.from_bytes(head[:4], "little") <= MOST_ENTRIES:
        refuse_lookalike(cursor.path, head)
        raise CheckpointError(f"{cursor.path} is not an importance matrix, in GGUF or .dat form")
    entries = {}
    for _ in range(*cursor.fields("I", "a count of entries")):
        name = cursor.name("I", "an entry's name")
        what = f"the entry for {name}"
        calls, size = cursor.fields("iI", what)
        entries[name] = Entry(_Floats(cursor.position, size), calls)
        cursor.skip(size * _FLOAT_BYTES, what)
    if cursor.position == cursor.size:
        return Imatrix(cursor.path, entries, None, 0)
    (chunks,) = cursor.fields("i", "the count of chunks")
    return Imatrix(cursor.path, entries, cursor.name("I", "the dataset's name"), chunks)
