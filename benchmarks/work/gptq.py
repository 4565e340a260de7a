"""GPTQ from weight and Hessian to result, the factorization included."""

from functools import partial

import numpy as np

import nqk
from benchmarks.case import Call, Work
from benchmarks.inputs import as_tensor, hessian, weights


def _layer_error(side: int, result: object) -> float:
    """trace(E H E'), computed the same way for every contender."""
    is_ours = isinstance(result, nqk.GptqResult)
    error = weights(side) - (nqk.dequantize(result.tensor) if is_ours else result.numpy())
    return float(np.sum(error @ hessian(side) * error, dtype=np.float64))


def gptq(bits: int, group: int) -> Work:
    def in_nqk(side: int) -> Call:
        return partial(nqk.gptq, weights(side), hessian(side), f"uint{bits}", block=group)

    def in_torch(name: str, side: int) -> Call:
        from benchmarks.peers import paper_gptq

        solve = getattr(paper_gptq, name)
        return partial(solve, as_tensor(weights(side)), as_tensor(hessian(side)), bits, group)

    peers = {
        "paper": partial(in_torch, "paper_gptq"),
        "paper, transposed": partial(in_torch, "transposed_gptq"),
    }
    return Work({"nqk": in_nqk, **peers}, error=_layer_error)
