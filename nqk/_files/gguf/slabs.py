"""Reads a tensor of any type a slab at a time."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from nqk._files.errors import CheckpointError
from nqk._files.gguf.tensor_types import TYPES
from nqk._files.tensors import StoredTensor

SLAB_WEIGHTS = 1 << 21


def stored_slabs(
    tensor: StoredTensor, *, whole_rows: bool = False
) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """Each slab's first weight, and its bytes, which the next slab overwrites.

    A slab is whole blocks of every type that fits the rows. With `whole_rows` it is also whole
    rows, of one expert.
    """
    if not tensor.size:
        return
    kind, step, run = TYPES[tensor.stored_as], SLAB_WEIGHTS, tensor.size
    if whole_rows:
        rows, columns = tensor.shape[-2:]
        step, run = max(1, step // columns) * columns, rows * columns
    buffer = np.empty(kind.nbytes(min(step, run)), np.uint8)
    with tensor.path.open("rb") as file:
        file.seek(tensor.offset)
        for start in range(0, tensor.size, run):
            for done in range(0, run, step):
                slab = buffer[: kind.nbytes(run - done)]
                if file.readinto(slab.data) != slab.nbytes:
                    raise CheckpointError(f"{tensor.path} was truncated while it was being read")
                yield start + done, slab
