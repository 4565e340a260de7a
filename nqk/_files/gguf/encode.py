"""Turns one tensor into its new type, slab by slab, and measures the error on the way."""

import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

import nqk
from nqk._api.error import squared_error
from nqk._files.gguf.damage import refuse_non_finite
from nqk._files.gguf.decode import decode
from nqk._files.gguf.plan import Step
from nqk._files.gguf.slabs import stored_slabs
from nqk._files.gguf.tensor_types import TYPES, TensorType
from nqk._files.tally import Tally


class Piece(NamedTuple):
    data: NDArray[np.uint8]
    """Valid until the next piece is asked for."""
    tally: Tally


def encode_tensor(
    step: Step,
    importance: NDArray[np.float32] | None = None,
    solved: NDArray[np.uint8] | None = None,
) -> Iterator[Piece]:
    """`importance` has a row for each expert. `solved` bytes are only measured."""
    tensor, kind = step.tensor, TYPES[step.tensor.stored_as]
    for first, slab in stored_slabs(tensor, whole_rows=importance is not None):
        # Floats that are encoded need no pass of their own: the kernels notice.
        if step.is_copy or kind.is_quantized:
            refuse_non_finite(tensor, first, slab)
        if step.is_copy:
            yield Piece(slab, Tally(len(slab) // kind.block_bytes * kind.block_size, len(slab)))
            continue
        values, weights = decode(slab, kind), None
        if solved is not None:
            start, stop = map(step.target.nbytes, (first, first + values.size))
            data = solved.reshape(-1)[start:stop]
            yield _measured(values, data, decode(data, step.target))
            continue
        if importance is not None:
            values = values.reshape(-1, tensor.shape[-1])
            weights = importance[first // math.prod(tensor.shape[-2:]) % len(importance)]
        try:
            piece = _encode(values, step.target, weights)
        except nqk.QuantizationError:
            refuse_non_finite(tensor, first, slab)
            _refuse_too_large(step, first, values)
        except ValueError as error:
            raise ValueError(f"tensor {tensor.name}: {error}") from None
        yield piece


def _encode(values: NDArray[Any], target: TensorType, importance: NDArray[Any] | None) -> Piece:
    if target.dtype is not None:
        restored = nqk.cast(values, target.dtype)
        data = restored.view(np.uint8)
    else:
        # A format that clips warns of it, but here the error figures say so.
        with warnings.catch_warnings(action="ignore", category=nqk.QuantizationWarning):
            blocks = nqk.quantize(values, target.name, importance=importance)
        assert isinstance(blocks, nqk.BlockTensor)
        data, restored = blocks.data, nqk.dequantize(blocks)
    return _measured(values, data, restored)


def _measured(values: NDArray[Any], data: NDArray[np.uint8], restored: NDArray[Any]) -> Piece:
    sums = squared_error(values, restored)
    if not all(map(math.isfinite, sums)):
        raise nqk.QuantizationError
    return Piece(data, Tally(values.size, data.nbytes, 0.0, *sums))


def _refuse_too_large(step: Step, first: int, values: NDArray[Any]) -> NoReturn:
    """A kernel knows an index in the slab; the user needs the one in the tensor."""
    position = int(np.abs(values).argmax())
    raise nqk.QuantizationError(
        f"tensor {step.tensor.name} holds {float(values.flat[position]):g} at"
        f" {step.tensor.index_of(first + position)}, which is too large for {step.target.name}"
    ) from None
