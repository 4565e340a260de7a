"""Peak allocation beyond the output, by tracemalloc, to which NumPy and Numba both report."""

import dataclasses
import tracemalloc

import numpy as np
import pytest

from benchmarks.cases import MEMORY_CASES


def bytes_held(result):
    if isinstance(result, np.ndarray):
        return result.nbytes
    if dataclasses.is_dataclass(result):
        return sum(bytes_held(getattr(result, f.name)) for f in dataclasses.fields(result))
    return 0


@pytest.mark.parametrize("case", MEMORY_CASES, ids=lambda case: case.name.replace(" ", "_"))
def test_memory(measurements, pytestconfig, case):
    side = pytestconfig.getoption("side") or case.side
    call = case.setup(side)
    call()  # Compiles.
    tracemalloc.start()
    try:
        output = bytes_held(call())
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak >= output > 0, "tracemalloc did not see the output, so it cannot be trusted here"
    unit = {"output": output, "Hessian": 4 * side * side}[case.unit]
    measurements.extra_memory[case.name] = (peak - output) / unit
