"""Copying an array into another memory order or byte order, on every thread."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from nqk._kernels.reorder import RESULT_RUN, box_transposer, copy_boxes
from nqk._runtime.memory import Array
from nqk._runtime.parallel import get_num_threads, parallel_for
from nqk._runtime.vector import LANES

_FEW = 1 << 16  # elements, which NumPy has copied before anything else is set up
_LONG_ROW = 64  # NumPy copies rows of this length at full speed
_BOX_ELEMENTS = 2048
_LEAST_SOURCE_RUN, _SOURCE_RUN_BYTES = 64, 256  # One cache line from each row waits on memory.

_Sizes = tuple[int, ...]


class _Axis(NamedTuple):
    length: int
    source_step: int
    result_step: int


class _Boxes(NamedTuple):
    kernel: Callable[..., None]
    number: int
    cost: int
    tables: tuple[Any, ...]


def memory_order(array: Array) -> list[int]:
    """Its axes, from the one whose neighbours lie farthest apart."""
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def copy_bits(result: Array, source: Array) -> None:
    """`result[...] = source` for arrays of one type, in either byte order. A NaN keeps its bits."""
    if source.itemsize not in (1, 2, 4, 8) or source.dtype.hasobject:
        result[...] = source
        return
    result, source = _as_integers(result), _as_integers(source)
    if source.size <= _FEW:
        result[...] = source
        return
    boxes = (
        _boxes(source.shape, source.strides, result.strides, source.itemsize)
        if source.flags.aligned and result.flags.aligned
        else None
    )
    if boxes is None:
        _copy_with_numpy(result, source)
    elif source.dtype == result.dtype:
        _copy_in_boxes(result, source, boxes)
    else:
        swapped = result.view(source.dtype)
        _copy_in_boxes(swapped, source, boxes)
        _copy_with_numpy(result, swapped)


def _as_integers(array: Array) -> Array:
    return array.view(f"{array.dtype.byteorder}i{array.itemsize}")


def _nearest_first(axes: list[_Axis]) -> list[int]:
    """By the distance between neighbours in the source. Of equals, the later axis comes first."""
    distances = [abs(axis.source_step) or math.inf for axis in axes]  # A broadcast axis has none.
    return sorted(range(len(axes) - 1, -1, -1), key=distances.__getitem__)


def _axes(shape: _Sizes, strides: tuple[_Sizes, _Sizes], itemsize: int) -> list[_Axis]:
    """As few as there can be, in the result's order, with steps in elements."""
    steps = ([stride // itemsize for stride in own] for own in strides)
    given = [axis for axis in map(_Axis, shape, *steps) if axis.length > 1]
    axes: list[_Axis] = []
    for length, read, written in sorted(given, key=lambda axis: -abs(axis.result_step)):
        if axes and axes[-1][1:] == (length * read, length * written):
            length *= axes.pop().length
        axes.append(_Axis(length, read, written))
    return axes


def _copy_with_numpy(result: Array, source: Array) -> None:
    """Threads share the outermost axis that is long enough."""
    if get_num_threads() == 1:
        result[...] = source
        return
    axis = max(memory_order(result), key=lambda axis: min(result.shape[axis], _LONG_ROW))
    result, source = result.swapaxes(0, axis), source.swapaxes(0, axis)

    def copy(start: int, stop: int) -> None:
        result[start:stop] = source[start:stop]

    parallel_for(copy, len(source), cost=source.size // len(source))


def _box(axes: list[_Axis], source_run: int, result_run: int) -> list[int]:
    """A box's sides, so that it holds runs of neighbours in each of the two arrays."""
    sides = [1] * len(axes)
    in_result = range(len(axes) - 1, -1, -1)
    for order, wanted in ((_nearest_first(axes), source_run), (in_result, result_run)):
        for number in order:
            sides[number] = max(sides[number], min(axes[number].length, wanted))
            wanted //= min(sides[number], wanted)
    for number in in_result:
        growth = max(_BOX_ELEMENTS // math.prod(sides), 1)
        sides[number] = min(axes[number].length, sides[number] * growth)
    return sides


def _flat(array: Array) -> Array:
    """All the memory that an array spans."""
    if array.flags.c_contiguous:
        return array.reshape(-1).view(f"i{array.itemsize}")
    reaches = [
        (n - 1) * s // array.itemsize for n, s in zip(array.shape, array.strides, strict=True)
    ]
    rising = array[tuple(slice(None, None, -1 if reach < 0 else 1) for reach in reaches)]
    flat = as_strided(rising, (sum(map(abs, reaches)) + 1,), (array.itemsize,))
    return flat.view(f"i{array.itemsize}")


@functools.lru_cache(maxsize=32)
def _boxes(
    shape: _Sizes, source_strides: _Sizes, result_strides: _Sizes, itemsize: int
) -> _Boxes | None:
    """None if both arrays lie in long rows, which NumPy copies as quickly."""
    axes = _axes(shape, (source_strides, result_strides), itemsize)
    down, last = _nearest_first(axes)[0], len(axes) - 1
    if down == last and axes[last].length >= _LONG_ROW:
        return None
    is_wide = min(axes[down].length, axes[last].length) >= LANES
    transposes = down != last and axes[last].result_step == 1 and is_wide
    run = max(_SOURCE_RUN_BYTES // itemsize if transposes else 0, _LEAST_SOURCE_RUN)
    sides = _box(axes, run, RESULT_RUN if transposes else LANES)
    if transposes:
        sides[down], sides[last] = min(sides[down], run), min(sides[last], RESULT_RUN)
        assert min(sides[down], sides[last]) >= LANES  # or the kernel would leave its arrays
    along = down if transposes else max(range(len(axes)), key=sides.__getitem__)
    # A negative step puts the first element after others.
    places = np.sum([(1 - a.length) * np.minimum(a[1:], 0) for a in axes], axis=0, keepdims=True)
    for number, (axis, side) in enumerate(zip(axes, sides, strict=True)):
        if number != along and not (transposes and number == last):
            places = (places[:, None] + np.outer(range(side), axis[1:])).reshape(-1, 2)
    table = np.array([(a.length, side, *a[1:]) for a, side in zip(axes, sides, strict=True)])
    count = math.prod(-(-axis.length // side) for axis, side in zip(axes, sides, strict=True))
    kernel = box_transposer(run) if transposes else copy_boxes
    return _Boxes(kernel, count, 2 * math.prod(sides), (table, *places.T.copy(), along))


def _copy_in_boxes(result: Array, source: Array, boxes: _Boxes) -> None:
    (read := _flat(source)).setflags(write=False)
    parallel_for(boxes.kernel, boxes.number, read, _flat(result), *boxes.tables, cost=boxes.cost)
