"""Writes a GGUF file in one pass. The plan fixes every size, so the header goes first."""

import os
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from nqk._files.gguf.header import MAGIC
from nqk._files.gguf.metadata import Metadata, pack_string
from nqk._files.gguf.plan import Step

Encoder = Callable[[Step], Iterable[NDArray[np.uint8]]]
"""Gives a tensor's bytes in its target type, in any number of pieces."""

_VERSION = 3
_WRITE_BACK_BYTES = 1 << 24


def write_gguf(
    path: Path, metadata: Metadata, alignment: int, steps: Sequence[Step], encode: Encoder
) -> None:
    with path.open("wb") as file:
        file.writelines(_header(metadata, alignment, steps))
        file.write(bytes(-file.tell() % alignment))
        sent = 0
        for step in steps:
            start = file.tell()
            for data in encode(step):
                file.write(np.ascontiguousarray(data).data)
                if file.tell() - sent >= _WRITE_BACK_BYTES:
                    sent = _start_write_back(file, sent)
            if (written := file.tell() - start) != step.nbytes:
                raise ValueError(f"{step.tensor.name} got {written:,} bytes, not {step.nbytes:,}")
            file.write(bytes(-written % alignment))


def _header(metadata: Metadata, alignment: int, steps: Sequence[Step]) -> Iterator[bytes]:
    yield MAGIC + struct.pack("<IQQ", _VERSION, len(steps), len(metadata))
    for key, value in metadata.items():
        yield pack_string(key) + struct.pack("<I", value.kind)
        yield value.data
    offset = 0
    for step in steps:
        # ggml does not count leading axes of length 1.
        *outer, columns = step.tensor.shape
        lengths = [*dropwhile(lambda length: length == 1, outer), columns][::-1]
        fields = len(lengths), *lengths, step.target.number, offset
        yield pack_string(step.tensor.name) + struct.pack(f"<I{len(lengths)}QIQ", *fields)
        offset += step.nbytes + -step.nbytes % alignment


def _start_write_back(file: BinaryIO, start: int) -> int:
    """Lets the disk work while the kernels do, which shortens the final sync."""
    file.flush()
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)
    return file.tell()
