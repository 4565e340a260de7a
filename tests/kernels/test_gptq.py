"""Hessian and gptq, from activations to codes and loss."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nqk
from tests import reference
from tests.support.cases import (
    FLOATS,
    NARROW_INTEGERS,
    activations,
    boundary_blocks,
    hessian_of,
    seeds,
    weights,
)
from tests.support.compare import (
    THREAD_COUNTS,
    assert_both_refuse,
    assert_parity,
    assert_same,
    threads,
)

# The damping that was used is compared; tests/api/ checks that raising it warns.
pytestmark = pytest.mark.filterwarnings("ignore::nqk.QuantizationWarning")


def accumulated(*batches):
    hessian = nqk.Hessian(batches[0].shape[-1])
    for batch in batches:
        hessian.add(batch)
    return hessian


@pytest.mark.parametrize("dtype", FLOATS)
def test_hessian_of_each_type(dtype):
    x = weights((3, 11, 45), dtype)
    hessian = accumulated(x)
    assert_same(hessian.matrix, reference.hessian(x))
    assert (hessian.columns, hessian.samples) == (45, 33)


@given(st.integers(1, 150), st.lists(st.integers(0, 90), min_size=1, max_size=4), seeds)
def test_hessian_however_samples_are_split(columns, sizes, seed):
    x = activations(sum(sizes), columns, seed)
    assert_same(accumulated(*np.split(x, np.cumsum(sizes)[:-1])).matrix, reference.hessian(x))


def test_hessian_split_among_threads():
    x = activations(1601, 331)
    expected = reference.hessian(x)
    for count in THREAD_COUNTS:
        with threads(count):
            assert_same(accumulated(x).matrix, expected, label=f"at {count} threads")


def test_a_hessian_object_is_its_matrix_and_can_grow_after_use():
    x, weight = activations(90, 40), weights((5, 40))
    hessian = accumulated(x[:50])
    for samples in (50, 90):
        expected = reference.gptq(weight, reference.hessian(x[:samples]), "int4", block=16)
        assert_same(nqk.gptq(weight, hessian, "int4", block=16), expected, weight)
        hessian.add(x[50:])


@pytest.mark.parametrize("static_groups", [False, True])
@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize("block", [None, -1, 1, 3, 32, 48, 256, (5, -1)], ids=str)
def test_groups_and_orders(block, act_order, static_groups):
    options = {"block": block, "act_order": act_order, "static_groups": static_groups}
    result = assert_parity("gptq", weights((70, 260)), hessian_of(260), "uint4", **options)
    assert_parity("dequantize", result.tensor)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("block", [-1, 32, (32, 1)], ids=str)
def test_searched_scales(block, symmetric):
    weight, hessian = weights((70, 100)), hessian_of(100).copy()
    hessian[7], hessian[:, 7] = 0, 0
    options = {"block": block, "symmetric": symmetric, "act_order": True}
    searched = assert_parity("gptq", weight, hessian, "int4", **options, search_scales=True)
    assert searched.loss < nqk.gptq(weight, hessian, "int4", **options, static_groups=True).loss


@pytest.mark.parametrize("block", [(-1, 1), (8, 16), (3, 7)], ids=str)
def test_static_blocks_over_several_rows(block):
    options = {"block": block, "act_order": True, "static_groups": True}
    assert_parity("gptq", weights((70, 50)), hessian_of(50), "int3", **options)


@pytest.mark.parametrize(
    ("dtype", "format", "scale_dtype", "hessian_dtype"),
    [
        ("bfloat16", "int4", "float32", "bfloat16"),
        ("float16", "uint3", "float16", "float16"),
        ("float64", "int16", "bfloat16", "float64"),
    ],
)
def test_each_type(dtype, format, scale_dtype, hessian_dtype):
    hessian = (hessian_of(50).astype(np.float64) / 777).astype(hessian_dtype)
    for static_groups in (False, True):
        options = {"block": 16, "scale_dtype": scale_dtype, "static_groups": static_groups}
        assert_parity("gptq", weights((9, 50), dtype), hessian, format, **options)


@given(
    st.data(),
    st.tuples(st.integers(1, 70), st.integers(1, 100)),
    st.sampled_from(NARROW_INTEGERS),
    st.fixed_dictionaries(
        {
            "block": st.sampled_from([None, -1]) | st.integers(1, 70),
            "symmetric": st.booleans(),
            "damp": st.sampled_from([0.01, 0, 1e-7, 0.05, 2]),
            "act_order": st.booleans(),
            "static_groups": st.booleans(),
        }
    ),
    seeds,
)
def test_any_layer(data, shape, format, options, seed):
    columns = shape[1]
    hessian = hessian_of(columns, seed, samples=data.draw(st.integers(1, 2 * columns)))
    dead = data.draw(st.lists(st.integers(0, columns - 1), max_size=3))
    hessian[dead] = hessian[:, dead] = 0
    assert_parity("gptq", weights(shape, seed=seed), hessian, format, **options)


@pytest.mark.parametrize("block", [-1, 8])
@pytest.mark.parametrize("symmetric", [False, True])
def test_boundary_weights(block, symmetric):
    rows = boundary_blocks("float32", 19)
    rows = rows[abs(rows).max(axis=1) < 1e30]
    for hessian in (hessian_of(19), np.eye(19)):
        assert_parity("gptq", rows, hessian, "int4", block=block, symmetric=symmetric)


def test_weights_at_the_end_of_float32():
    weight = np.float32([[3.4e38, -3.4e38, 1e38, 0]])
    assert_parity("gptq", weight, np.eye(4), "int4", block=-1)


def test_a_level_past_the_end_of_float32_is_held_there():
    weight = np.float32([[np.finfo(np.float32).max, 1e38]])
    options = {"block": -1, "symmetric": True, "scale_dtype": "bfloat16"}
    result = assert_parity("gptq", weight, np.eye(2) + 1, "int4", **options)
    assert 7 * float(result.tensor.scale[0, 0]) > float(weight.max())


@pytest.mark.parametrize("block", [-1, 2])
def test_a_target_that_overflows_is_refused(block):
    weight, hessian = np.float32([[1.6e38, 3.4e38, 3.4e38]]), np.eye(3) + 9
    assert_both_refuse("gptq", weight, hessian, "int2", block=block, symmetric=True)


@pytest.mark.parametrize("power", [-1070, -1010, -140, -60, 100, 1000])
def test_hessians_of_any_magnitude(power):
    hessian = np.ldexp(hessian_of(20).astype(np.float64), power)
    assert_parity("gptq", weights((3, 20)), hessian, "int4", block=8, act_order=True)


def test_equal_diagonals_keep_their_order():
    hessian = 0.5 + np.diag(np.resize([1.0, 3.0, 2.0], 100))
    assert_parity("gptq", weights((3, 100)), hessian, "int4", block=8, act_order=True)


@pytest.mark.parametrize("act_order", [False, True])
def test_a_slightly_asymmetric_hessian_is_read_on_the_stated_side(act_order):
    hessian = hessian_of(40)
    hessian += np.triu(np.spacing(hessian), 1)
    assert_parity("gptq", weights((9, 40)), hessian, "int4", block=8, act_order=act_order)


@pytest.mark.parametrize("gap", [2.0**-n for n in range(15, 22)])
def test_pivots_around_the_threshold(gap):
    hessian = np.array([[1, 1 - gap], [1 - gap, 1]])
    assert_parity("gptq", weights((3, 2)), hessian, "int4", block=-1, damp=0)


@pytest.mark.parametrize(
    "options", [{"block": 128, "act_order": True}, {"block": -1, "symmetric": True}], ids=str
)
def test_split_among_threads(options):
    assert_parity("gptq", weights((901, 587)), hessian_of(587), "int4", **options)


@pytest.mark.slow
def test_a_layer_wider_than_any_tile():
    weight, hessian = weights((131, 2085)), hessian_of(2085)
    assert_parity("gptq", weight, hessian, "uint4", block=128, act_order=True)
