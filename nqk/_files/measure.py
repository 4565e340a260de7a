"""Quantizes a checkpoint's matrices slab by slab, and keeps only the figures."""

import math
import warnings
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nqk
from nqk._api.error import squared_error
from nqk._files.damage import is_non_finite, refuse_weight
from nqk._files.recipes import Recipe
from nqk._files.rehearsals import Conversion, rehearsals
from nqk._files.tally import Tally
from nqk._files.tensors import StoredTensor
from nqk._runtime.ahead import compile_together


def reason_to_skip(tensor: StoredTensor) -> str | None:
    """Why the tensor is not a weight matrix, or None if it is one."""
    if reason := tensor.reason_to_leave:
        return reason
    if sum(length > 1 for length in tensor.shape) < 2:
        return "a vector or a scalar, not a matrix"
    return None


def measure(
    matrices: Sequence[StoredTensor], recipes: Sequence[Recipe], advance: Callable[[int], None]
) -> dict[Recipe, dict[str, Tally]]:
    """Each recipe's tally for each matrix that fits it. `advance` is told of each slab's size."""
    tallies = {
        recipe: {tensor.name: Tally() for tensor in matrices if recipe.fits(tensor.columns)}
        for recipe in recipes
    }
    fits = ((tensor.dtype, r) for tensor in matrices for r in recipes if r.fits(tensor.columns))
    compile_together(rehearsals(Conversion(np.dtype(dtype), recipe) for dtype, recipe in fits))
    rehearsed = set()
    for tensor in matrices:
        done, fitting = 0, [recipe for recipe in recipes if recipe.fits(tensor.columns)]
        for slab in tensor.slabs():
            for recipe in fitting:
                try:
                    # A new type or shape may need a new kernel, whose compiling must not be timed.
                    if (kind := (recipe, slab.dtype, slab.shape)) not in rehearsed:
                        _timed_encode(slab, recipe)
                        rehearsed.add(kind)
                    tallies[recipe][tensor.name] += _measure_slab(slab, recipe)
                except nqk.QuantizationError as error:
                    refuse_weight(tensor, done, slab, is_non_finite)
                    origin = f", counting from row {done // tensor.columns}" if done else ""
                    cause = f"as {recipe}{origin}: {error}"
                    raise nqk.QuantizationError(f"tensor {tensor.name} {cause}") from None
            done += slab.size
            advance(slab.size)
    return tallies


def _timed_encode(
    slab: NDArray[Any], recipe: Recipe
) -> tuple["NDArray[Any] | nqk.AffineTensor | nqk.BlockTensor", float]:
    # A format that clips warns of it, but here the error figures say so.
    with warnings.catch_warnings(action="ignore", category=nqk.QuantizationWarning):
        start = perf_counter()
        stored = recipe.encode(slab)
        return stored, perf_counter() - start


def _measure_slab(slab: NDArray[Any], recipe: Recipe) -> Tally:
    stored, seconds = _timed_encode(slab, recipe)
    if isinstance(stored, np.ndarray):
        restored = stored
    else:
        restored = nqk.dequantize(stored, dtype="float64" if slab.itemsize == 8 else "float32")
    sums = squared_error(slab, restored)
    if not all(map(math.isfinite, sums)):
        raise nqk.QuantizationError("its weights are too large for their squares to be summed")
    return Tally(slab.size, stored.nbytes, seconds, *sums)
