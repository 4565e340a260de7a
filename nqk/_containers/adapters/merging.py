"""What an adapter does to one tensor, computed a slab at a time as the tensor is read."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import nqk
from nqk._errors import CheckpointError
from nqk._model.tensors import SLAB_WEIGHTS, Bytes, Reader, StoredTensor

if TYPE_CHECKING:
    from nqk._api.low_rank import Finish, LowRankProduct

Floats = NDArray[np.float32]


@lru_cache(maxsize=4)  # A layer's experts share their factors.
def _floats(tensor: StoredTensor) -> Floats:
    tensor.read_floats(values := np.empty(tensor.shape, np.float32))
    if not np.isfinite(values).all():
        raise CheckpointError(
            f"{tensor.file.path}: {tensor.name} holds NaN or infinity; if the training diverged,"
            " use an earlier checkpoint"
        )
    return values


@dataclass(frozen=True)
class Lora:
    """Adds `scale * B @ A` to a matrix. DoRA then gives each output's weights their own norm."""

    a: StoredTensor
    b: StoredTensor
    scale: float
    is_transposed: bool = False
    """Whether the matrix has a row for each input."""
    magnitudes: StoredTensor | None = None
    experts: int = 1
    """How many matrices' factors are stacked in `a` and `b`."""
    start: tuple[int, int] = (0, 0)
    """The expert and the row at which the tensor starts, if it is a part of their stack."""

    def product(self, expert: int = 0) -> "LowRankProduct":
        from nqk._api.low_rank import LowRankProduct  # Refusals need not wait for Numba.

        a, b, expert = _floats(self.a), _floats(self.b), self.start[0] + expert
        a = a.reshape(self.experts, len(a) // self.experts, -1)[expert]
        b = b.reshape(len(b), -1, self.experts)[..., expert].T
        left, right = (a, b) if self.is_transposed else (b, a)
        return LowRankProduct(left[:, self.start[1] :], right, self.scale)

    def gains(self, squares: NDArray[Any], first: int = 0) -> Floats:
        """DoRA's factors for the outputs from `first` on, whose weights' squares are summed."""
        assert self.magnitudes
        magnitudes = _floats(self.magnitudes).reshape(-1)[first : first + len(squares)]
        with np.errstate(all="ignore"):  # What is not finite is refused when it is used.
            gains: Floats = magnitudes / np.sqrt(squares).astype(np.float32)
        return gains

    def normalize(self, rows: Floats, first: int = 0) -> Floats:
        """Applies DoRA to the weights of the outputs from `first` on. Returns a column of gains."""
        with np.errstate(all="ignore"):
            rows *= (gains := self.gains(np.square(rows).sum(axis=1), first)[:, None])
        return gains


@dataclass(frozen=True)
class Change:
    """All that an adapter holds for one tensor. The default changes nothing."""

    saved: StoredTensor | None = None
    """It takes the place of the base's tensor."""
    is_trained: bool = False
    """Whether `saved` was trained apart from any tensor that it is tied to."""
    lora: Lora | None = None
    bias: tuple[StoredTensor, float] | None = None
    """A vector to add, and its factor."""
    token_ids: tuple[int, ...] = ()
    tokens: StoredTensor | None = None
    """The new rows for those ids."""

    def shape(self, base: tuple[int, ...]) -> tuple[int, ...]:
        """The saved tensor's or else the base's, with a row for each new token."""
        shape = self.saved.shape if self.saved else base
        added = sum(id >= shape[0] for id in set(self.token_ids))
        return (shape[0] + added, *shape[1:]) if added else shape


@dataclass(frozen=True)
class Merged(StoredTensor):
    """A tensor with a change made in float32, and then rounded to its own type."""

    original: StoredTensor
    change: Change

    @property
    def grain(self) -> int:
        """A row of the matrix. Its reader takes any range, and is fastest with whole rows."""
        shape = self.original.shape
        return shape[-1] if self._experts > 1 else math.prod(shape[1:])

    @property
    def _experts(self) -> int:
        lora = self.change.lora
        return lora.experts if lora and len(self.original.shape) == 3 else 1

    def _dora(self, lora: Lora) -> "Finish":
        if not lora.is_transposed:
            return lora.normalize
        gains = self._column_gains(lora)

        def scale(rows: Floats, _: int) -> None:
            with np.errstate(all="ignore"):
                rows *= gains

        return scale

    def _column_gains(self, lora: Lora) -> Floats:
        plain = replace(
            self,
            type=replace(self.type, block_bytes=4, dtype=np.dtype(np.float32)),
            change=Change(lora=replace(lora, magnitudes=None)),
        )
        squares = np.zeros(self.grain)
        for _, slab in plain.slabs():
            with np.errstate(all="ignore"):
                rows = np.square(slab.view(np.float32)).reshape(-1, self.grain)
            squares += rows.sum(axis=0, dtype=np.float64)
        return lora.gains(squares)

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        lora, width = self.change.lora, self.grain
        height, step = self.size // width // self._experts, max(SLAB_WEIGHTS // width, 1)
        finish = self._dora(lora) if lora and lora.magnitudes else None
        product = lora and lru_cache(maxsize=1)(lora.product)

        def fill(start: int, out: NDArray[Any]) -> None:
            """Takes rows of one expert."""
            kind = self.original.type
            values = out if kind == self.type else np.empty(out.shape, kind.dtype)
            values[(held := max(self.original.size // width - start, 0)) :] = 0
            if held:
                read_original(start * width, values[:held].view(np.uint8).reshape(-1))
            expert, row = divmod(start, height)
            if not (lora and product):
                nqk.cast(self._with_vectors(start, values), out.dtype.name, out=out)
            else:
                product(expert).add(row, values, out, finish)

        def read(first: int, slab: Bytes) -> None:
            out, (start, skipped) = self.type.decode(slab), divmod(first, width)
            is_whole = not (skipped or out.size % width)
            rest = rows = (
                out.reshape(-1, width)
                if is_whole
                else np.empty((-(-(skipped + out.size) // width), width), out.dtype)
            )
            while count := min(len(rest), height - start % height, step):
                fill(start, rest[:count])
                start, rest = start + count, rest[count:]
            if not is_whole:
                out[:] = rows.reshape(-1)[skipped : skipped + out.size]

        with self.original.reader() as read_original:
            yield read

    def _with_vectors(self, start: int, values: NDArray[Any]) -> Floats:
        """The rows from `start` on, with the adapter's bias and trained tokens."""
        change, rows = self.change, nqk.cast(values, "float32")
        if change.bias:
            bias, scale = change.bias
            with np.errstate(all="ignore"):
                rows += _floats(bias)[start : start + len(rows), None] * np.float32(scale)
        if change.tokens:
            places = np.array(change.token_ids) - start
            is_here = (places >= 0) & (places < len(rows))
            rows[places[is_here]] = _floats(change.tokens)[is_here]
        return rows
