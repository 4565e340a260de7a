"""Reads the matrices of a compressed-tensors checkpoint: the inverse of `layout`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nqk
from nqk._files.errors import CheckpointError
from nqk._files.safetensors.scheme import FLOAT8, Scheme
from nqk._files.safetensors_file import as_numbers
from nqk._files.tensors import StoredTensor

_FORMATS = {("int", 4): "int4", ("int", 8): "int8", ("float", 8): FLOAT8}
_OTHER_CHANGES = ("input_activations", "output_activations", "kv_cache_scheme", "transform_config")
_SUFFIXES = ("", "_scale", "_packed", "_shape", "_zero_point")


@dataclass(frozen=True)
class CompressedMatrix:
    name: str
    shape: tuple[int, ...]
    format: str
    parts: Mapping[str, StoredTensor]
    """By what each adds to the name."""

    def read(self, out: NDArray[np.float32]) -> None:
        try:
            nqk.dequantize(self._tensor(), out=out)
        except CheckpointError:
            raise
        except (ValueError, TypeError, ZeroDivisionError) as error:
            path = self.parts["_scale"].path
            raise CheckpointError(f"{path}: {self.name} is damaged: {error}") from None

    def _tensor(self) -> "nqk.AffineTensor":
        scale = np.atleast_2d(_read_whole(self.parts["_scale"]))
        block = tuple(size // count for size, count in zip(self.shape, scale.shape, strict=True))
        if self.format == FLOAT8:
            codes = _read_whole(self.parts[""])
        else:
            codes = self._unpack_rows(_read_whole(self.parts["_packed"]), self.shape[1])
        zero_point = np.zeros(scale.shape, codes.dtype)
        if self.format != FLOAT8 and "_zero_point" in self.parts:
            zero_point = self._unpack_rows(_read_whole(self.parts["_zero_point"]).T, len(scale)).T
        return nqk.AffineTensor(codes, scale, zero_point, self.format, block)

    def _unpack_rows(self, words: NDArray[Any], columns: int) -> NDArray[Any]:
        bits, data = Scheme(self.format).bits, words.flatten().view(np.uint8)
        shifted = nqk.unpack_bits(data, bits, count=data.size * 8 // bits).reshape(len(words), -1)
        return (shifted[:, :columns] - np.uint8(1 << bits - 1)).view(np.int8)


def _read_whole(tensor: StoredTensor) -> NDArray[Any]:
    tensor = as_numbers(tensor)
    if tensor.dtype is None or not tensor.size:
        raise CheckpointError(f"{tensor.path}: {tensor.name} is empty or of an unexpected type")
    return next(tensor.runs(tensor.size))[1].reshape(tensor.shape)


def find_compressed(
    tensors: Sequence[StoredTensor], settings: Any, folder: Path
) -> list[CompressedMatrix]:
    """`settings` is the config's `quantization_config`."""
    if not settings:
        return []
    by_name, format = {tensor.name: tensor for tensor in tensors}, _format_of(settings)
    if format is None or any(name.endswith("_g_idx") for name in by_name):
        raise CheckpointError(
            f"{folder} is quantized in a way that nqk cannot read; it reads compressed-tensors"
            " checkpoints with weights alone in int4, int8 or float8, by tensor, row or group"
        )
    matrices = []
    for name in (name.removesuffix("_scale") for name in by_name if name.endswith(".weight_scale")):
        parts = {suffix: by_name[name + suffix] for suffix in _SUFFIXES if name + suffix in by_name}
        for suffix in {""} - set(parts) if format == FLOAT8 else {"_packed", "_shape"} - set(parts):
            raise CheckpointError(f"{folder} has scales for {name}, but no {name}{suffix}")
        shape = parts[""].shape if format == FLOAT8 else _read_whole(parts["_shape"]).flat
        matrices.append(CompressedMatrix(name, tuple(map(int, shape)), format, parts))
    return matrices


def _format_of(settings: Any) -> str | None:
    try:
        (group,) = settings["config_groups"].values()
        others = [*map(settings.get, _OTHER_CHANGES), *map(group.get, _OTHER_CHANGES)]
        is_plain = group["weights"]["strategy"] in ("tensor", "channel", "group") and not any(
            others
        )
        if settings["quant_method"] != "compressed-tensors" or not is_plain:
            return None
        return _FORMATS[group["weights"]["type"], group["weights"]["num_bits"]]
    except (KeyError, TypeError, ValueError, AttributeError):
        return None
