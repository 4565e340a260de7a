"""Copying elements from one memory order to another, a small box of them at a time."""

import numpy as np

from nqk._runtime.jit import kernel
from nqk._runtime.lanes import transpose
from nqk._runtime.memory import Array, element, prefetch
from nqk._runtime.vector import LANES

LENGTH, SIDE, SOURCE_STEP, RESULT_STEP = range(4)


@kernel
def copy_boxes(
    source: Array,
    result: Array,
    axes: Array,
    source_places: Array,
    result_places: Array,
    source_stride: int,
    result_stride: int,
    start: int,
    stop: int,
) -> None:
    """`axes` has a row for each axis. The last box along one is moved back to fit, and overlaps.

    The places are those of a box's elements. With strides, each stands for a square of 16 x 16.
    """
    for box in range(start, stop):
        rest, read, written = box, 0, 0
        for axis in range(len(axes) - 1, -1, -1):
            length, side = axes[axis, LENGTH], axes[axis, SIDE]
            rest, index = divmod(rest, (length + side - 1) // side)
            index = min(index * side, length - side)
            read += index * axes[axis, SOURCE_STEP]
            written += index * axes[axis, RESULT_STEP]
        if result_stride:
            for i in range(len(source_places)):
                at = read + element(source_places, i)
                for line in range(LANES):
                    prefetch(source, at + (axes[-1, SIDE] + line) * source_stride)  # the next box
                transpose(
                    source, at, source_stride,
                    result, written + element(result_places, i), result_stride,
                )  # fmt: skip
        else:
            for i in range(len(source_places)):
                value = element(source, read + element(source_places, i))
                result[np.uint64(written + element(result_places, i))] = value
