"""`nqk.concatenate`."""

from collections.abc import Iterable
from typing import Any, TypeVar, cast

import numpy as np

from nqk._api.results import (
    AffineTensor,
    BlockTensor,
    Quantized,
    checked_result,
    row_count,
    with_rows,
)

_Kind = TypeVar("_Kind", bound=Quantized)

_ADVICE = {
    "global_scale": "quantize each with the least of their global scales as global_scale",
    "group_index": "solve them with one Hessian, or with static_groups",
}


def _shared_facts(q: Quantized) -> dict[str, Any]:
    """What must be equal among results that are joined."""
    facts = {"format": q.format, "shape of a row": q.shape[1:]}
    if isinstance(q, BlockTensor):
        return facts
    return facts | {
        "block within a row": q.block[1:],
        "scale_dtype": q.scale.dtype,
        "global_scale": q.global_scale,
        "group_index": q.group_index,
    }


def _joined_affine(parts: list[AffineTensor]) -> AffineTensor:
    codes, scale, zero_point = (
        np.concatenate([getattr(q, field) for q in parts])
        for field in ("codes", "scale", "zero_point")
    )
    firsts = np.cumsum([0, *(len(q.codes) for q in parts)])
    starts = np.concatenate([*map(np.arange, firsts, firsts[1:], (q.block[0] for q in parts))])
    if all(len(q.scale) <= 1 for q in parts) and any(q.block[0] > 1 for q in parts):
        distinct = {(a.tobytes(), b.tobytes()) for a, b in zip(scale, zero_point, strict=True)}
        starts = starts[:1] if len(distinct) == 1 else starts  # Pieces of one block become one.
    return with_rows(parts[0], codes, scale, zero_point, starts)


def concatenate(results: Iterable[_Kind]) -> _Kind:
    """Join results of one format along their first axis. No value changes.

    >>> q, k = (nqk.quantize(np.ones((rows, 64), "f"), "int4:32") for rows in (8, 2))
    >>> nqk.concatenate([q, k[:1]])
    AffineTensor(int4, shape=(9, 64), block=(1, 32))
    """
    if not isinstance(results, Iterable):
        raise TypeError(f"results must be a list of results, not {type(results).__name__}")
    parts: list[Any] = [checked_result(result, "each result") for result in results]
    if not parts:
        raise ValueError("results is empty; pass at least one")
    first = _shared_facts(parts[0])
    for number, part in enumerate(parts):
        row_count(part)
        for name, value in _shared_facts(part).items():
            if not np.array_equal(value, first[name]):
                values = "" if name == "group_index" else f" ({first[name]} and {value})"
                advice = _ADVICE.get(name, "only results that agree in it can be joined")
                raise ValueError(f"results 0 and {number} differ in their {name}{values}; {advice}")
    if isinstance(parts[0], AffineTensor):
        return cast(_Kind, _joined_affine(parts))
    return cast(_Kind, BlockTensor(np.concatenate([q.data for q in parts]), parts[0].format))
