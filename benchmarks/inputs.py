"""Seeded inputs, the same for every contender."""

from functools import cache
from typing import Any

import numpy as np

import nqk

_LARGEST_DRAWN = 4096  # Drawing more takes longer than timing it.


@cache
def weights(side: int, dtype: str = "float32") -> np.ndarray:
    if dtype != "float32":
        return weights(side).astype(nqk.FORMATS[dtype].dtype)
    if side > _LARGEST_DRAWN:
        repeats = -(-side // _LARGEST_DRAWN)
        return np.ascontiguousarray(np.tile(weights(_LARGEST_DRAWN), (repeats,) * 2)[:side, :side])
    # A spread of 4, so that rounding to integers has real work to do.
    return 4 * np.random.default_rng(0).standard_normal((side, side), dtype=np.float32)


@cache
def hessian(side: int) -> np.ndarray:
    """X'X of activations with shared directions and uneven sizes, as a real layer's have."""
    rng = np.random.default_rng(1)
    samples, directions = 2 * side, side // 8
    shared = rng.standard_normal((samples, directions), dtype=np.float32)
    x = shared @ rng.standard_normal((directions, side), dtype=np.float32) / directions**0.5
    x += 0.5 * rng.standard_normal((samples, side), dtype=np.float32)
    x *= rng.lognormal(0, 0.5, side).astype(np.float32)
    return x.T @ x


@cache
def importance(side: int) -> np.ndarray:
    """Mean squares of activations, which are uneven from column to column."""
    return np.random.default_rng(2).lognormal(0, 1, side).astype(np.float32)


def ready_buffer(side: int, dtype: object) -> np.ndarray:
    """An output whose pages are already mapped."""
    return np.ones((side, side), dtype)


def as_tensor(array: np.ndarray) -> Any:
    """The same memory, for torch, which gets as many threads as nqk."""
    import torch

    torch.set_num_threads(nqk.get_num_threads())
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
