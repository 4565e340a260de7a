"""The kernels behind the bitsandbytes drop-in, against their C twin. No host is needed."""

import numpy as np
import pytest

import nqk
from nqk.compat._bitsandbytes import blocks
from tests.reference import hosts
from tests.support.block_cases import edge_rows
from tests.support.cases import LARGE, weights
from tests.support.compare import assert_same

pytestmark = pytest.mark.usefixtures("guard_bytes")

LEVELS = np.random.default_rng(0).permutation(np.linspace(-1, 1, 16, dtype=np.float32) ** 3)


def check(x, length):
    options = length, LEVELS, LEVELS.argsort()
    ours, theirs = blocks.quantize(x, *options), hosts.bitsandbytes_quantize(x, *options)
    blocks.dequantize(*ours, length, LEVELS, restored := np.empty_like(x))
    hosts.bitsandbytes_dequantize(*theirs, length, LEVELS, expected := np.empty_like(x))
    for pair in zip((*ours, restored), (*theirs, expected), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_parity(dtype):
    check(weights(LARGE, dtype), 64)
    for size, length in ((1, 32), (32, 32), (8193, 4096)):
        check(weights((size,), dtype), length)


def test_parity_at_ties_and_edges():
    ties = (np.sort(LEVELS)[:-1] + np.sort(LEVELS)[1:]) / 2
    row = np.concatenate([ties, np.nextafter(ties, 2), np.float32([1, 0])])
    check(np.float32([1, 3, 1e-38, 1e-42, 0, 3e38])[:, None] * row, 32)
    check(edge_rows(), 64)


@pytest.mark.parametrize("place", [3, 99])
def test_a_nan_is_named(place):
    (x := np.ones(100, np.float32))[place] = np.nan
    with pytest.raises(nqk.QuantizationError, match=rf"NaN at index \({place},\)"):
        blocks.quantize(x, 64, LEVELS, LEVELS.argsort())
