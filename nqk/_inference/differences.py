"""How far two arrays are apart, and how alike they rank. This file needs no torch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def relative_error(original: NDArray[Any], other: NDArray[Any]) -> float:
    """The RMS difference over the original's RMS, or over the other's if the original is 0."""
    size = np.linalg.norm(original) or np.linalg.norm(other) or 1
    return float(np.linalg.norm(other - original) / size)


def largest_error(original: NDArray[Any], other: NDArray[Any]) -> float:
    return float(np.abs(other - original).max(initial=0))


def rank_correlation(original: NDArray[Any], other: NDArray[Any]) -> float:
    """Spearman's, of two scores or more. Equal scores rank in their order."""
    ours, theirs = (scores.argsort(kind="stable").argsort() for scores in (original, other))
    return float(np.corrcoef(ours, theirs)[0, 1])
