"""A model's tensors in its files, read one slab (about two million weights) at a time."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

import nqk
from nqk._model.reading import SourceFile

SLAB_WEIGHTS = 1 << 21
FLOATS = ("bfloat16", "float16", "float32", "float64")
_SHORTEST_ROW = 32
_WEIGHTS_IN_A_FINGERPRINT = 4096

Bytes = NDArray[np.uint8]
Reader = Callable[[int, Bytes], None]
"""Takes the position of a weight, and fills a slab from there on."""


@dataclass(frozen=True)
class StoredType:
    """How a container stores elements: `block_size` of them in `block_bytes` bytes."""

    name: str
    """The container's own name for it."""
    block_size: int
    block_bytes: int
    dtype: np.dtype[Any] | None = None
    """None unless NumPy can read the elements as they are."""
    ggml_number: int | None = None

    @classmethod
    def opaque(cls, name: str, size: int, nbytes: int) -> Self:
        """A type that nqk only copies. Its elements may be narrower than a byte."""
        blocks = math.gcd(size, nbytes)
        return cls(name, size // blocks, nbytes // blocks) if size else cls(name, 1, 1)

    @property
    def is_float(self) -> bool:
        """Whether the kernels take it: a float of 16 bits or more."""
        return self.dtype is not None and self.dtype.name in FLOATS

    @property
    def is_quantized(self) -> bool:
        """Whether it is one of ggml's block formats."""
        return self.ggml_number is not None and self.block_size > 1

    @property
    def label(self) -> str:
        """The type's name in summaries."""
        is_plain = self.is_float and self.ggml_number is None
        return str(self.dtype) if is_plain else self.name.lower()

    def nbytes(self, weights: int) -> int:
        return weights // self.block_size * self.block_bytes

    def decode(self, slab: Bytes) -> NDArray[Any]:
        """The numbers that a slab's bytes stand for."""
        if self.dtype is not None:
            return slab.view(self.dtype)
        with np.errstate(all="ignore"):
            return nqk.dequantize(nqk.BlockTensor(slab, self.name))


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor's bytes are. A subclass may compute them, with a `reader` of its own."""

    name: str
    shape: tuple[int, ...]
    type: StoredType
    file: SourceFile
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.type.nbytes(self.size)

    @property
    def columns(self) -> int:
        """A row is the last axis, or all but the first where that is short, as in a convolution."""
        return self.shape[-1] if self.shape[-1] >= _SHORTEST_ROW else math.prod(self.shape[1:])

    @property
    def reason_to_leave(self) -> str | None:
        """Why the tensor cannot be quantized in any format, or None if it can."""
        if not self.type.is_float:
            return f"stored as {self.type.name}, not as floats of 16 bits or more"
        return None if self.size else "empty"

    def index_of(self, position: int) -> list[int]:
        return [int(i) for i in np.unravel_index(position, self.shape)]

    def slabs(self, multiple: int = 1, period: int = 0) -> Iterator[tuple[int, Bytes]]:
        """Each slab's first weight, and its bytes.

        A slab starts at a `multiple` of weights. A new one also starts at every `period`.
        """
        if not self.size:
            return
        multiple, period = math.lcm(multiple, self.grain), period or self.size
        step = max(SLAB_WEIGHTS // multiple, 1) * multiple
        with self.reader() as read:
            for start in range(0, self.size, period):
                for done in range(0, period, step):
                    # Not a memory map: its pages count as ours, and a file that shrinks kills us.
                    slab = np.empty(self.type.nbytes(min(step, period - done)), np.uint8)
                    read(start + done, slab)
                    yield start + done, slab

    @property
    def grain(self) -> int:
        """A reader starts and stops only at multiples of this many weights."""
        return self.type.block_size

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        def read(first: int, slab: Bytes) -> None:
            file.seek(self.offset + self.type.nbytes(first))
            if file.readinto(slab.data) != slab.nbytes:  # type: ignore[attr-defined]
                raise self.file.changed()

        with self.file.open() as file:
            yield read

    def read(self) -> NDArray[Any]:
        """The whole tensor, which must not be empty, in its own type."""
        [(_, data)] = self.slabs(self.size)
        return self.type.decode(data).reshape(self.shape)

    def read_floats(self, out: NDArray[np.float32]) -> None:
        """Fills `out` with the tensor's values."""
        for first, slab in self.slabs():
            values = self.type.decode(slab)
            nqk.cast(values, "float32", out=out.reshape(-1)[first : first + values.size])


def fingerprint(tensors: Iterable[StoredTensor]) -> str:
    """Hashes each tensor's first weights, which a copy shares and a fine-tune does not."""
    digest = hashlib.sha256()
    for tensor in (tensor for tensor in tensors if tensor.size):
        count = min(-(-_WEIGHTS_IN_A_FINGERPRINT // tensor.grain) * tensor.grain, tensor.size)
        with tensor.reader() as read:
            read(0, start := np.empty(tensor.type.nbytes(count), np.uint8))
        digest.update(ascii((tensor.name, tensor.size)).encode() + start.tobytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class QuantizedMatrix:
    """A matrix that is quantized already, and the tensors that hold it."""

    format: str
    size: int
    tensors: list[StoredTensor]
    scales: list[StoredTensor]
    """The tensors that hold nothing but scales."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


class Model:
    """What the pipeline needs of any container. Opening one reads no weight."""

    path: Path
    tensors: list[StoredTensor]
    files: list[SourceFile]
    """The files that hold the tensors, and the settings by which they are read."""
    merged_files: Sequence[SourceFile] = ()
    """Those of `files` that change the tensors stored in the others, such as an adapter's."""
    notes: Sequence[str] = ()
    """What the user should know of how it was read."""
    is_searched_for_damage = False
    """Whether `nqk report` looks for NaNs and the like in all tensors, not only in scales."""

    @property
    def is_remote(self) -> bool:
        """Whether some file is still on the hub."""
        return any(file.location is None for file in self.files)

    def quantized_matrices(self) -> list[QuantizedMatrix]:
        quantized = (tensor for tensor in self.tensors if tensor.type.is_quantized)
        return [
            QuantizedMatrix(tensor.type.name, tensor.size, [tensor], []) for tensor in quantized
        ]

    def settings(self) -> object:
        """The settings that options may have changed, so that the files alone do not tell them."""
        return None

    def paths(self) -> list[Path]:
        """Every file and folder here that belongs to it."""
        return [self.path, *(file.path for file in self.files)]

    def downloaded(self, copies: Iterable[str] | None = ()) -> "Model":
        """The model with its weights and the `copies` here. None means all that loaders read."""
        return self
