"""Summing a layer's inputs into a Hessian, and reading it."""

from collections.abc import Callable

import numpy as np

import nqk
from benchmarks.case import Arranged, Call, Work
from benchmarks.inputs import weights
from benchmarks.peers.threaded_copy import copy_of

_MOST_NUMPY_CALLS = 16


def add(samples_a_call: int | None = None, arranged: Callable = np.asarray) -> Work:
    """Twice as many samples as columns, from a new Hessian to its matrix, so none is left waiting.

    NumPy's calls all take the same time, so it makes only the first few.
    """

    def batches(side: int) -> list[np.ndarray]:
        x = arranged(np.concatenate([weights(side), weights(side).T]))
        step = samples_a_call or len(x)
        return [x[start : start + step] for start in range(0, len(x), step)]

    def in_nqk(side: int) -> Call:
        parts = batches(side)

        def total() -> np.ndarray:
            hessian = nqk.Hessian(side)
            for part in parts:
                hessian.add(part)
            return hessian.matrix

        return total

    def in_numpy(side: int) -> Call:
        parts = batches(side)[:_MOST_NUMPY_CALLS]

        def total() -> np.ndarray:
            matrix = np.zeros((side, side), np.float32)
            for part in parts:
                matrix += part.T @ part
            return matrix

        return Arranged(total, share=sum(map(len, parts)) / (2 * side))

    return Work({"nqk": in_nqk, "numpy": in_numpy})


def matrix() -> Work:
    def in_nqk(side: int) -> Call:
        hessian = nqk.Hessian(side)
        hessian.add(weights(side)[:64])
        return lambda: hessian.matrix

    return Work({"nqk": in_nqk, "copy": copy_of()})
