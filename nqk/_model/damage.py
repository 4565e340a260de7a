"""Finds NaN, infinite and broken numbers among a tensor's floats, or among its scales."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from nqk._errors import QuantizationError
from nqk._formats import BLOCK_FORMATS
from nqk._model.tensors import Bytes, StoredTensor, StoredType

NAN, INFINITE, BROKEN = "NaN", "infinite", "broken"

_Flags = Iterator[tuple[str, Any]]

# A float's unsigned type, and the bits of its infinity.
_FLOAT_BITS = {
    "float16": ("<u2", 0x7C00),
    "bfloat16": ("<u2", 0x7F80),
    "float32": ("<u4", 0x7F80 << 16),
    "float64": ("<u8", 0x7FF0 << 48),
}
_FLOAT16_AT = {row.name: row.float16_at for row in BLOCK_FORMATS} | {"q8_1": (0, 2)}
_E8M0_NAN, _E4M3_NAN = 0xFF, 0x7F
_LARGEST_MXFP4_SCALE = 252  # Above it, the largest code overflows float32.


@dataclass(frozen=True)
class Damage:
    name: str
    stored_as: str
    problem: str
    """NaN, infinite or broken."""
    count: int
    """Of blocks, or of elements in a tensor of floats."""
    first_index: list[int]


def _float_flags(fields: NDArray[Any], name: str) -> _Flags:
    unsigned, infinity = _FLOAT_BITS[name]
    magnitudes = np.ascontiguousarray(fields).view(unsigned) & (np.iinfo(unsigned).max >> 1)
    if magnitudes.max() >= infinity:
        yield NAN, (magnitudes > infinity).any(axis=1)
        yield INFINITE, (magnitudes == infinity).any(axis=1)


def _flags(kind: StoredType, slab: Bytes) -> _Flags:
    """Each problem, with the blocks that have it."""
    name, blocks = kind.name, slab.reshape(-1, kind.block_bytes)
    if kind.dtype is not None and kind.is_float:
        yield from _float_flags(blocks, kind.dtype.name)
    elif kind.dtype is not None and kind.dtype.kind != "i":
        with np.errstate(invalid="ignore"):
            flags = np.isnan(kind.decode(slab)), np.isinf(kind.decode(slab))
        yield from zip((NAN, INFINITE), flags, strict=True)
    elif places := _FLOAT16_AT.get(name):
        yield from _float_flags(blocks[:, places[0] : places[-1] + 2], "float16")
    elif name == "q8_k":
        yield from _float_flags(blocks[:, :4], "float32")
    elif name == "iq1_m":
        # Its scale is spread over the top four bits of its last four words.
        nibbles = (blocks[:, -7::2] >> 4).astype("<u2") << np.array([0, 4, 8, 12], "<u2")
        yield from _float_flags(nibbles.sum(axis=1, dtype="<u2", keepdims=True), "float16")
    elif name == "mxfp4":
        yield NAN, blocks[:, 0] == _E8M0_NAN
        yield BROKEN, (blocks[:, 0] > _LARGEST_MXFP4_SCALE) & (blocks[:, 0] != _E8M0_NAN)
    elif name == "nvfp4":
        # ggml reads this NaN as zero, and ignores the sign that a scale must not have.
        yield BROKEN, (blocks[:, :4] >= _E4M3_NAN).any(axis=1)


def _scale_flags(kind: StoredType, slab: Bytes) -> _Flags:
    """A tensor of scales must not hold zero either. Plain bytes there are powers of two."""
    if kind.dtype is None:
        kind = replace(kind, dtype=np.dtype(ml_dtypes.float8_e8m0fnu))
    yield from _flags(kind, slab)
    with np.errstate(invalid="ignore"):
        is_zero = kind.decode(slab).astype(np.float64) == 0
    yield BROKEN, is_zero


def _damage_in(tensor: StoredTensor, first: int, flags: _Flags) -> Iterator[Damage]:
    for problem, is_bad in flags:
        if count := int(np.count_nonzero(is_bad)):
            index = tensor.index_of(first + int(is_bad.argmax()) * tensor.type.block_size)
            yield Damage(tensor.name, tensor.type.name, problem, count, index)


def find_damage(
    tensor: StoredTensor, advance: Callable[[int], None], *, is_scales: bool = False
) -> list[Damage]:
    """One entry for each kind of problem in the tensor. `advance` is told of each slab's size."""
    found: dict[str, Damage] = {}
    for first, slab in tensor.slabs():
        flags = (_scale_flags if is_scales else _flags)(tensor.type, slab)
        for damage in _damage_in(tensor, first, flags):
            known = found.get(damage.problem, replace(damage, count=0))
            found[damage.problem] = replace(known, count=known.count + damage.count)
        advance(slab.nbytes * tensor.size // tensor.nbytes)
    return list(found.values())


def refuse_non_finite(
    tensor: StoredTensor, first: int, slab: Bytes, *, allow_infinity: bool = False
) -> None:
    """Raises for a slab's first NaN or infinity. `first` is where it starts in the tensor."""
    refused = (NAN,) if allow_infinity else (NAN, INFINITE)
    found = _damage_in(tensor, first, _flags(tensor.type, slab))
    if not (damages := [damage for damage in found if damage.problem in refused]):
        return
    damage = min(damages, key=lambda damage: damage.first_index)
    if tensor.type.is_quantized:
        what = f"{'a NaN' if damage.problem == NAN else 'an infinite'} scale in the block"
    else:
        what = "NaN" if damage.problem == NAN else "an infinity"
    raise QuantizationError(
        f"tensor {tensor.name} holds {what} at {damage.first_index}; use an undamaged copy"
    )
