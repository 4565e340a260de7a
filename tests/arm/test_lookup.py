"""Each kind of CPU has its own code for `permute`."""

import numpy as np
import pytest

from tests.arm.probes import permute_16, permute_32


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("permute", "size"), [(permute_16, 16), (permute_32, 32)], ids=["16", "32"]
)
def test_every_entry_reaches_every_lane_whatever_the_high_bits(permute, size, dtype):
    entries, out = np.arange(size * np.dtype(dtype).itemsize).astype("u1"), np.empty(16, dtype)
    entries = entries.view(dtype)
    for first in range(size):
        index = (first + np.arange(16) * 0x2468ACE5).astype(np.int32)
        permute(entries, index, out)
        assert out.tobytes() == entries[index % size].tobytes()
