"""NF4, plain, searched and solved."""

import numpy as np
import pytest

import nqk
from tests.support.block_cases import edge_rows
from tests.support.cases import LARGE, weights
from tests.support.compare import assert_both_refuse, assert_parity

LEVELS = nqk.dequantize(
    nqk.AffineTensor(np.arange(16, dtype=np.uint8), np.float32([1]), np.uint8([0]), "nf4", (16,))
)


def round_trip(x, **options):
    assert_parity("dequantize", assert_parity("quantize", x, "nf4", **options))


def test_ties_take_the_lower_level():
    ties = (LEVELS[:-1] + LEVELS[1:]) / 2
    row = np.concatenate([ties, np.nextafter(ties, 2), np.nextafter(ties, -2), LEVELS])
    x = np.float32([1, 3, 0.7, 2.0**-126, 2.0**-135, 3e38])[:, None] * row
    round_trip(x, block=-1)
    assert nqk.quantize(row, "nf4").codes[:30].tolist() == [*range(15), *range(1, 16)]


@pytest.mark.parametrize(("dtype", "scale_dtype"), [("float32", None), ("bfloat16", "bfloat16")])
def test_split_among_threads(dtype, scale_dtype):
    round_trip(weights(LARGE, dtype), block=64, scale_dtype=scale_dtype)


@pytest.mark.slow
def test_float64():
    round_trip(weights((9, 300), "float64") * 1e-42, block=64)


def test_edges_and_a_nan():
    round_trip(x := edge_rows().copy(), block=64)
    x[3, 5] = np.nan
    assert_both_refuse("quantize", x, "nf4", block=64)


def test_search():
    x = weights((9, 300), "float32")
    round_trip(x, block=64, importance=np.arange(300.0))


@pytest.mark.parametrize("options", [{"act_order": True}, {"search_scales": True}])
def test_gptq_beats_rounding(options):
    x, weight = weights((400, 150), "float32").cumsum(1), weights((70, 150), "float32")
    solved = assert_parity("gptq", weight, x.T @ x, "nf4", block=64, **options).tensor
    plain = nqk.quantize(weight, "nf4", block=64)
    ours, theirs = (np.linalg.norm((nqk.dequantize(q) - weight) @ x.T) for q in (solved, plain))
    assert ours < theirs / 2
