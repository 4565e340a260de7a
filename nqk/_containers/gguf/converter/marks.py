"""Finds how the converter moves weights, by passing marked tensors through its operations.

The marked tensors are on torch's meta device, so they take no memory. Each one's storage has a
function that gives the address in the checkpoint of the weight at any position. A view shares its
storage, so only the operations that copy need a rule.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nqk._containers.gguf.converter.moved import Move, first_addresses
from nqk._model.rearrangement import Order
from nqk._model.tensors import StoredTensor

Addresses = Callable[[Sequence[Order]], Order]
"""Takes an array of indices for each axis."""

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_TRIES_FOR_AN_INDEX, _USUAL_TRIES = 8, 1 << 17


class NotMovedError(Exception):
    """The converter computes with the weights, or moves them in a way that no `Move` holds."""


class Marks(TorchDispatchMode):  # type: ignore[misc]
    """While it is entered, it follows the tensors that `marked` made."""

    def __init__(self) -> None:
        super().__init__()
        self._sources: list[StoredTensor] = []
        self._end = 0
        self._storages: dict[int, tuple[torch.Tensor, Callable[[Order], Order]]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def marked(self, source: StoredTensor, dtype: torch.dtype) -> torch.Tensor:
        if dtype not in _FLOATS:
            raise NotMovedError
        tensor, first = torch.empty(source.shape, dtype=dtype, device="meta"), self._end
        self._storages[_storage(tensor)] = tensor, lambda positions: positions + first
        self._sources.append(source)
        self._end += source.size
        return tensor

    def _addresses(self, tensor: torch.Tensor) -> Addresses:
        owner, by_position = self._storages[_storage(tensor)]
        if owner.dtype != tensor.dtype:
            raise NotMovedError
        start, strides = tensor.storage_offset(), tensor.stride()
        return lambda index: by_position(
            start + sum(i * stride for i, stride in zip(index, strides, strict=True))
        )

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, options = func.overloadpacket.__name__, kwargs or {}
        if func.is_view or name in ("_unsafe_view", "empty"):
            return func(*args, **options)
        if name in ("clone", "_to_copy"):
            if options.get("dtype") not in (None, args[0].dtype, torch.float32):
                raise NotMovedError  # It would round.
            shape, addresses = args[0].shape, self._addresses(args[0])
        elif name in ("cat", "stack"):
            shape, addresses = self._joined(*args, is_stack=name == "stack")
        elif name == "index_select":
            shape, addresses = self._selected(*args)
        elif name == "index" and all(index is None for index in args[1][:-1]):
            shape, addresses = self._selected(args[0], len(args[1]) - 1, args[1][-1])
        else:
            raise NotMovedError
        # torch's own meta functions are slow, and the layout of a copy changes none of its values.
        first = args[0][0] if name in ("cat", "stack") else args[0]
        out = torch.empty(shape, dtype=options.get("dtype") or first.dtype, device="meta")
        self._storages[_storage(out)] = out, lambda at: addresses(np.unravel_index(at, shape))
        return out

    def _joined(
        self, parts: Sequence[torch.Tensor], axis: int = 0, *, is_stack: bool
    ) -> tuple[list[int], Addresses]:
        if len({part.dtype for part in parts}) > 1:
            raise NotMovedError
        inner, shape = list(map(self._addresses, parts)), list(parts[0].shape)
        axis %= len(shape) + is_stack
        firsts = np.cumsum([0, *(1 if is_stack else part.shape[axis] for part in parts)])
        shape[axis : axis + (not is_stack)] = [int(firsts[-1])]

        def addresses(index: Sequence[Order]) -> Order:
            owners = np.searchsorted(firsts, index[axis], "right") - 1
            found = np.empty_like(owners)
            for owner in np.unique(owners):
                own = np.flatnonzero(owners == owner)
                within = [i[own] for i in index]
                within[axis : axis + 1] = [] if is_stack else [within[axis] - firsts[owner]]
                found[own] = inner[owner](within)
            return found

        return shape, addresses

    def _selected(
        self, tensor: torch.Tensor, axis: int, chosen: torch.Tensor
    ) -> tuple[list[int], Addresses]:
        if chosen.ndim != 1 or chosen.dtype not in (torch.int32, torch.int64):
            raise NotMovedError
        inner, shape, axis = self._addresses(tensor), list(tensor.shape), axis % tensor.ndim
        order = np.array(chosen.tolist(), np.intp) % shape[axis]
        shape[axis] = len(order)
        return shape, lambda index: inner([*index[:axis], order[index[axis]], *index[axis + 1 :]])

    def move_of(self, tensor: torch.Tensor) -> Move:
        """Reads the marks along each axis, and tests their sums at places all over the tensor."""
        addresses, shape = self._addresses(tensor), tuple(tensor.shape)
        offsets = [
            addresses([np.arange(length) * (other == axis) for other in range(len(shape))])
            for axis, length in enumerate(shape)
        ]
        offsets = [offsets[0], *(along - offsets[0][0] for along in offsets[1:])]
        count = max(min(_TRIES_FOR_AN_INDEX * max(shape), _USUAL_TRIES), *shape)
        random = np.random.default_rng(0)
        index = [random.permutation(count) % length for length in shape]
        sums = sum(along[i] for along, i in zip(offsets, index, strict=True))
        if not np.array_equal(addresses(index), sums):
            raise NotMovedError
        offsets += [np.zeros(1, np.intp)] * (len(shape) == 1)
        least = offsets[-1].min()
        move = Move((offsets[0] + least, *offsets[1:-1], offsets[-1] - least))
        starts, firsts = move.starts(), first_addresses(self._sources)
        head, end = (np.searchsorted(firsts, starts + n, "right") for n in (0, move.columns.max()))
        if not np.array_equal(head, end):
            raise NotMovedError
        return move


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
