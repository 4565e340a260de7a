"""What an error in each weight costs. This file needs no torch."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Sensitivity(NamedTuple):
    """An error `e` at `[i, j]` adds `rows[i] * columns[j] * e^2` to the KL divergence.

    Both are in the file's order, and have a first axis with an entry for each expert, or just one.
    """

    rows: NDArray[np.float32]
    columns: NDArray[np.float32]
