"""llama-imatrix's files, in GGUF or the older .dat form. Entries are read when they are needed."""

from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import numpy as np
from numpy.typing import NDArray

from nqk._containers.gguf.cursor import Cursor, open_cursor, to_bytes
from nqk._containers.gguf.header import MAGIC, MOST_ENTRIES, read_header
from nqk._containers.gguf.metadata import Metadata, first_integer, first_string, value_of
from nqk._containers.gguf.tensor_types import TYPES
from nqk._errors import CheckpointError
from nqk._model.reading import SourceFile, refuse_lookalike
from nqk._model.tensors import StoredTensor

_SUMS, _COUNTS = ".in_sum2", ".counts"
_FLOAT = TYPES["f32"]
_LONGEST_RECORDED_TEXT = 127


@dataclass(frozen=True)
class Entry:
    """One tensor's sums of squared activations: one for each column of each expert."""

    name: str
    sums: StoredTensor
    counts: StoredTensor | int
    """What to divide by: a count for each expert, or the .dat form's one number."""

    def read(self, columns: int) -> NDArray[np.float32]:
        """Each column's mean squared activation, a row for each expert, as in llama-quantize."""
        sums = self.sums.read()
        with np.errstate(all="ignore"):
            if isinstance(self.counts, int):
                means = sums / np.float32(max(self.counts, 1))
            else:
                # An expert that no token reached counts all its columns alike.
                counts = self.counts.read().reshape(-1, 1)
                means = np.where(counts > 0, sums.reshape(len(counts), -1) / counts, np.float32(1))
            if (bad := means[~(np.isfinite(means) & (means >= 0))]).size:
                raise CheckpointError(
                    f"{self.sums.file.path} is damaged: it gives {self.name} an importance of"
                    f" {bad[0]:g}; make it again with llama-imatrix"
                )
        return np.reshape(means, (-1, columns))


@dataclass(frozen=True)
class Imatrix:
    path: Path
    entries: dict[str, Entry]
    dataset: str | None
    chunks: int

    def provenance(self) -> Metadata:
        """The `quantize.imatrix.*` keys that llama-quantize writes, with no folder names."""
        values = {"file": value_of(_shortened(self.path.name))}
        if self.dataset is not None:
            values["dataset"] = value_of(_shortened(PureWindowsPath(self.dataset).name))
        values["entries_count"] = value_of(len(self.entries))
        if 0 < self.chunks < 1 << 31:
            values["chunks_count"] = value_of(self.chunks)
        return {f"quantize.imatrix.{key}": value for key, value in values.items()}


def _shortened(text: str) -> str:
    return to_bytes(text)[:_LONGEST_RECORDED_TEXT].decode("utf-8", "ignore")


def read_imatrix(path: Path) -> Imatrix:
    with open_cursor(source := SourceFile.at(path)) as cursor:
        return _from_gguf(source) if cursor.peek(len(MAGIC)) == MAGIC else _from_dat(cursor)


def _from_gguf(source: SourceFile) -> Imatrix:
    header, path = read_header(source), source.path
    tensors = {tensor.name: tensor for tensor in header.tensors}
    entries = {}
    for name in (name.rpartition(".")[0] for name in tensors if name.endswith((_SUMS, _COUNTS))):
        sums, counts = tensors.get(name + _SUMS), tensors.get(name + _COUNTS)
        if not (
            sums
            and counts
            and sums.type == counts.type == _FLOAT
            and 0 < counts.size <= sums.size
            and sums.size % counts.size == 0
        ):
            raise CheckpointError(
                f"{path} is damaged: the sums and counts of {name} do not match; make it again with"
                " llama-imatrix"
            )
        entries[name] = Entry(name, sums, counts)
    if not entries:
        raise CheckpointError(
            f"{path} is a GGUF file, but not an importance matrix; name the file that llama-imatrix"
            " wrote"
        )
    dataset = first_string(header.metadata, "imatrix.datasets")
    chunks = first_integer(header.metadata, "imatrix.chunk_count") or 0
    return Imatrix(path, entries, dataset, chunks)


def _from_dat(cursor: Cursor) -> Imatrix:
    # This form has no signature. Text and other files' first bytes spell a huge count.
    head = cursor.peek(64)
    if not 0 < int.from_bytes(head[:4], "little") <= MOST_ENTRIES:
        refuse_lookalike(cursor.path, head)
        raise CheckpointError(
            f"{cursor.path} is not an importance matrix, in GGUF or .dat form; name the file that"
            " llama-imatrix wrote"
        )
    entries = {}
    for _ in range(*cursor.fields("I", "a count of entries")):
        name = cursor.name("I", "an entry's name")
        what = f"the entry for {name}"
        calls, size = cursor.fields("iI", what)
        sums = StoredTensor(name, (size,), _FLOAT, cursor.source, cursor.position)
        entries[name] = Entry(name, sums, calls)
        cursor.skip(sums.nbytes, what)
    if cursor.position == cursor.size:
        return Imatrix(cursor.path, entries, None, 0)
    (chunks,) = cursor.fields("i", "the count of chunks")
    return Imatrix(cursor.path, entries, cursor.name("I", "the dataset's name"), chunks)
