"""Finds the tensors in a file that `torch.save` wrote, such as pytorch_model.bin.

Only torch's restricted unpickler parses it. Its weights are then read as any other file's are.
"""

import importlib.util
import pickle
import re
import struct
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from nqk._containers.safetensors.header import TYPE_OF_DTYPE, Shard
from nqk._errors import CheckpointError, MissingExtraError, damage_error
from nqk._model.reading import SourceFile
from nqk._model.tensors import Bytes, Reader, StoredTensor, StoredType

SIGNATURE = re.compile(rb"PK\x03\x04|\x80[\x02-\x05](?!.{6}\{)", re.DOTALL)
"""The start of a zip archive, or of a pickle that is not the length of a safetensors header."""

_FIRST_SAFE_TORCH = "2.6"  # Before it, a file could run code despite `weights_only`.
_OPAQUE = {"bool": "BOOL", "uint8": "U8", "int8": "I8", "int16": "I16"}
_LOCAL_HEADER = struct.Struct("<26xHH")  # the lengths of a zip entry's name and extra field
_ADVICE = "load it where you trust it, and save it as safetensors"


@dataclass(frozen=True)
class _Strided(StoredTensor):
    """A tensor that was saved as a view, such as a transposed one. It is read whole."""

    layout: tuple[tuple[int, ...], tuple[int, ...]]
    """Its shape, and its strides in bytes."""

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        (shape, strides), width = self.layout, self.type.block_bytes
        span = width + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        with super().reader() as read_span:
            read_span(0, data := np.empty(span, np.uint8))
        whole = np.ndarray(shape, f"u{width}", data, strides=strides).flatten().view(np.uint8)

        def read(first: int, slab: Bytes) -> None:
            slab[:] = whole[first * width :][: len(slab)]

        yield read


def require_torch(place: str) -> None:
    if importlib.util.find_spec("torch") is not None:
        import torch

        if torch.__version__ >= _FIRST_SAFE_TORCH:
            return
    raise MissingExtraError(
        f"{place} is a pickle checkpoint, which needs torch {_FIRST_SAFE_TORCH} or later; run"
        f' `pip install "torch>={_FIRST_SAFE_TORCH}"`'
    )


def read_pickle(source: SourceFile) -> Shard:
    records = _records(source)
    require_torch(str(source.path))
    state = _loaded(source)
    # torch maps the whole file once, so a storage's address tells its place in the file.
    storages = [tensor.untyped_storage() for tensor in state.values()]
    addresses = {storage.data_ptr(): storage.nbytes() for storage in storages if storage.nbytes()}
    origin = min(addresses, default=0) - min(records, default=0)
    if any(records.get(address - origin, 0) < size for address, size in addresses.items()):
        raise damage_error(f"{source.path} is a damaged pickle checkpoint: it lacks some data")
    tensors = [
        _stored(name, tensor, source, tensor.data_ptr() - origin if tensor.numel() else 0)
        for name, tensor in state.items()
    ]
    return Shard(source, sorted(tensors, key=lambda tensor: tensor.offset), {})


def _records(source: SourceFile) -> dict[int, int]:
    """The length of each storage's bytes in the archive, by their position."""
    records, path = {}, source.path
    with source.open() as file:
        if file.read(2) != b"PK":
            raise CheckpointError(
                f"{path} is a pickle checkpoint in the format before PyTorch 1.6, which cannot be"
                f" read in parts; {_ADVICE}"
            )
        try:
            archive = zipfile.ZipFile(file)
            for entry in archive.infolist():
                name = entry.filename.partition("/")[2]
                is_big = name == "byteorder" and archive.open(entry).read(3) == b"big"
                if is_big or (name.startswith("data/") and entry.compress_type):
                    what = "big-endian" if is_big else "compressed"
                    raise CheckpointError(f"{path} is a {what} pickle checkpoint; {_ADVICE}")
                if name.startswith("data/") and entry.file_size:
                    file.seek(entry.header_offset)
                    lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
                    records[file.tell() + sum(lengths)] = entry.file_size
        except CheckpointError:
            raise
        except Exception as error:  # zipfile raises many kinds for a damaged archive.
            raise damage_error(
                f"{path} is a truncated or damaged pickle checkpoint: {error!s:.200}"
            ) from None
    return records


def _loaded(source: SourceFile) -> dict[str, Any]:
    import torch

    with source.open(), warnings.catch_warnings(action="ignore"):
        try:
            state = torch.load(str(source.location), "cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError as error:
            named = re.search(r"GLOBAL (\S{1,100})", str(error))
            raise CheckpointError(
                f"{source.path} is a pickle checkpoint that holds more than weights"
                f"{f' ({named[1]})' if named else ''}, so loading it could run code; {_ADVICE}"
            ) from None
        except Exception as error:  # The unpickler raises whatever a damaged file leads it to.
            cause = re.split(r"\. |\n", str(error))[0]
            raise damage_error(
                f"{source.path} is a pickle checkpoint that torch cannot read: {cause:.200}"
            ) from None
    for name, value in state.items() if isinstance(state, dict) else [(None, state)]:
        is_plain = isinstance(value, torch.Tensor) and value.layout == torch.strided
        if not (isinstance(name, str) and is_plain and value.is_cpu and not value.is_nested):
            raise CheckpointError(
                f"{source.path} is a pickle checkpoint, but not a dictionary of plain tensors"
                + f", at {name!r:.80}" * bool(name)
                + "; save the model's `state_dict()` alone"
            )
    return dict(state)


def _stored(name: str, tensor: Any, file: SourceFile, offset: int) -> StoredTensor:
    dtype, shape, width = (
        str(tensor.dtype).removeprefix("torch."),
        tuple(tensor.shape),
        tensor.itemsize,
    )
    kind = StoredType(_OPAQUE[dtype], 1, width) if dtype in _OPAQUE else TYPE_OF_DTYPE.get(dtype)
    if kind is None or tensor.numel() * width > file.size or tensor.is_neg() or tensor.is_conj():
        raise CheckpointError(
            f"{file.path}: nqk cannot read {name}, a {dtype} of shape {shape}; {_ADVICE}"
        )
    if tensor.is_contiguous():
        return StoredTensor(name, shape, kind, file, offset)
    strides = tuple(stride * width for stride in tensor.stride())
    return _Strided(name, shape, kind, file, offset, (shape, strides))
