"""The tensors that stand for one matrix in a compressed-tensors checkpoint, written and read."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nqk
from nqk._containers.safetensors.header import BYTES, TYPE_OF_DTYPE, Entry
from nqk._errors import USE_THE_ORIGINAL, CheckpointError, damage_error
from nqk._formats import E8M0, ROW
from nqk._model.tensors import QuantizedMatrix, StoredTensor
from nqk._storage import FLOAT8, Storage

_WORD, _WORD_BITS = TYPE_OF_DTYPE["int32"], 32
_FORMATS = {
    **{("int", 4): "int4", ("int", 8): "int8"},
    **{("float", 4): "float4_e2m1fn", ("float", 6): "float6_e2m3fn", ("float", 8): FLOAT8},
}
_STRATEGIES = ("tensor", "channel", "group", "tensor_group")
_OTHER_CHANGES = ("output_activations", "kv_cache_scheme", "transform_config")
# As compressed-tensors names them, and then block float8, GPTQ and AWQ checkpoints.
_CODES = ("weight_packed", "weight", "qweight")
_SCALES = ("weight_scale", "weight_global_scale", "weight_scale_2", "weight_scale_inv", "scales")
_BESIDE_CODES = ("weight_shape", "weight_zero_point", "weight_g_idx", "qzeros", "g_idx")
_SUFFIXES = ("", "_scale", "_packed", "_shape", "_zero_point", "_global_scale")


def entries(name: str, shape: tuple[int, ...], storage: Storage) -> Iterator[Entry]:
    """What a file's header lists for the matrix."""
    (rows, columns), bits = shape, int(storage.format.bits)
    groups = 1 if storage.block == ROW else columns // (storage.block or 1)
    scales = BYTES if storage.scale_dtype == E8M0.name else TYPE_OF_DTYPE[str(storage.scale_dtype)]
    yield Entry(f"{name}_scale", scales, (rows, groups))
    if storage.is_integer:
        yield Entry(f"{name}_packed", _WORD, (rows, -(-columns * bits // _WORD_BITS)))
        yield Entry(f"{name}_shape", TYPE_OF_DTYPE["int64"], (2,))
    elif bits < 8:
        yield Entry(f"{name}_packed", BYTES, (rows, columns * bits // 8))
    else:
        yield Entry(name, TYPE_OF_DTYPE[FLOAT8], shape)
    if storage.has_zero_points:
        yield Entry(f"{name}_zero_point", _WORD, (-(-rows * bits // _WORD_BITS), groups))
    if storage.has_global_scale:
        yield Entry(f"{name}_global_scale", TYPE_OF_DTYPE["float32"], (1,))


def split(
    shape: tuple[int, ...], storage: Storage, rows: "nqk.AffineTensor", is_first: bool
) -> list[NDArray[Any]]:
    """What the next `rows` add to each entry. All slabs but the last hold a multiple of 8 rows."""
    from nqk._api.host_layouts import compressed_tensors  # Refusals need not wait for Numba.

    arrays = compressed_tensors(rows, has_zero_points=storage.has_zero_points)
    if storage.is_integer:
        arrays["weight_shape"] = np.array(shape, "<i8")
    once = () if is_first else ("weight_shape", "weight_global_scale")
    return [array[:0] if name in once else array for name, array in arrays.items()]


def _unpack_rows(words: NDArray[Any], bits: int, columns: int) -> NDArray[Any]:
    data = words.flatten().view(np.uint8)
    shifted = nqk.unpack_bits(data, bits, count=data.size * 8 // bits).reshape(len(words), -1)
    return (shifted[:, :columns] - np.uint8(1 << bits - 1)).view(np.int8)


@dataclass(frozen=True)
class CompressedMatrix:
    name: str
    shape: tuple[int, ...]
    format: str
    pieces: Mapping[str, StoredTensor]
    """By what each adds to the name."""

    def read_floats(self, out: NDArray[np.float32]) -> None:
        """Fills `out` with the matrix's values."""
        try:
            nqk.dequantize(self._tensor(), out=out)
        except CheckpointError:
            raise
        except (ValueError, TypeError, ZeroDivisionError) as error:
            path = self.pieces["_scale"].file.path
            raise damage_error(f"{path}: {self.name} is damaged: {error}") from None

    def _tensor(self) -> "nqk.AffineTensor":
        scale = np.atleast_2d(_read(self.pieces["_scale"]))
        bits = int(nqk.FORMATS[self.format].bits)
        scale = scale.view(E8M0) if scale.dtype == np.uint8 else scale
        block = tuple(size // count for size, count in zip(self.shape, scale.shape, strict=True))
        if self.format == FLOAT8:
            codes = _read(self.pieces[""])
        elif self.format.startswith("float"):
            codes = nqk.unpack_bits(
                _read(self.pieces["_packed"]), bits, count=math.prod(self.shape)
            )
            codes = codes.view(self.format).reshape(self.shape)
        else:
            codes = _unpack_rows(_read(self.pieces["_packed"]), bits, self.shape[1])
        zero_point, second = np.zeros(scale.shape, codes.dtype), self.pieces.get("_global_scale")
        if self.format.startswith("int") and "_zero_point" in self.pieces:
            zero_point = _unpack_rows(_read(self.pieces["_zero_point"]).T, bits, len(scale)).T
        global_scale = _read(second).item() if second else None
        return nqk.AffineTensor(codes, scale, zero_point, self.format, block, None, global_scale)


def _read(tensor: StoredTensor) -> NDArray[Any]:
    if tensor.type == BYTES:
        tensor = replace(tensor, type=replace(BYTES, dtype=np.dtype(np.uint8)))
    if tensor.type.dtype is None or not tensor.size:
        raise damage_error(f"{tensor.file.path}: {tensor.name} is empty or of an unexpected type")
    return tensor.read()


def find_compressed(
    tensors: Sequence[StoredTensor], settings: Any, folder: object
) -> list[CompressedMatrix]:
    """The matrices that the config's `quantization_config`, given as `settings`, describes."""
    if not settings:
        return []
    by_name, format = {tensor.name: tensor for tensor in tensors}, _format_of(settings)
    if format is None or any(name.endswith("_g_idx") for name in by_name):
        raise CheckpointError(
            f"{folder} is quantized in a way that nqk cannot read; it reads compressed-tensors"
            " checkpoints with weights alone in int4, int8, float8, MX or NVFP4, so"
            f" {USE_THE_ORIGINAL}"
        )
    matrices, needed = [], {"" if format == FLOAT8 else "_packed"}
    needed |= {"_shape"} if format.startswith("int") else set()
    for name in (name.removesuffix("_scale") for name in by_name if name.endswith(".weight_scale")):
        pieces = {end: by_name[name + end] for end in _SUFFIXES if name + end in by_name}
        for suffix in needed - set(pieces):
            raise damage_error(f"{folder} has scales for {name}, but no {name}{suffix}")
        matrices.append(CompressedMatrix(name, _shape_of(pieces, format), format, pieces))
    return matrices


def _shape_of(pieces: Mapping[str, StoredTensor], format: str) -> tuple[int, ...]:
    if format.startswith("int"):
        return tuple(map(int, _read(pieces["_shape"]).flat))
    *rows, nbytes = pieces["" if format == FLOAT8 else "_packed"].shape or (0,)
    return *rows, 8 * nbytes // int(nqk.FORMATS[format].bits)


def _format_of(settings: Any) -> str | None:
    """The weights' format, or None if there are several or the activations are quantized."""
    try:
        groups = list(settings["config_groups"].values())
        weights, others = groups[0]["weights"], [*map(settings.get, _OTHER_CHANGES)]
        for group in groups:
            others += [group["weights"] != weights, *map(group.get, _OTHER_CHANGES)]
            if inputs := group.get("input_activations"):
                is_experts = all(r"\.experts\." in target for target in group["targets"])
                others.append(not (inputs["dynamic"] and (is_experts or settings["dequantize"])))
        is_plain = weights["strategy"] in _STRATEGIES and not any(others)
        if settings["quant_method"] != "compressed-tensors" or not is_plain:
            return None
        return _FORMATS[weights["type"], weights["num_bits"]]
    except (LookupError, TypeError, ValueError, AttributeError):
        return None


def find_coded(
    tensors: Sequence[StoredTensor], settings: Callable[[], Any]
) -> Iterator[QuantizedMatrix]:
    """Codes with scales beside them, by any common layout. `settings` may give their bits."""
    by_name = {tensor.name: tensor for tensor in tensors}
    for codes in tensors:
        layer, dot, leaf = codes.name.rpartition(".")
        if leaf not in _CODES or codes.type.is_float or not codes.size:
            continue
        near = {end: by_name.get(layer + dot + end) for end in (*_SCALES, *_BESIDE_CODES)}
        scales = [
            s for end in _SCALES if (s := near[end]) and (s.type.is_float or s.nbytes == s.size)
        ]
        if scales:
            own = [codes, *(tensor for tensor in near.values() if tensor)]
            yield QuantizedMatrix(*_count_codes(codes, near["weight_shape"], settings), own, scales)


def _count_codes(
    codes: StoredTensor, shape: StoredTensor | None, settings: Callable[[], Any]
) -> tuple[str, int]:
    """The name of the codes' format, and how many weights they hold."""
    if codes.type.name == "U8" and codes.name.endswith("_packed"):
        is_six = _format_of(settings()) == "float6_e2m3fn"
        return ("float6", codes.size * 4 // 3) if is_six else ("float4", 2 * codes.size)
    if codes.type == _WORD:
        if shape and shape.size and shape.type.name in ("I32", "I64"):
            if (size := math.prod(shape.read().reshape(-1).tolist())) > 0:
                return f"int{8 * codes.nbytes // size}", size
        elif isinstance(given := settings(), dict):
            bits = given.get("bits") or {"int4": 4, "int8": 8}.get(_format_of(given) or "")
            if isinstance(bits, int) and bits > 0:
                return f"int{bits}", 8 * codes.nbytes // bits
    return codes.type.name, codes.size
