import tracemalloc

import numpy as np
import pytest

import nqk
from tests.support.cases import activations, hessian_of, weights
from tests.support.compare import assert_same
from tests.support.paper_gptq import layer_error, paper_gptq


@pytest.mark.parametrize("static_groups", [False, True])
@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize("group", [48, 256, 260])
def test_codes_are_those_of_the_papers_unblocked_algorithm(
    library, group, act_order, static_groups
):
    # float32 and float64 could part at a near tie; this layer has none.
    weight, hessian = weights((4, 260)), hessian_of(260)
    options = {"act_order": act_order, "static_groups": static_groups}
    codes, restored = paper_gptq(weight, hessian, 4, group, **options)
    q = library.gptq(weight, hessian, "uint4", block=group, **options).tensor
    assert_same(q.codes, codes, weight)
    assert abs(library.dequantize(q) - restored).max() < 1e-3 * q.scale.min()


@pytest.mark.parametrize("act_order", [False, True])
def test_layer_error_is_the_papers(library, act_order):
    weight, hessian = weights((128, 192)), hessian_of(192)
    _, restored = paper_gptq(weight, hessian, 3, 64, act_order=act_order)
    result = library.gptq(weight, hessian, "uint3", block=64, act_order=act_order)
    assert result.loss == pytest.approx(layer_error(weight, restored, hessian), rel=0.005)


@pytest.mark.parametrize("format", ["int3", "uint4", "int8"])
def test_beats_plain_rounding_on_unseen_correlated_inputs(library, format):
    weight, x = weights((32, 128)), activations(2000, 128).astype(np.float64)
    seen, unseen = x[:1000].T @ x[:1000], x[1000:].T @ x[1000:]
    plain = library.dequantize(library.quantize(weight, format, block=32))
    solved = library.dequantize(library.gptq(weight, seen, format, block=32).tensor)
    assert layer_error(weight, solved, unseen) < 0.6 * layer_error(weight, plain, unseen)


@pytest.mark.parametrize("scale_dtype", ["float32", "float16"])
@pytest.mark.parametrize("static_groups", [False, True])
@pytest.mark.parametrize("act_order", [False, True])
def test_what_is_stored_is_what_was_solved(library, act_order, static_groups, scale_dtype):
    """The solver sums the loss from its own weights; here it comes from the stored ones."""
    weight, hessian = weights((16, 100)), hessian_of(100)
    options = {"act_order": act_order, "static_groups": static_groups, "scale_dtype": scale_dtype}
    result = library.gptq(weight, hessian, "int8", block=32, **options)
    stored = layer_error(weight, library.dequantize(result.tensor), hessian)
    assert result.loss == pytest.approx(stored, rel=1e-4)


def test_uncorrelated_inputs_give_plain_rounding(library):
    weight = weights((6, 70))
    result = library.gptq(weight, np.diag(np.arange(1.0, 71)), "int4", block=32)
    assert_same(result.tensor, library.quantize(weight, "int4", block=32), weight)
    assert (result.damp, result.dead_columns) == (0.01, 0)


@pytest.mark.parametrize("act_order", [False, True])
def test_a_dead_column_is_rounded_to_nearest_and_spreads_no_error(library, act_order):
    weight, hessian, dead = weights((6, 20)), hessian_of(20), [0, 7]
    weight[:, dead], weight[:, 1:3] = 0.4, [1, -1]
    hessian[dead] = hessian[:, dead] = 0
    options = {"block": -1, "act_order": act_order}
    result = library.gptq(weight, hessian, "int4", **options)
    assert result.dead_columns == 2
    nearest = library.quantize(weight, "int4", block=-1)
    assert_same(result.tensor.codes[:, dead], nearest.codes[:, dead])
    assert library.dequantize(result.tensor)[:, dead].all()

    weight[:, dead] = -0.21
    other = library.gptq(weight, hessian, "int4", **options)
    assert_same(*(np.delete(r.tensor.codes, dead, axis=1) for r in (other, result)))


@pytest.mark.parametrize(
    "hessian",
    [np.ones((4, 4)), *(np.diag([1, 1, pivot, 1.0]) for pivot in (0, 1e-40, -1e-3))],
    ids=["ones", "zero", "subnormal", "negative"],
)
def test_a_bad_pivot_spreads_no_error(library, hessian):
    weight = np.float32([[0.5] * 4, [-3] * 4])
    q = library.gptq(weight, hessian, "uint4", block=-1).tensor
    assert (q.codes == q.codes[:, :1]).all()
    assert_same(library.dequantize(q), weight)


def test_activation_order_gives_a_group_index_unless_groups_are_static(library):
    weight, power = weights((3, 7)), np.array([1.0, 7, 3, 6, 3, 5, 4])
    q = library.gptq(weight, np.diag(power), "uint4", block=3, act_order=True).tensor
    assert_same(q.group_index, np.int32([2, 0, 1, 0, 1, 0, 1]))
    steps = q.codes.astype(np.float32) - q.zero_point[:, q.group_index]
    assert_same(library.dequantize(q), steps * q.scale[:, q.group_index])

    options = {"block": 3, "act_order": True, "static_groups": True}
    static = library.gptq(weight, hessian_of(7), "uint4", **options).tensor
    assert static.group_index is None
    assert_same(static.scale, library.quantize(weight, "uint4", block=3).scale)


@pytest.mark.parametrize(
    ("hessian", "damp"),
    [
        (hessian_of(8, samples=2), 0.01),
        (hessian_of(7)[np.ix_(*[[0, 1, 2, 3, 3, 4, 5, 6]] * 2)], 0.01),
        (np.diag([1] * 7 + [-0.05]), 0.1),
        (np.diag([1] * 7 + [-0.5]), 1),
    ],
    ids=["2 samples", "duplicate columns", "a little indefinite", "more indefinite"],
)
def test_damping_rises_with_a_warning_and_is_reported(hessian, damp):
    weight = weights((3, 8))
    with pytest.warns(nqk.QuantizationWarning, match="damp") as caught:
        result = nqk.gptq(weight, hessian, "int4", block=-1, damp=0)
    assert result.damp == damp
    assert len(caught) <= 3
    assert caught[0].filename == __file__
    assert_same(result, nqk.gptq(weight, hessian, "int4", block=-1, damp=damp))


def test_a_regular_hessian_needs_no_damping():
    assert nqk.gptq(weights((3, 8)), hessian_of(8), "int4", damp=0).damp == 0


def test_an_all_zero_hessian_warns():
    weight = weights((3, 8))
    with pytest.warns(nqk.QuantizationWarning):
        result = nqk.gptq(weight, np.zeros((8, 8)), "int4", block=4)
    assert (result.dead_columns, result.loss) == (8, 0)
    assert_same(result.tensor, nqk.quantize(weight, "int4", block=4), weight)


@pytest.mark.filterwarnings("ignore::nqk.QuantizationWarning")
@pytest.mark.parametrize("hessian", [-np.eye(2), [[1, 9], [9, 1]], [[0, 1], [1, 0]]], ids=str)
def test_a_hessian_that_stays_indefinite_is_an_error(hessian):
    with pytest.raises(nqk.QuantizationError, match="definite"):
        nqk.gptq(weights((3, 2)), hessian, "int4")


def test_a_hessian_that_no_memory_holds_is_refused_before_any_is_taken():
    tracemalloc.start()
    try:
        with pytest.raises(MemoryError, match="10,000,000 columns needs 200,001 GB, and the limit"):
            nqk.Hessian(10**7)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()
