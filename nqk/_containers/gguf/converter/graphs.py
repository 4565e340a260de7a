"""The converter's lazy tensors, each of which is a graph of operations on the checkpoint's."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
import torch

from nqk._containers.gguf.converter.job import Entry, NeedsWeights
from nqk._containers.gguf.converter.marks import Marks, NotMovedError
from nqk._containers.gguf.converter.moved import Move, Moved
from nqk._containers.gguf.tensor_types import TYPE_OF_NUMBER
from nqk._model.tensors import Bytes, StoredTensor

FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_SMALL_BYTES = 1 << 18
_LARGEST_CHECKED = 1 << 23  # weights


@dataclass(frozen=True, eq=False)
class Leaf:
    """Takes the place of the converter's `LocalTensor`."""

    tensor: StoredTensor

    @property
    def dtype(self) -> str:
        return self.tensor.type.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    def mmap_bytes(self) -> Bytes:
        if self.tensor.file.location is None:
            raise NeedsWeights
        data = np.empty(self.tensor.nbytes, np.uint8)
        for first, slab in self.tensor.slabs():
            data[self.tensor.type.nbytes(first) :][: len(slab)] = slab
        return data


def _is_lazy(value: Any) -> bool:
    return hasattr(type(value), "to_eager")


def _leaves(value: Any) -> Iterator[Leaf]:
    if isinstance(value, Leaf):
        yield value
    elif isinstance(value, list | tuple) or _is_lazy(value):
        for item in value._args if _is_lazy(value) else value:
            yield from _leaves(item)


def _evaluated(graph: Any, at_leaf: Callable[[Any], Any] | None = None) -> Any:
    """Unlike the converter's `to_eager`, it keeps nothing in the graph."""
    return _value(graph, at_leaf, {})


def _value(node: Any, at_leaf: Callable[[Any], Any] | None, known: dict[int, Any]) -> Any:
    if isinstance(node, list | tuple):
        items = [_value(item, at_leaf, known) for item in node]
        return items if isinstance(node, list) else tuple(items)
    if not _is_lazy(node):
        return node
    if node._data is not None:
        # A later operation may change it in place. Marks refuse that, and need no copy.
        is_copied = isinstance(node._data, torch.Tensor) and not at_leaf
        return node._data.clone() if is_copied else node._data
    if not at_leaf:
        return node._func(*_value(node._args, None, known), **node._kwargs)
    if node._args and isinstance(node._args[0], Leaf):
        if id(leaf := node._args[0]) not in known:
            known[id(leaf)] = at_leaf(node)
        return known[id(leaf)]
    arguments = _value(node._args, at_leaf, known)
    if node._func is torch.Tensor.__getitem__ and isinstance(index := arguments[1], tuple):
        # torch would put a list of indices on the meta device, and so lose them.
        return arguments[0][tuple(torch.tensor(i) if isinstance(i, list) else i for i in index)]
    return node._func(*arguments, **node._kwargs)


def pieces(tensor: Any) -> Iterator[Bytes]:
    """The bytes that the converter would write for a tensor: whole, or in its chunks."""
    if hasattr(type(tensor), "quantize"):
        from gguf.quants import quantize

        arrays = (
            load() if tensor._qtype is None else quantize(load(), tensor._qtype)
            for load in tensor._chunks
        )
    else:
        arrays = map(_evaluated, [tensor])  # type: ignore[assignment]
    while True:
        with torch.inference_mode(), np.errstate(over="ignore"):
            if (array := next(arrays, None)) is None:
                return
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class Describer:
    """Makes an entry of each tensor. It checks each kind of move once, on the real weights."""

    def __init__(self, *, is_remote: bool, checks_all: bool) -> None:
        self._is_remote, self._checks_all = is_remote, checks_all
        self._moves: dict[object, Move | None] = {}

    def entry(self, name: str, info: Any, floats: Any) -> Entry:
        """`info` is the writer's record. `floats` is the graph before its last cast."""
        sources = [leaf.tensor for leaf in dict.fromkeys(_leaves(info.tensor))]
        shape, names = tuple(map(int, info.shape)), tuple(source.name for source in sources)
        entry = Entry(name, shape, int(info.dtype), names)
        if sources and floats is not None and (move := _move(floats, shape)):
            key = (*(offsets.tobytes() for offsets in move.offsets), *(s.shape for s in sources))
            if key not in self._moves:
                is_right = self._holds(entry, move, sources, info.tensor)
                self._moves[key] = move if is_right else None
            if self._moves[key]:
                return replace(entry, move=self._moves[key])
        if self._is_remote or info.nbytes > _SMALL_BYTES:
            return entry
        entry = replace(entry, data=b"".join(map(bytes, pieces(info.tensor))))
        if [source.shape for source in sources] == [shape] and len(shape) == 1:
            is_float = sources[0].type.is_float and sources[0].size
            if is_float and entry.data == (sources[0].read().astype(np.float32) + 1).tobytes():
                return replace(entry, offset=1)
        return entry

    def _holds(self, entry: Entry, move: Move, sources: list[StoredTensor], graph: Any) -> bool:
        kind, file = TYPE_OF_NUMBER[entry.ggml_type], sources[0].file
        moved = Moved(entry.name, entry.shape, kind, file, 0, sources, move)
        is_large = sum(source.size for source in sources) > _LARGEST_CHECKED
        if self._is_remote or (is_large and not self._checks_all):
            return True
        (expected,) = pieces(graph)
        return all(
            np.array_equal(slab, expected[kind.nbytes(first) :][: len(slab)])
            for first, slab in moved.slabs()
        )


def _move(floats: Any, shape: tuple[int, ...]) -> Move | None:
    """`floats` is a lazy NumPy array, which is usually the `numpy()` of a lazy torch tensor."""
    with suppress(Exception):  # Any operation may refuse a tensor that holds no values.
        (graph,) = floats._args
        if floats._data is not None or floats._func.__qualname__.split(".")[1] != "numpy":
            raise NotMovedError
        with Marks() as marks:
            result = _evaluated(graph, lambda node: marks.marked(node._args[0].tensor, node.dtype))
        if tuple(result.shape) == shape and result.numel():
            move: Move = marks.move_of(result)
            return move
    return None
