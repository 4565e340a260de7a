"""gptq onto ggml's block formats."""

import gguf
import numpy as np
import pytest

import nqk
from tests.reference.solver import gptq_onto_blocks
from tests.support.block_cases import SOLVABLE, WIDTH, beside_ties
from tests.support.cases import hessian_of, weights
from tests.support.compare import THREAD_COUNTS, assert_same, threads


def awkward_problem(rows=21, columns=512):
    """With a zero row, a vanishing sub-block, a constant, and dead columns that fill a block."""
    weight, hessian = weights((rows, columns)), hessian_of(columns).copy()
    weight[1], weight[2, 32:64], weight[3] = 0, 1e-12, -0.75
    for dead in (5, slice(64, 96)):
        hessian[dead], hessian[:, dead] = 0, 0
    return weight, hessian


def assert_equals_the_reference(result, expected):
    assert_same(result.tensor.data, expected.tensor.data)
    assert (result.loss, result.damp, result.dead_columns) == (expected.loss, 0.01, 33)


@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize("format", SOLVABLE)
def test_bytes_equal_the_reference_and_decode_to_what_was_solved(format, act_order):
    weight, hessian = awkward_problem()
    result = nqk.gptq(weight, hessian, format.upper(), act_order=act_order)
    expected, solved = gptq_onto_blocks(weight, hessian, format, act_order=act_order)
    assert_equals_the_reference(result, expected)
    decoded = gguf.dequantize(result.tensor.data, gguf.GGMLQuantizationType[format.upper()])
    assert_same(decoded, solved)
    assert np.count_nonzero(decoded[4:, 64:96]) > 17 * 32 / 4  # dead columns are not zeroed


@pytest.mark.parametrize("format", ["q4_1", "q5_1", "q8_0"])
def test_ties(format):
    weight, hessian = beside_ties(), np.eye(WIDTH)
    expected, _ = gptq_onto_blocks(weight, hessian, format)
    assert_same(nqk.gptq(weight, hessian, format).tensor.data, expected.tensor.data)


def test_rows_split_among_threads():
    weight, hessian = awkward_problem(rows=1100, columns=480)
    expected, _ = gptq_onto_blocks(weight, hessian, "q4_0", act_order=True)
    for count in THREAD_COUNTS:
        with threads(count):
            assert_equals_the_reference(nqk.gptq(weight, hessian, "q4_0", act_order=True), expected)


@pytest.mark.parametrize("format", SOLVABLE)
def test_beats_an_importance_matrix_on_correlated_inputs(format):
    weight, hessian = weights((64, 256)), hessian_of(256)

    def layer_error(tensor):
        error = (weight - nqk.dequantize(tensor)).astype(np.float64)
        return np.sum(error @ hessian * error)

    importance = hessian.diagonal() if nqk.FORMATS[format].uses_importance else None
    result = nqk.gptq(weight, hessian, format, act_order=True)
    assert result.loss == pytest.approx(layer_error(result.tensor), rel=1e-3)
    assert result.loss < 0.8 * layer_error(nqk.quantize(weight, format, importance=importance))


@pytest.mark.parametrize(
    ("columns", "format", "options", "message"),
    [
        (48, "q4_0", {}, r"weight has shape \(2, 48\).*multiple of 32"),
        (32, "q4_0", {"block": 32}, "leave out block=32"),
        (32, "q8_0", {"symmetric": True}, "leave out symmetric"),
        (32, "mxfp4", {}, "mxfp4 cannot be the format here.*iq4_xs"),
    ],
)
def test_what_the_format_cannot_do_is_refused(columns, format, options, message):
    with pytest.raises(ValueError, match=message):
        nqk.gptq(np.ones((2, columns)), np.eye(columns), format, **options)


def test_a_weight_too_large_is_named():
    weight = np.ones((3, 64), np.float32)
    weight[2, 40] = 1e8
    with pytest.raises(nqk.QuantizationError, match=r"weight that starts at index \(2, 32\)"):
        nqk.gptq(weight, np.eye(64), "q4_0")


@pytest.mark.parametrize("shape", [(0, 32), (3, 0)])
def test_an_empty_weight(shape):
    assert nqk.gptq(np.ones(shape), np.eye(shape[1]), "q4_0").tensor.shape == shape
