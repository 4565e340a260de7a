"""Small calls that need the same kernels as a model's tensors, so that they compile ahead."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import nqk
from nqk._files.recipes import Recipe
from nqk._formats import BlockFormat, FloatFormat
from nqk._runtime.ahead import Rehearsal

_ROWS, _COLUMNS = 16, 1024


class Conversion(NamedTuple):
    dtype: "np.dtype[Any]"
    recipe: Recipe
    has_importance: bool = False


def rehearsals(conversions: Iterable[Conversion]) -> Iterator[Rehearsal]:
    """The slowest first."""
    # Larger blocks have longer searches.
    distinct = sorted(dict.fromkeys(conversions), key=lambda each: -each.recipe.row_multiple)
    yield from (partial(_encode, conversion) for conversion in distinct)
    for format in dict.fromkeys(conversion.recipe.format for conversion in distinct):
        if isinstance(format, BlockFormat):
            yield partial(_decode, format)
    for dtype in dict.fromkeys(each.dtype for each in distinct if not _is_cast(each.recipe)):
        yield partial(_compare, dtype, np.float32)


def _is_cast(recipe: Recipe) -> bool:
    return isinstance(recipe.format, FloatFormat) and recipe.block is None


def _encode(conversion: Conversion) -> None:
    dtype, recipe, has_importance = conversion
    x = np.ones((_ROWS, _COLUMNS), dtype)
    if isinstance(recipe.format, BlockFormat):
        importance = np.ones(_COLUMNS, np.float32) if has_importance else None
        nqk.quantize(x, recipe.format.name, importance=importance)
    elif _is_cast(recipe):
        _compare(dtype, np.asarray(recipe.encode(x)).dtype)
    else:
        nqk.dequantize(recipe.quantize(x))


def _decode(format: BlockFormat) -> None:
    nqk.dequantize(nqk.BlockTensor(np.zeros(format.block_bytes, np.uint8), format.name))


def _compare(original: "np.dtype[Any]", restored: Any) -> None:
    from nqk._api.error import squared_error

    squared_error(np.ones(1, original), np.ones(1, restored))
