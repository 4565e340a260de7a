"""Matrices that a checkpoint stores as float8 with scales, read as the floats they stand for."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

import nqk
from nqk._containers.safetensors.header import TYPE_OF_DTYPE
from nqk._errors import USE_THE_ORIGINAL, CheckpointError, damage_error
from nqk._model.tensors import Bytes, Reader, StoredTensor
from nqk._storage import CASTS

_CODES = ("F8_E4M3", "F8_E5M2")
_SCALES = ("_scale_inv", "_scale")  # Codes are multiplied by either.
_FOR_ACTIVATIONS = ("input_scale", "activation_scale", "input_scale_ub", ".k_scale", ".v_scale")
_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")


@dataclass(frozen=True)
class _Restored(StoredTensor):
    codes: StoredTensor
    scales: StoredTensor
    block: tuple[int, ...]
    """The weights that share a scale, along each axis."""

    @property
    def grain(self) -> int:
        return self.shape[-1]

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        counts = [-(-length // size) for length, size in zip(self.shape, self.block, strict=True)]
        scales = self.scales.read().astype(np.float32).reshape(counts)
        if not np.isfinite(scales).all():
            raise damage_error(f"{self.scales.file.path}: {self.scales.name} is not finite")

        def read(first: int, slab: Bytes) -> None:
            out = self.type.decode(slab).reshape(-1, self.grain)
            read_codes(first, data := np.empty(out.size, np.uint8))
            rows = np.unravel_index(first // self.grain + np.arange(len(out)), self.shape[:-1])
            own = scales[tuple(index // n for index, n in zip(rows, self.block, strict=False))]
            codes, zeros = self.codes.type.decode(data), np.zeros(own.shape, self.codes.type.dtype)
            fields = codes.reshape(out.shape), own, zeros, codes.dtype.name, (1, self.block[-1])
            try:
                nqk.dequantize(nqk.AffineTensor(*fields), dtype=out.dtype.name, out=out)
            except ValueError as error:
                place = f"{self.file.path}: {self.name}"
                raise damage_error(f"{place} cannot be restored: {error}") from None

        with self.codes.reader() as read_codes:
            yield read


def check_restorable(config: Mapping[str, Any], place: str) -> None:
    """Refuses a config that speaks of any other quantization."""
    if not (given := config.get("quantization_config") or config.get("compression_config")):
        return
    kinds = {(weights.get("type"), weights.get("num_bits")) for weights in _weight_settings(given)}
    method = given.get("quant_method") if isinstance(given, dict) else None
    if method not in _METHODS or kinds - {("float", 8)} or given.get("transform_config"):
        raise CheckpointError(
            f"{place} says that the model is quantized already, and not as float8 with scales;"
            " use the original"
        )


def _weight_settings(given: Any) -> list[dict[str, Any]]:
    try:
        return [dict(group["weights"]) for group in given["config_groups"].values()]
    except (KeyError, TypeError, ValueError, AttributeError):
        return []


def with_float8_restored(
    tensors: Sequence[StoredTensor], config: Mapping[str, Any]
) -> list[StoredTensor]:
    """Each float8 matrix in the model's own type, in the place of its codes and scales."""
    found = {tensor.name: tensor for tensor in tensors}
    named = (config.get("dtype"), config.get("torch_dtype"))
    kind = TYPE_OF_DTYPE[next((name for name in named if name in CASTS), "bfloat16")]
    given = config.get("quantization_config")
    blocks = [weights.get("block_structure") for weights in _weight_settings(given)]
    blocks.append(given.get("weight_block_size") if isinstance(given, dict) else None)
    block = next((block for block in blocks if isinstance(block, list)), [])
    for codes in (t for t in tensors if t.type.name in _CODES and len(t.shape) > 1 and t.size):
        scales = next((found.pop(codes.name + e) for e in _SCALES if codes.name + e in found), None)
        if scales is None or not (scales.type.is_float or scales.type.name == "F8_E8M0"):
            raise CheckpointError(
                f"{codes.file.path}: {codes.name} is float8, and has no scales; {USE_THE_ORIGINAL}"
            )
        fields = codes.name, codes.shape, kind, codes.file, codes.offset
        found[codes.name] = _Restored(*fields, codes, scales, _block_of(codes, scales, block))
    return [t for t in found.values() if not (given and t.name.endswith(_FOR_ACTIVATIONS))]


def _block_of(codes: StoredTensor, scales: StoredTensor, named: list[Any]) -> tuple[int, ...]:
    """The last block along an axis may be short only if the config names the blocks' size."""
    axes, block = len(codes.shape), []
    counts, sizes = (*scales.shape, *[1] * axes)[:axes], [*[None] * axes, *named][-axes:]
    for length, count, size in zip(codes.shape, counts, sizes, strict=True):
        if type(size) is int and size > 0 and -(-length // size) == count:
            block.append(min(size, length))
        elif count and length % count == 0 and len(scales.shape) <= axes:
            block.append(length // count)
        else:
            raise CheckpointError(
                f"{scales.file.path}: {scales.name} has shape {scales.shape}, which does not fit a"
                f" matrix of shape {codes.shape}; {USE_THE_ORIGINAL}"
            )
    return tuple(block)
