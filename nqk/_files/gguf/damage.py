"""Finds NaN, infinite and broken numbers among a tensor's floats, or among its blocks' scales."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nqk._errors import QuantizationError
from nqk._files.damage import BROKEN, INFINITE, NAN, Damage, add_up
from nqk._files.gguf.slabs import stored_slabs
from nqk._files.gguf.tensor_types import TYPES
from nqk._files.tensors import StoredTensor

_Flags = Iterator[tuple[str, Any]]

# A float's unsigned type, and the bits of its infinity.
_FLOAT_BITS = {
    "f16": ("<u2", 0x7C00),
    "bf16": ("<u2", 0x7F80),
    "f32": ("<u4", 0x7F80 << 16),
    "f64": ("<u8", 0x7FF0 << 48),
}
# The bytes of a block that hold its float16 scale, and its minimum if it has one.
_FLOAT16_FIELDS = {
    **dict.fromkeys(("q4_0", "q5_0", "q8_0", "q1_0", "iq4_nl", "iq4_xs"), slice(0, 2)),
    **dict.fromkeys(("iq1_s", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"), slice(0, 2)),
    **dict.fromkeys(("q4_1", "q5_1", "q8_1", "q4_k", "q5_k"), slice(0, 4)),
    **dict.fromkeys(("q3_k", "q6_k", "tq1_0", "tq2_0"), slice(-2, None)),
    "q2_k": slice(-4, None),
}
_E8M0_NAN, _E4M3_NAN = 0xFF, 0x7F
_LARGEST_MXFP4_SCALE = 252  # Above it, the largest code overflows float32.


def _float_flags(fields: NDArray[Any], name: str) -> _Flags:
    unsigned, infinity = _FLOAT_BITS[name]
    magnitudes = np.ascontiguousarray(fields).view(unsigned) & (np.iinfo(unsigned).max >> 1)
    if magnitudes.max() >= infinity:
        yield NAN, (magnitudes > infinity).any(axis=1)
        yield INFINITE, (magnitudes == infinity).any(axis=1)


def _flags(name: str, blocks: NDArray[np.uint8]) -> _Flags:
    """Each problem, with the blocks that have it."""
    if name in _FLOAT_BITS:
        yield from _float_flags(blocks, name)
    elif name in _FLOAT16_FIELDS:
        yield from _float_flags(blocks[:, _FLOAT16_FIELDS[name]], "f16")
    elif name == "q8_k":
        yield from _float_flags(blocks[:, :4], "f32")
    elif name == "iq1_m":
        # Its scale is spread over the top four bits of its last four words.
        nibbles = (blocks[:, -7::2] >> 4).astype("<u2") << np.array([0, 4, 8, 12], "<u2")
        yield from _float_flags(nibbles.sum(axis=1, dtype="<u2", keepdims=True), "f16")
    elif name == "mxfp4":
        yield NAN, blocks[:, 0] == _E8M0_NAN
        yield BROKEN, (blocks[:, 0] > _LARGEST_MXFP4_SCALE) & (blocks[:, 0] != _E8M0_NAN)
    elif name == "nvfp4":
        # ggml reads this NaN as zero, and ignores the sign that a scale must not have.
        yield BROKEN, (blocks[:, :4] >= _E4M3_NAN).any(axis=1)


def _damage_in(tensor: StoredTensor, first: int, slab: NDArray[np.uint8]) -> Iterator[Damage]:
    kind = TYPES[tensor.stored_as]
    for problem, flags in _flags(kind.name, slab.reshape(-1, kind.block_bytes)):
        if count := int(np.count_nonzero(flags)):
            index = tensor.index_of(first + int(flags.argmax()) * kind.block_size)
            yield Damage(tensor.name, kind.name, problem, count, index)


def find_damage(tensor: StoredTensor, advance: Callable[[int], None]) -> list[Damage]:
    """One entry for each kind of problem in the tensor. `advance` is told of each slab's size."""
    found: list[Damage] = []
    for first, slab in stored_slabs(tensor):
        found += _damage_in(tensor, first, slab)
        advance(slab.nbytes * tensor.size // tensor.nbytes)
    return add_up(found)


def refuse_non_finite(tensor: StoredTensor, first: int, slab: NDArray[np.uint8]) -> None:
    """Raises for a slab's first NaN or infinity. `first` is where it starts in the tensor."""
    found = [damage for damage in _damage_in(tensor, first, slab) if damage.problem != BROKEN]
    if not found:
        return
    damage = min(found, key=lambda damage: damage.first_index)
    if tensor.dtype is None:
        what = f"{'a NaN' if damage.problem == NAN else 'an infinite'} scale in the block"
    else:
        what = "NaN" if damage.problem == NAN else "an infinity"
    raise QuantizationError(f"tensor {tensor.name} holds {what} at {damage.first_index}")
