"""What the quantizers return. Pickles name these as `nqk.X`, so they outlive any move."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, Self, SupportsIndex, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from nqk._api.arrays import MINIFLOATS, Array, as_array, as_bytes, as_floats, as_integers, clean
from nqk._api.blocks import Shape, block_shape, grid_shape
from nqk._api.encodings import CODE_FORMATS, CodeFormat
from nqk._api.microscaling import checked_global_scale
from nqk._api.parameters import check_range, scale_type
from nqk._formats import MICROSCALED, BlockFormat, IntegerFormat, NormalFormat, find_format

Rows = SupportsIndex | slice | ArrayLike


class _Tensor:
    __iter__ = None  # or `__getitem__` would make a result pass for a list of results

    @classmethod
    def _unchecked(cls, *fields: object) -> Self:
        """From nqk's own arrays, without the checks that would double a small call's time."""
        tensor = object.__new__(cls)
        vars(tensor).update(zip(cls.__annotations__, fields, strict=False))
        return tensor


@dataclass(frozen=True, eq=False, repr=False)
class AffineTensor(_Tensor):
    """Codes that stand for `(code - zero_point) * scale`, with a scale for each block.

    >>> q = nqk.AffineTensor(np.uint8([1, 5]), np.float32([0.5]), np.uint8([3]), "uint4", (2,))
    >>> nqk.dequantize(q).tolist()
    [-1.0, 1.0]
    """

    __module__ = "nqk"

    codes: Array
    """One for each element, unpacked."""
    scale: Array
    zero_point: Array
    format: str
    block: Shape
    """The blocks' size along each axis."""
    group_index: Array | None = None
    """Each column's group, if the columns were regrouped."""
    global_scale: float | None = None
    """For NVFP4: what every scale is divided by."""

    def __post_init__(self) -> None:
        codes = _as_codes(self.codes, "codes")
        scale, row = clean(as_array(self.scale)), find_format(self.format, CODE_FORMATS)
        if scale.dtype.name in MICROSCALED:
            scale_type(scale.dtype, row)
        vars(self).update(
            codes=codes,
            scale=scale if scale.dtype.name in MICROSCALED else as_floats(self.scale, "scale"),
            global_scale=checked_global_scale(self.global_scale, scale.dtype),
            zero_point=_as_codes(self.zero_point, "zero_point"),
            format=row.name,
            block=block_shape(self.block, codes.shape),
        )
        check_fields_fit(self)
        if self.group_index is not None:
            index = checked_group_index(self.group_index, codes.shape, self.scale.shape)
            vars(self).update(group_index=index)
        if isinstance(row, IntegerFormat):
            check_range(codes, "codes", row.lowest, row.highest, row.name)
        elif isinstance(row, NormalFormat):
            check_range(codes, "codes", 0, (1 << row.bits) - 1, row.name)

    @property
    def shape(self) -> Shape:
        return self.codes.shape

    @property
    def nbytes(self) -> int:
        """The size with codes and zero points packed. A symmetric grid's zero points take none."""
        row, counted = find_format(self.format, CODE_FORMATS), self.codes.size
        if isinstance(row, IntegerFormat) and np.any(
            self.zero_point != (row.lowest + row.highest + 1) // 2
        ):
            counted += self.zero_point.size
        index_bytes = 0 if self.group_index is None else self.group_index.nbytes
        scale_bytes = self.scale.nbytes + (0 if self.global_scale is None else 4)
        return -(-counted * row.bits // 8) + scale_bytes + index_bytes

    def __getitem__(self, rows: Rows) -> AffineTensor:
        """Some rows, with the same values. Blocks that this cuts become shorter ones."""
        check_fields_fit(self)
        key, height = _checked_rows(rows, self), self.block[0]
        if isinstance(key, int):
            at = key % len(self.codes) // height
            arrays = self.codes[key], self.scale[at], self.zero_point[at]
            rest = self.format, self.block[1:], self.group_index, self.global_scale
            return self._unchecked(*arrays, *rest)
        if height == 1:
            arrays = self.codes[key], self.scale[key], self.zero_point[key]
            rest = self.format, self.block, self.group_index, self.global_scale
            return self._unchecked(*map(clean, arrays), *rest)
        blocks = np.arange(len(self.codes))[key] // height
        starts = np.flatnonzero(np.diff(blocks, prepend=-1))
        kept = blocks[starts]
        return with_rows(self, self.codes[key], self.scale[kept], self.zero_point[kept], starts)

    def __repr__(self) -> str:
        return f"AffineTensor({self.format}, shape={self.shape}, block={self.block})"


def with_rows(
    q: AffineTensor, codes: Array, scale: Array, zero_point: Array, starts: Array
) -> AffineTensor:
    """`q` with other rows, whose blocks begin at the rows `starts` and may differ in height."""
    height = int(np.gcd.reduce(starts)) or max(len(codes), 1)
    blocks = np.searchsorted(starts, np.arange(0, len(codes), height), "right") - 1
    block = height, *q.block[1:]
    return replace(q, codes=codes, scale=scale[blocks], zero_point=zero_point[blocks], block=block)


def row_count(q: Quantized) -> int:
    if len(q.shape) < 2:
        raise ValueError(f"a result of shape {q.shape} has no rows; it needs two axes or more")
    return q.shape[0]


def _checked_rows(rows: object, q: Quantized) -> int | slice | Array:
    count = row_count(q)
    if isinstance(rows, slice):
        return rows
    index = as_array(None if isinstance(rows, tuple) else rows)
    if index.shape == (0,):
        return slice(0)
    if index.ndim > 1 or index.dtype.kind not in ("iub" if index.ndim else "iu"):
        raise TypeError(
            "a result is indexed by rows alone: with a number, a slice, or a flat array of "
            "numbers or booleans"
        )
    if not index.ndim and not -count <= int(index) < count:
        raise IndexError(f"there is no row {index} among {count}")
    return index if index.ndim else int(index)


def _as_codes(value: object, name: str) -> Array:
    array = clean(as_array(value))
    return array if array.dtype in MINIFLOATS else as_integers(array, name)


def check_fields_fit(q: AffineTensor) -> CodeFormat:
    """Arrays can be reshaped in place, so this is checked again before a kernel trusts it."""
    row, shape = find_format(q.format, CODE_FORMATS), q.codes.shape
    dtype = row.dtype
    for name, array in (("codes", q.codes), ("zero_point", q.zero_point)):
        if array.dtype != dtype:
            raise ValueError(f"{name} is {array.dtype}; {row.name} needs {row.dtype}")
    grid = grid_shape(shape, q.block) if len(shape) == len(q.block) else None
    for name, array in (("scale", q.scale), ("zero_point", q.zero_point)):
        if array.shape != grid:
            raise ValueError(
                f"{name} has shape {array.shape}; codes of shape {q.shape} "
                f"in blocks of {q.block} need {grid}"
            )
    return row


def checked_group_index(given: object, shape: Shape, grid: Shape) -> Array:
    index = clean(as_array(given))
    if not shape or index.shape != shape[-1:] or index.dtype.kind not in "iu":
        raise ValueError(
            f"group_index is {index.dtype} of shape {index.shape}; "
            f"codes of shape {shape} need one integer for each column"
        )
    if grid[:-1] != shape[:-1]:
        raise ValueError("group_index needs blocks that lie within one row")
    if index.size and not 0 <= index.min() <= index.max() < grid[-1]:
        raise ValueError(
            f"group_index spans {index.min()}..{index.max()}; the groups are 0..{grid[-1] - 1}"
        )
    return index.astype(np.int32, copy=False)


@dataclass(frozen=True, eq=False, repr=False)
class BlockTensor(_Tensor):
    """The bytes of one of ggml's block formats.

    >>> nqk.BlockTensor(np.zeros((4, 144), np.uint8), "q4_k").shape
    (4, 256)
    """

    __module__ = "nqk"

    data: Array
    """uint8, with each row's bytes along the last axis, as the gguf package has them."""
    format: str

    def __post_init__(self) -> None:
        row, data = find_format(self.format, BlockFormat), as_bytes(self.data)
        if not data.shape or data.shape[-1] % row.block_bytes:
            raise ValueError(
                f"data has shape {data.shape}; {row.name} needs rows that are a multiple of "
                f"{row.block_bytes} bytes long"
            )
        vars(self).update(data=data, format=row.name)

    @property
    def shape(self) -> Shape:
        row = find_format(self.format, BlockFormat)
        return *self.data.shape[:-1], self.data.shape[-1] // row.block_bytes * row.block_size

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def __getitem__(self, rows: Rows) -> BlockTensor:
        """Some rows, with the same bytes."""
        return BlockTensor(self.data[_checked_rows(rows, self)], self.format)

    def __repr__(self) -> str:
        return f"BlockTensor({self.format}, shape={self.shape})"


Quantized = AffineTensor | BlockTensor


def with_arrays(result: Any) -> Any:
    """The same result, if it is one of `nqk.compat.torch`'s. Anything else stays as it is."""
    return result.numpy() if type(result).__module__ == "nqk.compat.torch" else result


def checked_result(given: object, name: str) -> Quantized:
    q = with_arrays(given)
    if not isinstance(q, Quantized):
        hint = "; pass its .tensor" if isinstance(q, GptqResult) else ""
        raise TypeError(f"{name} must be what nqk.quantize returns, not {type(q).__name__}{hint}")
    return q


if TYPE_CHECKING:  # Python has defaults for these from 3.13.
    import typing_extensions

    _Kind = typing_extensions.TypeVar("_Kind", bound=Quantized, covariant=True, default=Quantized)
else:
    _Kind = TypeVar("_Kind", covariant=True)


@dataclass(frozen=True, eq=False, repr=False)
class GptqResult(Generic[_Kind]):
    """What `gptq` returns: the quantized `tensor`, and how the solving went.

    >>> nqk.gptq(np.ones((2, 3), np.float32), np.diag([1.0, 0.0, 1.0]), "int8").dead_columns
    1
    """

    __module__ = "nqk"

    tensor: _Kind
    loss: float
    """The layer's squared output error, summed over the Hessian's samples."""
    damp: float
    """The damping that was finally used."""
    dead_columns: int
    """How many columns no sample reached. They are rounded to nearest."""

    def __repr__(self) -> str:
        tensor = self.tensor
        return (
            f"GptqResult({tensor.format}, shape={tensor.shape}, loss={self.loss:.4g}, "
            f"damp={self.damp:g}, dead_columns={self.dead_columns})"
        )
