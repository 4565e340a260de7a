"""The work and the memory that a calibration takes."""

import math
from collections.abc import Sequence
from datetime import timedelta
from time import perf_counter

import numpy as np

from nqk._api.products import pack, product
from nqk._inference.layers import Experts, Layer, size_of

_TIME_OVER_PRODUCTS = 1.9  # With sampling, the backward pass, attention and the last check.
_SHARE_OF_ANOTHER_PLAN = 0.6
_FACTORIZATIONS = 4
_BYTES_BESIDES = 1.3e9  # torch, and holes in the heap


def operations(group: Sequence[Layer], tokens: int, experts_used: int) -> float:
    """The arithmetic of fitting layers that read one input. Float32's counts twice."""
    weights, (rows, columns) = sum(map(size_of, group)), group[0].shape
    if isinstance(experts := group[0], Experts):
        tokens = max(tokens * experts_used // experts.count, 2 * columns)
        return experts.count * (tokens * (3 * columns**2 + rows**2) + 3 * columns**3) + weights * (
            4 * tokens + 6 * columns
        )
    statistics = columns**2 + 2 * columns * min(rows, columns)
    solving = _FACTORIZATIONS * columns**3 / 3 + 3 * weights * columns
    return tokens * (4 * weights + statistics) + 2 * solving


def _operations_in_a_second() -> float:
    x, fastest = pack(np.ones((512, 2048), np.float32)), math.inf
    for _ in range(5):
        began = perf_counter()
        product(x, x)
        fastest = min(fastest, perf_counter() - began)
    return 2 * 512 * 512 * 2048 / fastest


def most_inputs(layers: Sequence[Layer]) -> int:
    """Those of the widest matrix. Experts have a second one, which reads their gate's output."""
    return max(
        max(x.shape[1], x.stored[-1].shape[-1] if isinstance(x, Experts) else 0) for x in layers
    )


def activation_bytes(layers: Sequence[Layer], tokens: int, width: int) -> int:
    """What the walk holds for all the tokens."""
    widest = most_inputs(layers)
    return tokens * max(2 * widest + 16 * width, 38 * width)


def forecast(
    blocks: Sequence[Sequence[Layer]],
    work: float,
    tokens: int,
    table: Sequence[int],
    plans: int,
    at_once: int,
) -> str:
    """A sentence on the time and the memory. `table` is the embedding's shape."""
    work *= 1 + _SHARE_OF_ANOTHER_PLAN * (plans - 1)
    seconds = round(_TIME_OVER_PRODUCTS * work / _operations_in_a_second())
    widest = max(map(most_inputs, blocks))
    block = max(4 * sum(map(size_of, layers)) for layers in blocks)
    # The activations peak in attention, where the Hessians are small.
    streams = activation_bytes(blocks[0], tokens, table[1]) * (1 + at_once) // 2
    walk = block + max(streams, 0.6 * streams + (8 + 4 * at_once) * widest**2)
    memory = _BYTES_BESIDES + max(walk, 10 * math.prod(table) + block)
    return (
        f"Calibrating would take about {timedelta(seconds=seconds)} on this machine, and"
        f" {memory / 1e9:.1f} GB of memory."
    )
