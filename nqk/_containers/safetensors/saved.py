"""`nqk.save` and `nqk.load`: results in a safetensors file, with their codes packed."""

import json
import math
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nqk
from nqk._api.results import with_arrays
from nqk._containers.safetensors.header import BYTES, TYPE_OF_DTYPE, Entry, read_shard
from nqk._containers.safetensors.writer import make_header
from nqk._errors import CheckpointError
from nqk._model.output import atomic_output
from nqk._model.reading import SourceFile
from nqk._model.tensors import StoredTensor

_VERSION = 1
_VERSION_KEY, _RESULTS_KEY, _CHECKSUM_KEY = "nqk.version", "nqk.results", "nqk.crc32"

Result = nqk.AffineTensor | nqk.BlockTensor | nqk.GptqResult
Arrays = dict[str, NDArray[Any]]


def _taken_apart(result: object) -> tuple[dict[str, Any], Arrays]:
    if isinstance(result, nqk.GptqResult):
        facts, arrays = _taken_apart(result.tensor)
        solving = float(result.loss).hex(), float(result.damp).hex(), int(result.dead_columns)
        return facts | {"gptq": solving}, arrays
    if isinstance(result, nqk.BlockTensor):
        return {"format": result.format}, {"data": result.data}
    if not isinstance(result, nqk.AffineTensor):
        raise TypeError(f"only results of quantize and gptq are saved, not {type(result).__name__}")
    facts = {name: getattr(result, name) for name in ("format", "shape", "block", "global_scale")}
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


def save(path: str | os.PathLike[str], results: Mapping[str, Result]) -> None:
    """Store results of `quantize` and `gptq` by name, in a safetensors file for `load`.

    The file appears whole or not at all, and replaces any that is there.

    >>> nqk.save("layers.safetensors", {"up": nqk.quantize(np.ones((2, 64), "f"), "int4:32")})
    """
    if not isinstance(results, Mapping) or not all(isinstance(name, str) for name in results):
        raise TypeError("results must map names to results, as {'layer': nqk.quantize(...)} does")
    facts = {}
    arrays: Arrays = {}
    for name, result in results.items():
        facts[name], own = _taken_apart(with_arrays(result))
        arrays |= {f"{name}.{part}": array for part, array in own.items()}
    text = json.dumps(facts, ensure_ascii=False)
    metadata = {
        _VERSION_KEY: str(_VERSION),
        _RESULTS_KEY: text,
        _CHECKSUM_KEY: _checksum(text, arrays),
    }
    entries = [Entry(n, TYPE_OF_DTYPE.get(a.dtype.name, BYTES), a.shape) for n, a in arrays.items()]
    head, ranges = make_header(entries, metadata)
    with atomic_output(Path(path), [], force=True) as partial, partial.open("wb") as file:
        file.write(head)
        file.writelines(_bytes_of(arrays[name]) for name in ranges)


def _read(tensor: StoredTensor) -> NDArray[Any]:
    data = np.empty(tensor.nbytes, np.uint8)
    with tensor.reader() as read:
        read(0, data)
    return data.view(tensor.type.dtype or np.uint8).reshape(tensor.shape)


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


def load(path: str | os.PathLike[str]) -> dict[str, Result]:
    """The results that `save` stored. A damaged or newer file raises `CheckpointError`.

    >>> nqk.save("layers.safetensors", {"up": nqk.quantize(np.ones((2, 64), "f"), "q8_0")})
    >>> nqk.load("layers.safetensors")
    {'up': BlockTensor(q8_0, shape=(2, 64))}
    """
    shard = read_shard(SourceFile.at(Path(path)))
    if not any(key.startswith("nqk.") for key in shard.metadata):
        raise CheckpointError(f"{path} was not written by nqk.save")
    version, text = (shard.metadata.get(key, "") for key in (_VERSION_KEY, _RESULTS_KEY))
    if version.isdecimal() and float(version) > _VERSION:
        raise CheckpointError(f"{path} is of version {version}, which needs a newer nqk")
    try:
        arrays = {tensor.name: _read(tensor) for tensor in shard.tensors}
        if (version, shard.metadata[_CHECKSUM_KEY]) != (str(_VERSION), _checksum(text, arrays)):
            raise ValueError("its checksum is wrong")
        results: dict[str, Result] = {}
        for name, facts in json.loads(text).items():
            if facts["format"] not in nqk.FORMATS:
                raise CheckpointError(f"{path} holds {facts['format']}, which needs a newer nqk")
            tensor, *solving = _put_together(facts, arrays, f"{name}.")
            results[name] = nqk.GptqResult(tensor, *solving) if solving else tensor
    except CheckpointError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise CheckpointError(f"{path} is damaged: {error}") from None
    return results
