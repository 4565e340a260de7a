"""Finds NaN, infinite and zero scales in a checkpoint that is quantized already."""

from collections.abc import Callable

import numpy as np

from nqk._files.damage import BROKEN, INFINITE, NAN, Damage, add_up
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
    found = []
    for start, run in tensor.runs() if tensor.size else ():
        with np.errstate(invalid="ignore"):
            flags = {NAN: np.isnan(run), INFINITE: np.isinf(run), BROKEN: run == 0}
        for problem, is_bad in flags.items():
            if count := int(np.count_nonzero(is_bad)):
                index = tensor.index_of(start + int(is_bad.argmax()))
                found.append(Damage(tensor.name, tensor.stored_as, problem, count, index))
        advance(len(run))
    return add_up(found)
