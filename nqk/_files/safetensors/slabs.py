"""Converts one tensor a slab at a time, and names the weight at fault if it cannot."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nqk
from nqk._api.error import squared_error
from nqk._calibration.outcome import Tensor
from nqk._files.damage import is_non_finite, refuse_weight
from nqk._files.safetensors import layout
from nqk._files.safetensors.plan import PlannedTensor
from nqk._files.safetensors.writer import Writer
from nqk._files.safetensors_file import as_numbers
from nqk._files.tally import Tally
from nqk._files.tensors import SLAB_WEIGHTS, StoredTensor

Array = NDArray[Any]


def _rows_of(solved: "nqk.AffineTensor", first: int, count: int) -> "nqk.AffineTensor":
    codes, scale, zero_point = (
        field[first : first + count] for field in (solved.codes, solved.scale, solved.zero_point)
    )
    return replace(solved, codes=codes, scale=scale, zero_point=zero_point)


def write_tensor(
    writer: Writer, planned: PlannedTensor, solved: "Tensor | None"
) -> Iterator[Tally]:
    """Yields after each slab. `solved` is what a calibration made of the tensor."""
    if planned.reason:
        return _copy(writer, as_numbers(planned.source))
    if planned.scheme.is_cast:
        return _cast(writer, planned.source, planned.scheme.format)
    return _quantize(writer, planned, solved)


def _copy(writer: Writer, tensor: StoredTensor) -> Iterator[Tally]:
    if tensor.dtype is None:
        for _, run in replace(tensor, shape=(tensor.nbytes,), dtype=np.dtype(np.uint8)).runs():
            writer.append(tensor.name, run)
        yield Tally(tensor.size)
        return
    for start, run in tensor.runs():
        refuse_weight(tensor, start, run, np.isnan)  # An infinity may be meant, as in a mask.
        writer.append(tensor.name, run)
        yield Tally(run.size)


def _cast(writer: Writer, tensor: StoredTensor, format: str) -> Iterator[Tally]:
    for start, run in tensor.runs():
        cast = nqk.cast(run, format)
        sums = squared_error(run, cast)
        if not all(map(math.isfinite, sums)):
            refuse_weight(tensor, start, run, np.isnan)
            finite = np.isfinite(run)
            advice = f", which is too large for {format}; --exclude keeps a tensor as it is"
            refuse_weight(tensor, start, np.where(finite & np.isinf(cast), run, 0), np.abs, advice)
            sums = squared_error(run[finite], cast[finite])
        writer.append(tensor.name, cast)
        yield Tally(run.size, cast.nbytes, 0.0, *sums)


def _quantize(writer: Writer, planned: PlannedTensor, solved: "Tensor | None") -> Iterator[Tally]:
    tensor, columns = planned.source, planned.source.shape[1]
    least = layout.ROW_MULTIPLE * columns
    for start, run in tensor.runs(max(SLAB_WEIGHTS // least, 1) * least):
        rows = run.reshape(-1, columns)
        try:
            if isinstance(solved, nqk.AffineTensor):
                stored = _rows_of(solved, start // columns, len(rows))
            else:
                rounded = planned.recipe.quantize(rows)
                assert isinstance(rounded, nqk.AffineTensor)
                stored = rounded
            sums = squared_error(rows, nqk.dequantize(stored))
        except nqk.QuantizationError:
            refuse_weight(tensor, start, run, is_non_finite)
            raise nqk.QuantizationError(
                f"tensor {tensor.name} is too large for {planned.scale_dtype} scales;"
                " --exclude keeps a tensor as it is"
            ) from None
        for name, piece in layout.pieces(tensor, planned.scheme, stored, is_first=not start):
            writer.append(name, piece)
        yield Tally(run.size, stored.nbytes, 0.0, *sums)
