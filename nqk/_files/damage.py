"""Numbers that a model should not hold, and where they lie, whatever the kind of file."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nqk._errors import QuantizationError
from nqk._files.tensors import StoredTensor

NAN, INFINITE, BROKEN = "NaN", "infinite", "broken"


@dataclass(frozen=True)
class Damage:
    name: str
    stored_as: str
    problem: str
    """NaN, infinite or broken."""
    count: int
    """Of blocks, or of elements in a tensor of floats."""
    first_index: list[int]


def add_up(slabs: Iterable[Damage]) -> list[Damage]:
    """From what each slab of a tensor holds, in order: one entry for each kind of problem."""
    found: dict[str, Damage] = {}
    for damage in slabs:
        known = found.get(damage.problem, replace(damage, count=0))
        found[damage.problem] = replace(known, count=known.count + damage.count)
    return list(found.values())


def is_non_finite(values: NDArray[Any]) -> Any:
    return ~np.isfinite(values)


def refuse_weight(
    tensor: StoredTensor,
    start: int,
    run: NDArray[Any],
    is_bad: Callable[[NDArray[Any]], NDArray[Any]],
    advice: str = "",
) -> None:
    """Raises for the first bad weight of a run, by its index in the whole tensor."""
    with np.errstate(invalid="ignore"):
        bad = is_bad(run).astype(bool, copy=False)
    if bad.any():
        position = int(bad.argmax())
        value = run.flat[position].item()
        what = "NaN" if np.isnan(value) else "an infinity" if np.isinf(value) else f"{value:g}"
        index = tensor.index_of(start + position)
        raise QuantizationError(f"tensor {tensor.name} holds {what} at {index}{advice}") from None
