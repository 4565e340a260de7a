"""Every kind of block layout and memory order takes its own path to the same bytes."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nqk
from nqk._api import reorder
from nqk._api.layouts import layout_of
from tests.support.cases import random_bits, seeds, weights
from tests.support.compare import assert_parity, assert_same, threads


def round_trip(x, format, block):
    assert_parity("dequantize", assert_parity("quantize", x, format, block=block), dtype=x.dtype)


TILED = [
    *(((140, 4099), (1, width)) for width in (2, 3, 20, 100, 300, 511)),
    ((570_000,), (24,)),
    ((115_000, 5), (1, 2)),
    ((190_000, 3), (190_000, 1)),
    ((190_000, 3), (32, 1)),
    ((190_000, 3), (1500, 2)),
    ((28_000, 20), (28_000, 1)),
    ((34_000, 17), (34_000, 1)),
    ((2300, 255), (7, 1)),
    ((64, 1000, 3, 3), (1, 32, 1, 1)),
    ((64, 1000, 3, 3), (64, 1, 3, 3)),
    ((3, 200, 40, 2, 13), (2, 3, 1, 2, 1)),
]


@pytest.mark.parametrize(("shape", "block"), TILED, ids=str)
def test_short_runs_and_rows_over_many_tiles(shape, block):
    assert layout_of(shape, block).pattern
    round_trip(weights(shape), "uint4", block)


@pytest.mark.parametrize(
    ("shape", "block"),
    [((3, 200_003), (3, 1)), ((2, 5, 140_001), (1, 4, 20)), ((40, 300, 50), (40, 7, 3))],
    ids=str,
)
def test_a_few_huge_slabs_of_small_blocks(shape, block):
    round_trip(weights(shape), "uint4", block)


@given(data=st.data())
def test_any_layout_of_several_tiles(data):
    shape = data.draw(st.lists(st.integers(1, 40), min_size=1, max_size=3))
    shape.insert(data.draw(st.integers(0, len(shape))), 20_000 // int(np.prod(shape)) + 1)
    block = tuple(data.draw(st.integers(1, 4) | st.integers(1, length)) for length in shape)
    round_trip(weights(shape), "uint4", block)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_other_types_in_tiles(dtype):
    round_trip(weights((900, 21), dtype), "uint4", (5, 1))


def test_given_scales_with_one_zero_point_for_all():
    x, scale = weights((3000, 3)), np.float32([0.01, 0.002, 0.03])
    one, each = np.uint8(7), np.full(3, 7, np.uint8)
    codes = assert_parity("quantize_linear", x, scale, each)
    restored = assert_parity("dequantize_linear", codes, scale, each)
    assert nqk.quantize_linear(x, scale, one).tobytes() == codes.tobytes()
    assert nqk.dequantize_linear(codes, scale, one).tobytes() == restored.tobytes()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(("shape", "block"), [((3000, 3), (-1, 1)), ((3, 200_003), (3, 1))])
def test_a_last_element_that_is_not_finite_is_found(shape, block, bad):
    x = weights(shape)
    x[-1, -1] = bad
    with pytest.raises(nqk.QuantizationError, match=rf"index \({shape[0] - 1}, {shape[1] - 1}\)"):
        nqk.quantize(x, "uint4", block=block)


def test_a_bad_scale_among_many_is_found():
    scale = np.ones(600_000, np.float32)
    scale[-1] = 0
    with pytest.raises(ValueError, match=r"index \(599999,\)"):
        nqk.dequantize_linear(np.ones(600_000, np.uint8), scale, axis=0)


@st.composite
def views(draw, shape, dtype):
    """An array of this shape in any order of axes, with any steps, in either byte order."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in shape]
    margin = draw(st.integers(0, 1))
    whole = random_bits([shape[a] * abs(steps[a]) + margin for a in order], dtype, draw(seeds))
    whole = whole.view(whole.dtype.newbyteorder(draw(st.sampled_from("==S"))))
    view = whole.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    return whole, view[tuple(map(slice, shape))]


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
@given(data=st.data())
def test_a_copy_between_any_two_memory_orders(dtype, data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 16, 17, 33]), min_size=1, max_size=2))
    shape.insert(data.draw(st.integers(0, len(shape))), 70_000 // int(np.prod(shape)) + 1)
    (_, source), (whole, result) = data.draw(views(shape, dtype)), data.draw(views(shape, dtype))
    source = np.broadcast_to(source[:1], shape) if data.draw(st.integers(0, 9)) == 5 else source
    before = result.copy()
    result[...] = source
    expected = whole.copy()
    result[...] = before
    reorder.copy_bits(result, source)
    assert_same(whole, expected)


ORDERS = {
    "dense": lambda x: x.copy(),
    "transposed": np.asfortranarray,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder()),
}


@pytest.mark.parametrize("shape", [(1031, 523), (3, 180_001), (67, 90, 91)], ids=str)
@pytest.mark.parametrize("order", ORDERS)
def test_large_arrays_in_any_order(shape, order):
    x = 100 * weights(shape)
    given = ORDERS[order](x)
    with threads(3):
        assert_same(nqk.quantize(given, "uint4", block=20), nqk.quantize(x, "uint4", block=20))
        for call in (
            partial(nqk.round),
            partial(nqk.round, mode="stochastic", seed=1),
            partial(nqk.cast, dtype="float16"),
            partial(nqk.cast, dtype="float16", rounding="stochastic", seed=1),
        ):
            assert_same(call(given), expected := call(x))
            for arrange in ORDERS.values():
                out = arrange(np.zeros_like(expected))
                assert call(given, out=out) is out
                assert_same(out.astype(expected.dtype), expected)
        assert_same(nqk.round(given, out=given).astype(np.float32), nqk.round(x))


@pytest.mark.parametrize("window", [(20,), (130,), (256,), (400,), (20, 17)], ids=str)
@pytest.mark.parametrize("step", [1, -1, 2])
def test_sliding_windows_whose_axes_have_equal_steps(window, step):
    x = np.lib.stride_tricks.sliding_window_view(weights(9000)[::step], window, (0,) * len(window))
    for view in (x, x.T):
        assert_same(nqk.cast(view, "bfloat16"), nqk.cast(np.ascontiguousarray(view), "bfloat16"))
        reorder.copy_bits(copy := np.empty(view.shape, view.dtype), view)
        assert np.array_equal(copy, view)


def test_an_error_names_its_place_in_a_transposed_input():
    x = np.asfortranarray(weights((5, 64)))
    x[3, 40] = 1e30
    with pytest.raises(nqk.QuantizationError, match=r"starts at index \(3, 32\)"):
        nqk.quantize(x, "uint4", block=32, scale_dtype="float16")
