"""Finds NaN, infinite and zero scales in a checkpoint that is quantized already."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nqk._files.gguf.damage import Damage
from nqk._files.tensors import StoredTensor

# As compressed-tensors names them, and then block float8, GPTQ and AWQ checkpoints.
_SCALE_NAMES = ("weight_scale", "weight_scale_inv", "scales")
_CODE_NAMES = ("weight_packed", "qweight", "weight")


def scale_tensors(tensors: list[StoredTensor]) -> list[StoredTensor]:
    """Float tensors with a scale's name, beside codes that are not floats."""
    codes = {tensor.name for tensor in tensors if tensor.dtype is None}

    def is_scale(tensor: StoredTensor) -> bool:
        layer, dot, name = tensor.name.rpartition(".")
        return name in _SCALE_NAMES and any(layer + dot + other in codes for other in _CODE_NAMES)

    return [tensor for tensor in tensors if tensor.dtype is not None and is_scale(tensor)]


def find_bad_scales(tensor: StoredTensor, advance: Callable[[int], None]) -> list[Damage]:
    found: dict[str, Damage] = {}
    for start, run in tensor.runs() if tensor.size else ():
        with np.errstate(invalid="ignore"):
            flags = {"NaN": np.isnan(run), "infinite": np.isinf(run), "broken": run == 0}
        for problem, is_bad in flags.items():
            if count := int(np.count_nonzero(is_bad)):
                index = list(map(int, np.unravel_index(start + is_bad.argmax(), tensor.shape)))
                first = found.get(problem, Damage(tensor.name, tensor.stored_as, problem, 0, index))
                found[problem] = replace(first, count=first.count + count)
        advance(len(run))
    return list(found.values())
