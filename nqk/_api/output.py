"""The `out=` argument: checked before anything is written."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from nqk._api.arrays import Array, as_array, clean, is_clean, is_plain_python
from nqk._api.reorder import copy_bits, memory_order

_OVERLAP_EFFORT: Any = 1 << 16


def _is_same_memory(first: Array, second: Array) -> bool:
    """Whether the two put each element in the same bytes."""
    if first.shape != second.shape or first.itemsize != second.itemsize:
        return False
    steps = zip(first.shape, first.strides, second.strides, strict=True)
    return first.ctypes.data == second.ctypes.data and all(n == 1 or a == b for n, a, b in steps)


def _overlaps(first: Array, second: Array) -> bool:
    try:
        return bool(np.shares_memory(first, second, max_work=_OVERLAP_EFFORT))
    except np.exceptions.TooHardError:
        return True


def _may_overlap_itself(array: Array) -> bool:
    span = array.itemsize
    for step, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and step < span:
            return True
        span += step * (length - 1)
    return False


class Output:
    """Where a result goes: `buffer` is a clean array to fill, and `deliver` hands it over."""

    def __init__(
        self,
        out: Any,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        elementwise: object = None,
        others: Sequence[object] = (),
        *,
        can_fail: bool = False,
    ) -> None:
        """`out` may be exactly the `elementwise` input, and may not touch the `others`.

        A kernel that `can_fail` never works in place, so that an error loses no input.
        """
        self._destination: Array | None = None
        self._spares_input = False
        if out is None:
            self.buffer: Array = np.empty(shape, dtype)
            self._out = self.buffer
            return
        self._out = out
        array = self._checked(out, shape, dtype)
        in_place = False
        for given in (elementwise, *others):
            if given is None or is_plain_python(given) or not _overlaps(array, as_array(given)):
                continue
            in_place = given is elementwise and _is_same_memory(array, as_array(given))
            if not in_place:
                raise ValueError("out overlaps an input; it must be apart, or exactly the input")
        if (torch := sys.modules.get("torch")) and isinstance(out, torch.Tensor):
            torch.autograd.graph.increment_version(out)  # Autograd may have saved its old values.
        self._spares_input = in_place and can_fail
        if array.flags.carray and array.dtype.isnative and not self._spares_input:
            self.buffer = array if array.dtype.metadata is None else array.view(dtype)
        else:
            self.buffer, self._destination = np.empty(shape, dtype), array

    @staticmethod
    def _checked(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        if not isinstance(out, np.ndarray) and not hasattr(out, "data_ptr"):
            raise ValueError(f"out must be an array, not {type(out).__name__}")
        array = as_array(out)
        if array.shape != shape or array.dtype.type is not dtype.type:
            raise ValueError(
                f"out has shape {array.shape} and dtype {array.dtype}; "
                f"the result needs shape {shape} and dtype {dtype}"
            )
        if not array.flags.c_contiguous and _may_overlap_itself(array):
            raise ValueError(
                "out is a broadcast or strided view whose elements share memory; pass a new array"
            )
        if not array.flags.writeable:
            raise ValueError("out is read-only; pass a writable array")
        return array

    def reorder_for(self, x: Array) -> list[int] | None:
        """Gives `buffer` the memory order of `x` or of the result, whichever has wider elements.

        Then only the narrower is copied. Returns the order of the axes, or None if it stays.
        """
        if (self._destination is None and x.flags.c_contiguous) or not x.size:
            return None
        result = self.buffer if self._destination is None else self._destination
        wider = x if x.itemsize > result.itemsize else result
        if wider.flags.c_contiguous or not is_clean(wider.transpose(order := memory_order(wider))):
            return None
        if is_clean(result := result.transpose(order)) and not self._spares_input:
            self.buffer, self._destination = clean(result), None
        else:
            self.buffer, self._destination = np.empty(result.shape, self.buffer.dtype), result
        return order

    def in_order(self, x: Array, *, by_position: bool) -> Array:
        """The input of an elementwise kernel, with its axes in the order of `buffer`'s.

        Unless a result depends on its position, arrays in one memory order need no copy.
        """
        order = None if by_position else self.reorder_for(x)
        return x.transpose(order) if order else x

    def deliver(self) -> Array:
        if self._destination is not None:
            copy_bits(self._destination, self.buffer)
        return self._out
