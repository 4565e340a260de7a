"""Quantizes a tensor a slab (a run of rows) at a time, and measures each slab's error."""

import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

import nqk
from nqk._errors import keyword
from nqk._formats import BlockFormat, Format
from nqk._model.damage import refuse_non_finite
from nqk._model.plan import Step
from nqk._model.tensors import Bytes, StoredTensor, StoredType
from nqk._runtime.ahead import Rehearsal
from nqk._storage import FLOAT8, Encoded, Quantized, Storage

_ROWS_IN_A_WORD = 8  # Zero points are packed down the columns.
_WARMUP_SHAPE = 16, 1024
_LARGEST = {"float16": 65504, FLOAT8: 448}


@dataclass(frozen=True)
class Tally:
    """The size, time and error of quantizing some weights. Tallies can be summed."""

    weights: int = 0
    nbytes: int = 0
    seconds: float = 0.0
    squared_error: float = 0.0
    squared_weights: float = 0.0
    largest_error: float = 0.0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.weights + other.weights,
            self.nbytes + other.nbytes,
            self.seconds + other.seconds,
            self.squared_error + other.squared_error,
            self.squared_weights + other.squared_weights,
            max(self.largest_error, other.largest_error),
        )

    @property
    def relative_error(self) -> float:
        """The error's root mean square over that of the weights."""
        return math.sqrt(self.squared_error / self.squared_weights) if self.squared_weights else 0.0


class Encoder:
    """Quantizes one step's tensor, through `nqk.quantize`. With `saturate`, casts clip."""

    def __init__(self, step: Step, *, saturate: bool = False) -> None:
        self._step, self._saturate = step, saturate
        self._importance = step.importance.read(step.tensor.shape[-1]) if step.importance else None
        self._calibrated = step.calibrated.read() if step.calibrated else None
        self._global_scale = None
        if step.storage and step.storage.has_global_scale:
            self._global_scale = _global_scale([step.tensor, *step.fused_with])

    def slabs(self) -> Iterator[tuple[int, Bytes]]:
        """The tensor, cut as the step needs: into whole blocks, or whole rows of one expert."""
        tensor, storage = self._step.tensor, self._step.storage
        if self._importance is not None:
            return tensor.slabs(tensor.shape[-1], math.prod(tensor.shape[-2:]))
        if storage and storage.block:
            return tensor.slabs(_ROWS_IN_A_WORD * tensor.columns)
        return tensor.slabs(storage.row_multiple if storage else 1)

    def encode(self, first: int, slab: Bytes) -> tuple[Encoded, Tally]:
        """Returns the quantized slab and its tally. `first` is its first weight's position."""
        tensor, storage = self._step.tensor, self._step.storage
        # Floats that are encoded need no pass of their own: the kernels notice.
        if storage is None or tensor.type.is_quantized:
            refuse_non_finite(tensor, first, slab, allow_infinity=self._step.allows_infinity)
        if storage is None:
            return slab, Tally(len(slab) // tensor.type.block_bytes * tensor.type.block_size)
        values = _widened(tensor.type.decode(slab))
        if storage.block or self._importance is not None:
            values = values.reshape(-1, tensor.columns)
        try:
            began = perf_counter()
            encoded = self._encoded(storage, first, values)
            seconds, sums = perf_counter() - began, _error_sums(values, encoded)
        except nqk.QuantizationError:
            self._refuse(storage, first, slab, values)
        except ValueError as error:
            raise ValueError(f"tensor {tensor.name}: {error}") from None
        if not all(map(math.isfinite, sums)):
            if not (self._step.allows_infinity and isinstance(encoded, np.ndarray)):
                self._refuse(storage, first, slab, values)
            is_kept = ~np.isinf(values)
            if not all(map(math.isfinite, sums := _error_sums(values[is_kept], encoded[is_kept]))):
                self._refuse(storage, first, slab, np.where(is_kept, values, 0))
        return encoded, Tally(values.size, encoded.nbytes, seconds, *sums)

    def _encoded(self, storage: Storage, first: int, values: NDArray[Any]) -> Encoded:
        if self._calibrated is not None:
            return _part_of(self._calibrated, first, values.size)
        if storage.is_cast:
            return nqk.cast(values, storage.format.name, saturate=self._saturate)
        importance = self._importance
        if importance is not None:
            expert = first // math.prod(self._step.tensor.shape[-2:])
            importance = importance[expert % len(importance)]
        return storage.quantize(values, importance, self._global_scale)

    def _refuse(self, storage: Storage, first: int, slab: Bytes, values: NDArray[Any]) -> NoReturn:
        """Raises for a weight that cannot be stored, with its index in the whole tensor."""
        tensor, allow_infinity = self._step.tensor, self._step.allows_infinity and storage.is_cast
        refuse_non_finite(tensor, first, slab, allow_infinity=allow_infinity)
        position = int(np.abs(values).argmax())
        name = storage.format.name
        what = f"{storage} with {storage.scale_dtype} scales" if storage.scale_dtype else name
        limit = f", whose largest value is {_LARGEST[name]:,}" if what in _LARGEST else ""
        advice = "" if self._saturate else f"; {keyword('exclude')} keeps a tensor as it is"
        raise nqk.QuantizationError(
            f"tensor {tensor.name} holds {float(values.flat[position]):g} at"
            f" {tensor.index_of(first + position)}, which is too large for {what}{limit}{advice}"
        ) from None


def hiding_warnings(storages: Iterable[Storage | None]) -> AbstractContextManager[None]:
    """For a block in which `Encoder`s run. Only nvfp4 warns, of a loss that the summary tells of.

    Hiding warnings is not safe among threads, so the other formats do without.
    """
    if any(how and (how.format.name == "nvfp4" or how.has_global_scale) for how in storages):
        return warnings.catch_warnings(action="ignore", category=nqk.QuantizationWarning)
    return nullcontext()


def _global_scale(tensors: Iterable[StoredTensor]) -> float:
    from nqk._api.microscaling import global_scale_for
    from nqk._api.values import largest_magnitude

    largest = 0.0
    for tensor in (tensor for tensor in tensors if tensor.type.is_float):
        for first, slab in tensor.slabs():
            if (largest := max(largest, largest_magnitude(tensor.type.decode(slab)))) == math.inf:
                refuse_non_finite(tensor, first, slab)
    return global_scale_for(largest)


def _part_of(whole: Quantized, first: int, count: int) -> Quantized:
    """Slices `count` weights, from `first` on, out of a quantized matrix."""
    if isinstance(whole, nqk.BlockTensor):
        start, stop = (n * whole.nbytes // math.prod(whole.shape) for n in (first, first + count))
        return replace(whole, data=whole.data.reshape(-1)[start:stop])
    return whole[first // whole.shape[1] : (first + count) // whole.shape[1]]


def _widened(values: NDArray[Any]) -> NDArray[Any]:
    """Float8 as float32, since the kernels that quantize and measure take 16 bits or more."""
    return nqk.cast(values, "float32") if values.itemsize == 1 else values


def _error_sums(values: NDArray[Any], encoded: Encoded) -> tuple[float, float, float]:
    from nqk._api.error import squared_error, squared_error_of_blocks  # They import Numba.

    if isinstance(encoded, nqk.BlockTensor):
        return squared_error_of_blocks(values, encoded)
    if not isinstance(encoded, np.ndarray):
        encoded = nqk.dequantize(encoded, dtype="float64" if values.itemsize == 8 else "float32")
    return squared_error(values, _widened(encoded))


def _kernels_dtype(kind: StoredType) -> "np.dtype[Any]":
    return kind.dtype if kind.dtype and kind.is_float else np.dtype(np.float32)


def rehearsals(steps: Iterable[Step], *, for_trials: bool = False) -> Iterator[Rehearsal]:
    """Warm-up calls that compile the kernels that the steps need, slowest first.

    A trial of a type restores its weights, where an `Encoder` only measures their error.
    """
    kinds = dict.fromkeys(
        (step.storage, _kernels_dtype(step.tensor.type), bool(step.importance))
        for step in steps
        if step.storage and step.tensor.size
    )
    # Larger blocks have longer searches.
    for kind in sorted(kinds, key=lambda kind: -kind[0].row_multiple):
        yield partial(_warm_encoder, *kind)
    for storage, dtype in dict.fromkeys(kind[:2] for kind in kinds if not kind[0].is_cast):
        yield partial(_warm_measure, storage.format, dtype, for_trials)


def _warm_encoder(storage: Storage, dtype: "np.dtype[Any]", has_importance: bool) -> None:
    x = np.ones(_WARMUP_SHAPE, dtype)
    if storage.is_cast:
        _error_sums(x, nqk.cast(x, storage.format.name))
    elif storage.block:
        nqk.dequantize(storage.quantize(x))
    else:
        storage.quantize(x, np.ones(x.shape[1], np.float32) if has_importance else None)


def _warm_measure(format: Format, dtype: "np.dtype[Any]", for_trials: bool) -> None:
    if not isinstance(format, BlockFormat):
        _error_sums(np.ones(1, dtype), np.ones(1, np.float32))
        return
    block = nqk.BlockTensor(np.zeros(format.block_bytes, np.uint8), format.name)
    if for_trials:
        nqk.dequantize(block)
    else:
        _error_sums(np.ones(format.block_size, dtype), block)
