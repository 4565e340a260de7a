"""Turns a tensor's stored bytes into floats."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import nqk
from nqk._files.gguf.slabs import stored_slabs
from nqk._files.gguf.tensor_types import TYPES, TensorType
from nqk._files.tensors import StoredTensor


def decode(slab: NDArray[np.uint8], kind: TensorType) -> NDArray[Any]:
    if kind.dtype is not None:
        return slab.view(kind.dtype)
    with np.errstate(all="ignore"):
        if kind.name in nqk.FORMATS:
            return nqk.dequantize(nqk.BlockTensor(slab, kind.name))
        import gguf  # It is slow to import, and few files need it.

        return np.asarray(gguf.dequantize(slab, gguf.GGMLQuantizationType(kind.number)))


def read_floats(tensor: StoredTensor, out: NDArray[np.float32]) -> None:
    for first, slab in stored_slabs(tensor):
        values = decode(slab, TYPES[tensor.stored_as])
        nqk.cast(values, "float32", out=out.reshape(-1)[first : first + values.size])
