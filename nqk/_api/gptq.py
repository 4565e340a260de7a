"""`nqk.gptq`."""

import numbers
from collections.abc import Callable
from typing import Any, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nqk._api.affine import quantize_affine
from nqk._api.arrays import FLOAT32, FLOAT64, Array, as_floats
from nqk._api.block_formats import byte_shape
from nqk._api.block_gptq import columns_chosen_together, solve_blocks
from nqk._api.blocks import Block, Shape, block_shape, grid_shape
from nqk._api.cast import cast
from nqk._api.encodings import CodeFormat, grid_of
from nqk._api.factor import Factored, Factoring
from nqk._api.hessian import Hessian
from nqk._api.names import AffineName, BlockName
from nqk._api.parameters import refuse_fixed_options, scale_type
from nqk._api.quantize import quantize
from nqk._api.results import AffineTensor, BlockTensor, GptqResult
from nqk._api.solver import Groups, solve
from nqk._api.values import largest_finite_magnitude, refuse_first
from nqk._formats import (
    FORMATS,
    BlockFormat,
    IntegerFormat,
    NormalFormat,
    find_format,
    with_options,
)
from nqk._runtime.float_mode import in_standard_float_mode

_LARGEST_DAMP = 10_000  # by then GPTQ is plain rounding, and the loss drowns in the damping
_FAMILIES: tuple[type[CodeFormat | BlockFormat], ...] = (IntegerFormat, NormalFormat, BlockFormat)
GPTQ_FORMATS = frozenset(
    name
    for name, row in FORMATS.items()
    if isinstance(row, _FAMILIES) and getattr(row, "takes_gptq", True)
)

# Options are checked before the factorization, which is slow; a solver then needs only its result.
_Solver = Callable[[Factored], tuple[AffineTensor | BlockTensor, float]]


def _checked_weight(weight: ArrayLike) -> Array:
    values = as_floats(weight, "weight")
    if values.ndim != 2:
        raise ValueError(f"weight has shape {values.shape}; it must be (rows, columns)")
    limit = float(np.finfo(FLOAT32).max)
    if largest_finite_magnitude(values, "weight") > limit:
        refuse_first(values, lambda piece: abs(piece) > limit, "weight", "past float32's range")
    return values


def _checked_hessian(hessian: Hessian | ArrayLike, shape: Shape) -> Factoring:
    if isinstance(hessian, Hessian):
        factoring = Factoring((hessian.columns, hessian.columns), hessian._factored)
    else:
        factoring = hessian if isinstance(hessian, Factoring) else Factoring.of(hessian)
    if factoring.shape != (needed := (shape[1], shape[1])):
        raise ValueError(
            f"the Hessian has shape {factoring.shape}; a weight of shape {shape} needs {needed}"
        )
    return factoring


def _unsolved(
    shape: Shape, row: CodeFormat, block: Shape, dtype: np.dtype[Any], group_index: Array | None
) -> AffineTensor:
    blocks = grid_shape(shape, block)
    arrays = np.empty(shape, row.dtype), np.empty(blocks, dtype), np.empty(blocks, row.dtype)
    index = None if group_index is None else group_index.astype(np.int32)
    return AffineTensor._unchecked(*arrays, row.name, block, index)


def _block_solver(
    weight: Array, row: BlockFormat, block: Block, symmetric: bool, scale_dtype: object
) -> _Solver:
    refuse_fixed_options(row, block, symmetric, scale_dtype)
    byte_shape(weight.shape, row, "weight")
    return lambda factored: solve_blocks(weight, factored, row)


def _affine_solver(
    weight: Array,
    row: CodeFormat,
    block: Block,
    symmetric: bool,
    scale_dtype: object,
    act_order: bool,
    static_groups: bool,
    search_scales: bool,
) -> _Solver:
    sizes, dtype = block_shape(block, weight.shape), scale_type(scale_dtype, row)
    is_static = bool(static_groups or search_scales) or sizes[1] >= weight.shape[1]
    if not is_static and sizes[0] > 1:
        raise ValueError(f"blocks of {sizes} span several rows, which needs static_groups=True")

    def solve_affine(factored: Factored) -> tuple[AffineTensor, float]:
        if is_static:
            values = cast(weight, FLOAT32) if weight.dtype == FLOAT64 else weight
            importance = factored.importance() if search_scales else None
            tensor = quantize_affine(values, row, sizes, symmetric, dtype, importance, "weight")
        else:
            regrouped = np.argsort(factored.order) // sizes[1] if act_order else None
            values, tensor = weight, _unsolved(weight.shape, row, sizes, dtype, regrouped)
        groups = Groups(tensor.scale, tensor.zero_point, sizes, is_static)
        return tensor, solve(values, factored, groups, grid_of(row, symmetric), tensor.codes)

    return solve_affine


class _Options(TypedDict, total=False):
    block: Block
    symmetric: bool
    scale_dtype: DTypeLike | None
    damp: float
    act_order: bool
    static_groups: bool
    search_scales: bool


@overload
def gptq(
    weight: ArrayLike, hessian: Hessian | ArrayLike, format: AffineName, **options: Unpack[_Options]
) -> GptqResult[AffineTensor]: ...
@overload
def gptq(
    weight: ArrayLike, hessian: Hessian | ArrayLike, format: BlockName, **options: Unpack[_Options]
) -> GptqResult[BlockTensor]: ...
@overload
def gptq(
    weight: ArrayLike, hessian: Hessian | ArrayLike, format: str, **options: Unpack[_Options]
) -> GptqResult: ...
@in_standard_float_mode
def gptq(
    weight: ArrayLike,
    hessian: Hessian | ArrayLike,
    format: str,
    *,
    block: Block = None,
    symmetric: bool = False,
    scale_dtype: DTypeLike | None = None,
    damp: float = 0.01,
    act_order: bool = False,
    static_groups: bool = False,
    search_scales: bool = False,
) -> GptqResult:
    """Quantize a `(rows, columns)` weight for the least error in its layer's output.

    `hessian` is a `Hessian` or the square array `X'X`. `damp` times its mean diagonal is added to
    the diagonal, and raised with a warning if that is too little. `act_order` takes the columns by
    falling diagonal. `static_groups` fixes the scales beforehand, so that no `group_index` is
    needed. `search_scales` also searches them for the least output error. ggml's block formats
    always do both. The other options are those of `quantize`.

    >>> inputs = np.random.default_rng(0).standard_normal((500, 64), np.float32)
    >>> nqk.gptq(inputs[:8], inputs.T @ inputs, "int4:32", act_order=True).tensor
    AffineTensor(int4, shape=(8, 64), block=(1, 32))
    """
    format, block, symmetric, scale_dtype = with_options(format, block, symmetric, scale_dtype)
    row = find_format(format, _FAMILIES, among=GPTQ_FORMATS)
    if not (isinstance(damp, numbers.Real) and 0 <= float(damp) <= _LARGEST_DAMP):
        raise ValueError(f"damp must be a number from 0 to {_LARGEST_DAMP}, not {damp!r}")
    values, options = _checked_weight(weight), (block, symmetric, scale_dtype)
    if isinstance(row, BlockFormat):
        solver = _block_solver(values, row, *options)
    else:
        solver = _affine_solver(values, row, *options, act_order, static_groups, search_scales)
    factoring = _checked_hessian(hessian, values.shape)
    if not values.shape[1]:
        empty = quantize(values, format, block=block, symmetric=symmetric, scale_dtype=scale_dtype)
        return GptqResult(empty, 0.0, damp, 0)
    factored = factoring.factor(float(damp), columns_chosen_together(row) if act_order else 0)
    del factoring  # with any copy of the matrix
    factored.warn(float(damp))
    return GptqResult(*solver(factored), factored.damp, int(np.count_nonzero(~factored.is_live)))
