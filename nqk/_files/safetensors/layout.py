"""The tensors that stand for one matrix in a compressed-tensors checkpoint."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nqk
from nqk._files.recipes import ROW
from nqk._files.safetensors.scheme import Scheme
from nqk._files.safetensors.writer import TYPE_NAMES, Entry
from nqk._files.tensors import StoredTensor

ROW_MULTIPLE = 8
"""Zero points are packed down the columns, so a word holds those of up to this many rows."""

_WORD_BITS = 32


def entries(tensor: StoredTensor, scheme: Scheme, scale_dtype: str) -> Iterator[Entry]:
    name, (rows, columns) = tensor.name, tensor.shape
    groups = 1 if scheme.block == ROW else columns // scheme.block
    yield Entry.of(f"{name}_scale", TYPE_NAMES[scale_dtype], (rows, groups))
    if not scheme.is_integer:
        yield Entry.of(name, "F8_E4M3", tensor.shape)
        return
    yield Entry.of(f"{name}_packed", "I32", (rows, _words(columns, scheme.bits)))
    yield Entry.of(f"{name}_shape", "I64", (2,))
    if not scheme.symmetric:
        yield Entry.of(f"{name}_zero_point", "I32", (_words(rows, scheme.bits), groups))


def pieces(
    tensor: StoredTensor, scheme: Scheme, rows: "nqk.AffineTensor", *, is_first: bool
) -> Iterator[tuple[str, NDArray[Any]]]:
    """What the next `rows` add to each entry. All runs but the last are whole ROW_MULTIPLEs."""
    name = tensor.name
    yield f"{name}_scale", rows.scale
    if not scheme.is_integer:
        yield name, rows.codes
        return
    yield f"{name}_packed", _pack_rows(rows.codes, scheme.bits)
    if is_first:
        yield f"{name}_shape", np.array(tensor.shape, "<i8")
    if not scheme.symmetric:
        yield f"{name}_zero_point", _pack_rows(rows.zero_point.T, scheme.bits).T


def _words(count: int, bits: int) -> int:
    return -(-count * bits // _WORD_BITS)


def _pack_rows(codes: NDArray[Any], bits: int) -> NDArray[Any]:
    """Signed codes are shifted to start at 0, and each row is padded to whole words."""
    shifted = codes.view(np.uint8) + np.uint8(1 << bits - 1)
    if padding := -codes.shape[1] % (_WORD_BITS // bits):
        shifted = np.pad(shifted, ((0, 0), (0, padding)))
    return nqk.pack_bits(shifted, bits).view("<i4").reshape(len(codes), -1)
