"""Running the block formats' kernels over a whole tensor."""

import warnings
from typing import NoReturn

import numpy as np

from nqk._api.arrays import FLOAT32, Array, clean, first_index, is_clean, source, target
from nqk._api.bands import in_clean_bands
from nqk._api.error import squared_error
from nqk._api.results import BlockTensor
from nqk._api.values import largest_magnitude, refuse_non_finite
from nqk._errors import QuantizationError, QuantizationWarning
from nqk._formats import FORMATS, NVFP4_WARNING_ERROR, BlockFormat, find_format
from nqk._kernels.blocks.codec import (
    NO_FAULT,
    decoder,
    encoder,
    is_searched,
    needs_row_variances,
    row_variances,
)
from nqk._kernels.blocks.microscaled import NVFP4_LARGEST, NVFP4_SATURATES
from nqk._kernels.floats import KINDS
from nqk._runtime.parallel import parallel_for
from nqk._runtime.vector import LANES

_LARGEST_IMPORTANCE = 2.0**50
_SEARCH_COST = 16
_SAMPLED_BLOCKS = 4096
_NOTHING = source(np.empty(0, FLOAT32))
_CALLER_OF_QUANTIZE = 4


def byte_shape(shape: tuple[int, ...], row: BlockFormat, name: str = "x") -> tuple[int, ...]:
    if not shape or shape[-1] % row.block_size:
        raise ValueError(
            f"{name} has shape {shape}; {row.name} needs rows that are a multiple of "
            f"{row.block_size} long, so pad them, or take a format such as uint4:32"
        )
    return *shape[:-1], shape[-1] // row.block_size * row.block_bytes


def _encode(x: Array, row: BlockFormat, importance: Array | None, data: Array) -> tuple[int, float]:
    """Fill `data`. Returns the first block at fault, and the largest magnitude."""
    values, columns, variances = source(x), x.shape[-1], _NOTHING
    if importance is not None and needs_row_variances(row.name):
        filled = np.empty(x.size // columns, FLOAT32)
        parallel_for(
            row_variances, len(filled), values, columns, filled, cost=columns, multiple=LANES
        )
        variances = source(filled)
    searches = is_searched(row.name, importance is not None)
    results = parallel_for(
        encoder(row.name, importance is not None),
        x.size // row.block_size,
        values.view(np.uint8) if searches else values,
        KINDS[values.dtype],
        _NOTHING if importance is None else source(importance),
        variances,
        target(data),
        cost=row.block_size * (_SEARCH_COST if searches else 1),
        multiple=4 * LANES,
    )
    return _combined(results)


def _combined(results: list[tuple[int, float]]) -> tuple[int, float]:
    fault = next((block for block, _ in results if block != NO_FAULT), NO_FAULT)
    return fault, max((largest for _, largest in results), default=0.0)


def refuse_block(x: Array, row: BlockFormat, block: int, name: str = "x") -> NoReturn:
    refuse_non_finite(x, name)
    blocks = x.reshape(-1, row.block_size)
    index = tuple(map(int, np.unravel_index(block * row.block_size, x.shape)))
    raise QuantizationError(
        f"the block of {name} that starts at index {index} reaches"
        f" {largest_magnitude(blocks[block]):g}, which needs a scale too large for {row.name};"
        " check the values, or take a format such as int8:32"
    )


def _float32_importance(importance: Array, row: BlockFormat) -> Array:
    if not row.uses_importance:
        raise ValueError(f"{row.name} has no search, so it takes no importance; leave that out")
    if importance.max(initial=0) > _LARGEST_IMPORTANCE:
        index = first_index(importance, lambda piece: piece > _LARGEST_IMPORTANCE)
        raise ValueError(
            f"importance is {importance[index]:g} at index {index}; {row.name} needs at most "
            f"{_LARGEST_IMPORTANCE:.3g}, so divide it all by a constant"
        )
    with np.errstate(under="ignore"):
        return importance.astype(FLOAT32)


def _encode_weighted(
    x: Array, row: BlockFormat, importance: Array, data: Array
) -> tuple[int, float]:
    """Blocks that have no importance at all are encoded as they are without one."""
    if importance.min() > 0:
        return _encode(x, row, importance, data)
    unweighted = np.flatnonzero(~importance.reshape(-1, row.block_size).any(axis=1))
    across = len(importance) // row.block_size
    if len(unweighted) == across:
        return _encode(x, row, None, data)
    fault, largest = _encode(x, row, importance, data)
    if fault != NO_FAULT or not len(unweighted):
        return fault, largest
    blocks = np.ascontiguousarray(x.reshape(-1, across, row.block_size)[:, unweighted])
    plain = np.empty((*blocks.shape[:2], row.block_bytes), np.uint8)
    fault, _ = _encode(blocks, row, None, plain)
    if fault != NO_FAULT:
        line, place = divmod(fault, len(unweighted))
        return line * across + int(unweighted[place]), largest
    data.reshape(-1, across, row.block_bytes)[:, unweighted] = plain
    return NO_FAULT, largest


def _loss_without_global_scale(x: Array, data: Array, largest: float) -> str | None:
    """ggml's nvfp4 has no scale for the whole tensor, so its range is narrow at both ends."""
    if largest > NVFP4_SATURATES:
        return f"x reaches {largest:g}, and nvfp4 clips it to {NVFP4_LARGEST}"
    blocks = data.reshape(-1, FORMATS["nvfp4"].block_bytes)  # type: ignore[attr-defined]
    scales = blocks[:: len(blocks) // _SAMPLED_BLOCKS | 1, :4]
    if np.count_nonzero(scales <= 1) < scales.size / 50:  # The two least codes are too coarse.
        return None
    dequantize_blocks(BlockTensor._unchecked(data, "nvfp4"), restored := np.empty(x.shape, FLOAT32))
    error, size, _ = squared_error(x, restored)
    if error <= size * NVFP4_WARNING_ERROR**2:
        return None
    return f"x is too small for nvfp4's scales, which lose {(error / size) ** 0.5:.0%} of it"


def _encode_in_bands(x: Array, row: BlockFormat, data: Array) -> tuple[int, float]:
    blocks = data.reshape(-1, row.block_bytes)

    def encode_band(band: Array, first: int) -> tuple[int, float]:
        start, count = first // row.block_size, band.size // row.block_size
        fault, largest = _encode(band, row, None, blocks[start : start + count])
        return NO_FAULT if fault == NO_FAULT else start + fault, largest

    return _combined(in_clean_bands(encode_band, x))


def quantize_blocks(
    x: Array, row: BlockFormat, importance: Array | None = None, name: str = "x"
) -> BlockTensor:
    """`x` may be in any memory order."""
    data = np.empty(byte_shape(x.shape, row, name), np.uint8)
    weights = None if importance is None else _float32_importance(importance, row)
    if x.size:
        if weights is not None:
            fault, largest = _encode_weighted(clean(x), row, weights, data)
        elif is_clean(x) or is_searched(row.name, False):  # A band has one thread for its search.
            fault, largest = _encode(clean(x), row, None, data)
        else:
            fault, largest = _encode_in_bands(x, row, data)
        if fault != NO_FAULT:
            refuse_block(clean(x), row, fault, name)
        if row.name == "nvfp4" and (loss := _loss_without_global_scale(x, data, largest)):
            message = f'{loss}; the format "fp4:16:fp8" is NVFP4 with a second level of scales'
            warnings.warn(message, QuantizationWarning, stacklevel=_CALLER_OF_QUANTIZE)
    return BlockTensor._unchecked(data, row.name)


def dequantize_blocks(q: BlockTensor, out: Array) -> bool:
    """Fill `out`. True if a finite value overflowed its type."""
    row = find_format(q.format, BlockFormat)
    count, arrays = out.size // row.block_size, (source(q.data), target(out))
    return any(parallel_for(decoder(row.name), count, *arrays, cost=row.block_size, multiple=LANES))
