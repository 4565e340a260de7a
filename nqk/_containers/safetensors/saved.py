"""`nqk.save` and `nqk.load`: results and arrays in a safetensors file, with codes packed."""

import json
import math
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import nqk
from nqk._api.arrays import as_array, clean
from nqk._api.results import with_arrays
from nqk._containers.safetensors.header import BYTES, TYPE_OF_DTYPE, Entry, read_shard
from nqk._containers.safetensors.writer import make_header
from nqk._errors import CheckpointError, damage_error
from nqk._model.output import atomic_output
from nqk._model.reading import SourceFile
from nqk._model.tensors import StoredTensor, StoredType

_VERSIONS = _ONLY_RESULTS, _WITH_ARRAYS = "1", "2"
_VERSION_KEY, _RESULTS_KEY, _CHECKSUM_KEY = "nqk.version", "nqk.results", "nqk.crc32"

Result = nqk.AffineTensor | nqk.BlockTensor | nqk.GptqResult
Arrays = dict[str, NDArray[Any]]

_NUMBERS = {"bool": "BOOL"} | {
    f"{sign}int{bits}": f"{sign.upper() or 'I'}{bits}"
    for sign in ("", "u")
    for bits in (8, 16, 32, 64)
}
_TYPES = {
    # safetensors has no type for these with a byte for each element.
    **dict.fromkeys(("int2", "uint2", "int4", "uint4"), BYTES),
    **dict.fromkeys(("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"), BYTES),
    **{name: StoredType(own, 1, np.dtype(name).itemsize) for name, own in _NUMBERS.items()},
    **TYPE_OF_DTYPE,
}


def _plain(value: object, name: str) -> NDArray[Any]:
    if not (hasattr(value, "__array__") or hasattr(value, "__dlpack__")):
        kind = type(value).__name__
        raise TypeError(f"{name!r} must be an array, or a result of quantize or gptq, not {kind}")
    array = as_array(value)
    if array.dtype.name not in _TYPES:
        raise TypeError(
            f"{name!r} is an array of {array.dtype}, which safetensors cannot hold; convert it with"
            " astype"
        )
    return clean(array)


def _taken_apart(result: object, name: str) -> tuple[dict[str, Any], Arrays]:
    if isinstance(result, nqk.GptqResult):
        facts, arrays = _taken_apart(result.tensor, name)
        solving = float(result.loss).hex(), float(result.damp).hex(), int(result.dead_columns)
        return facts | {"gptq": solving}, arrays
    if isinstance(result, nqk.BlockTensor):
        return {"format": result.format}, {"data": result.data}
    if not isinstance(result, nqk.AffineTensor):
        array = _plain(result, name)
        return {"dtype": array.dtype.name}, {"values": array}
    facts = {key: getattr(result, key) for key in ("format", "shape", "block", "global_scale")}
    bits, zeros = int(nqk.FORMATS[result.format].bits), result.zero_point
    is_constant = zeros.tobytes() == zeros.flat[:1].tobytes() * zeros.size
    arrays = {
        "codes": nqk.pack_bits(result.codes, bits),
        "scale": result.scale,
        "zero_point": nqk.pack_bits(zeros.flat[:1] if is_constant else zeros, bits),
    }
    if result.group_index is not None:
        arrays["group_index"] = result.group_index
    return facts | {"has_one_zero_point": is_constant}, arrays


def _checksum(results: str, arrays: Arrays) -> str:
    total = zlib.crc32(results.encode())
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(ascii((name, array.dtype.name, array.shape)).encode(), total)
        total = zlib.crc32(_bytes_of(array), total)
    return f"{total:08x}"


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return np.ravel(array).view(np.uint8).data


def save(path: str | os.PathLike[str], results: Mapping[str, Result | ArrayLike]) -> None:
    """Store arrays and results of `quantize` and `gptq` by name, in a safetensors file.

    The file appears whole or not at all, and replaces any that is there.

    >>> nqk.save("layers.safetensors", {"up": nqk.quantize(np.ones((2, 64), "f"), "int4:32")})
    """
    if not isinstance(results, Mapping) or not all(isinstance(name, str) for name in results):
        raise TypeError("results must map names to results, as {'layer': nqk.quantize(...)} does")
    facts = {}
    arrays: Arrays = {}
    for name, result in results.items():
        facts[name], own = _taken_apart(with_arrays(result), name)
        arrays |= {f"{name}.{part}": array for part, array in own.items()}
    text = json.dumps(facts, ensure_ascii=False)
    metadata = {
        # The oldest version that holds it, so that earlier releases open what they can.
        _VERSION_KEY: _WITH_ARRAYS if any("dtype" in f for f in facts.values()) else _ONLY_RESULTS,
        _RESULTS_KEY: text,
        _CHECKSUM_KEY: _checksum(text, arrays),
    }
    entries = [Entry(n, _TYPES[a.dtype.name], a.shape) for n, a in arrays.items()]
    head, ranges = make_header(entries, metadata)
    with atomic_output(Path(path), [], force=True) as partial, partial.open("wb") as file:
        file.write(head)
        file.writelines(_bytes_of(arrays[name]) for name in ranges)


def _read(tensor: StoredTensor, dtype: str | None) -> NDArray[Any]:
    data = np.empty(tensor.nbytes, np.uint8)
    with tensor.reader() as read:
        read(0, data)
    return data.view(dtype or tensor.type.dtype or np.uint8).reshape(tensor.shape)


def _put_together(facts: dict[str, Any], arrays: Arrays, prefix: str) -> Iterator[Any]:
    """The tensor, and then what `gptq` told of it."""
    row: Any = nqk.FORMATS[facts["format"]]

    def unpacked(part: str, shape: tuple[int, ...], *, is_constant: bool = False) -> Any:
        count, signed = math.prod(shape), getattr(row, "signed", False)
        stored = min(count, 1) if is_constant else count
        codes = nqk.unpack_bits(arrays[prefix + part], row.bits, count=stored, signed=signed)
        return (codes.repeat(count) if is_constant else codes).view(row.dtype).reshape(shape)

    if "shape" not in facts:
        yield nqk.BlockTensor(arrays[f"{prefix}data"], row.name)
    else:
        codes, scale = unpacked("codes", tuple(facts["shape"])), arrays[f"{prefix}scale"]
        zeros = unpacked("zero_point", scale.shape, is_constant=facts["has_one_zero_point"])
        rest = tuple(facts["block"]), arrays.get(f"{prefix}group_index"), facts["global_scale"]
        yield nqk.AffineTensor(codes, scale, zeros, row.name, *rest)
    if "gptq" in facts:
        loss, damp, dead_columns = facts["gptq"]
        yield from (float.fromhex(loss), float.fromhex(damp), dead_columns)


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The results and arrays that `save` stored. A damaged or newer file raises `CheckpointError`.

    >>> nqk.save("layers.safetensors", {"up": nqk.quantize(np.ones((2, 64), "f"), "q8_0")})
    >>> nqk.load("layers.safetensors")
    {'up': BlockTensor(q8_0, shape=(2, 64))}
    """
    shard = read_shard(SourceFile.at(Path(path)))
    if not any(key.startswith("nqk.") for key in shard.metadata):
        raise CheckpointError(f"{path} was not written by nqk.save; open it with safetensors")
    version, text = (shard.metadata.get(key, "") for key in (_VERSION_KEY, _RESULTS_KEY))
    if version.isdecimal() and float(version) > int(_VERSIONS[-1]):
        raise CheckpointError(f"{path} is of version {version}, which needs a newer nqk")
    try:
        every = json.loads(text)
        dtypes = {f"{name}.values": facts.get("dtype") for name, facts in every.items()}
        if unknown := set(dtypes.values()) - {None, *_TYPES}:
            raise ValueError(f"it names the dtype {unknown.pop()!r}")
        arrays = {tensor.name: _read(tensor, dtypes.get(tensor.name)) for tensor in shard.tensors}
        if version not in _VERSIONS or shard.metadata[_CHECKSUM_KEY] != _checksum(text, arrays):
            raise ValueError("its checksum is wrong")
        results: dict[str, Any] = {}
        for name, facts in every.items():
            if "dtype" in facts:
                results[name] = arrays[f"{name}.values"]
                continue
            if facts["format"] not in nqk.FORMATS:
                raise CheckpointError(f"{path} holds {facts['format']}, which needs a newer nqk")
            tensor, *solving = _put_together(facts, arrays, f"{name}.")
            results[name] = nqk.GptqResult(tensor, *solving) if solving else tensor
    except CheckpointError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise damage_error(f"{path} is damaged: {error}") from None
    return results
