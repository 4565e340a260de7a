"""Slicing and joining results, and using their scales again."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nqk
from tests.support.block_cases import heavy_tailed
from tests.support.compare import assert_same

X = heavy_tailed((12, 64))
KINDS = [
    *((format, None) for format in ("q4_0", "uint4:32", "int8", "mxfp8", "fp4:16:fp8", "nf4:24")),
    *(("uint4", block) for block in ((4, 16), (5, 64), (-1, 1))),
]
numbers = st.integers(-12, 11)
keys = st.one_of(
    numbers,
    st.slices(12),
    st.lists(numbers, max_size=20),
    st.lists(st.booleans(), min_size=12, max_size=12).map(np.array),
)


@pytest.mark.parametrize(("format", "block"), KINDS)
@given(keys, st.lists(st.slices(12), min_size=1, max_size=4))
def test_rows_keep_their_values(format, block, key, pieces):
    values = nqk.dequantize(q := nqk.quantize(X, format, block=block))
    assert_same(nqk.dequantize(q[key]), values[key])
    joined = nqk.concatenate(q[piece] for piece in pieces)
    assert_same(nqk.dequantize(joined), np.concatenate([values[piece] for piece in pieces]))


@pytest.mark.parametrize(("format", "block"), KINDS)
def test_a_cut_between_blocks_is_undone_and_copies_no_codes(format, block):
    q, cut = nqk.quantize(X, format, block=block), 5 if block == (5, 64) else 8
    assert_same(nqk.concatenate([q[:cut], q[cut:]]), q)
    field = "data" if format == "q4_0" else "codes"
    assert np.shares_memory(getattr(q[cut:], field), getattr(q, field))


def test_tensors_with_their_own_scales_are_joined():
    parts = [nqk.quantize(x, "int8") for x in (X[:8], 3 * X[:4], X[8:11])]
    joined = nqk.concatenate(parts)
    assert joined.block == (4, 64)
    assert_same(nqk.dequantize(joined), np.concatenate([*map(nqk.dequantize, parts)]))


def test_stacks_and_regrouped_columns():
    stack = nqk.quantize(X.reshape(3, 4, 64), "uint4", block=(2, 2, 32))
    assert_same(nqk.dequantize(stack[2][1:]), nqk.dequantize(stack)[2, 1:])
    q = nqk.gptq(X, np.diag(np.arange(1.0, 65)), "uint4:16", act_order=True).tensor
    assert_same(
        nqk.dequantize(nqk.concatenate([q[3:], q[:1]])), nqk.dequantize(q)[[*range(3, 12), 0]]
    )
    with pytest.raises(ValueError, match="differ in their group_index"):
        nqk.concatenate([q, nqk.quantize(X, "uint4:16")])


@pytest.mark.parametrize(
    ("first", "second", "x", "cause"),
    [
        ("q4_0", "uint4:32", X, "format"),
        ("uint4:32", "q4_0", X, "format"),
        ("q4_0", "q4_0", X[:, :32], "shape of a row"),
        ("uint4:32", "uint4:40", X, "block within a row"),
        ("uint4:32", "uint4:32:fp16", X, "scale_dtype"),
        ("fp4:16:fp8", "fp4:16:fp8", 2 * X, "global_scale.*the least"),
        ("q4_0", "q4_0", X[0], "no rows"),
    ],
)
def test_what_cannot_be_joined(first, second, x, cause):
    with pytest.raises(ValueError, match=cause):
        nqk.concatenate([nqk.quantize(X, first), nqk.quantize(x, second)])


@pytest.mark.parametrize("format", ["q4_0", "int8"])
def test_bad_indices(format):
    q = nqk.quantize(X, format)
    for key in (np.s_[:, :32], (0, 1), ..., None, 1.0, True, [[0]], "a"):
        with pytest.raises(TypeError, match="by rows alone"):
            q[key]
    for key in (12, -13, [12], [True]):
        with pytest.raises(IndexError):
            q[key]
    with pytest.raises(ValueError, match="no rows"):
        q[0][:32]
    with pytest.raises(TypeError, match="a list of results"):
        nqk.concatenate(q)


@pytest.mark.parametrize(("format", "block"), [*KINDS[1:], ("fp4:row", None), ("int3:40", None)])
def test_quantize_linear_gives_a_results_codes(format, block):
    q = nqk.quantize(X, format, block=block)
    options = {"format": q.format, "block": q.block, "global_scale": q.global_scale}
    assert_same(nqk.quantize_linear(X, q.scale, q.zero_point, **options), q.codes)
    if "int" in format:
        restored = nqk.dequantize_linear(q.codes, q.scale, q.zero_point, block=q.block)
        assert_same(restored, nqk.dequantize(q))


@pytest.mark.parametrize("format", ["int3:32:symmetric", "mxfp8"])
def test_quantize_linear_reads_a_formats_options(format):
    q = nqk.quantize(X, format, importance=None if format == "mxfp8" else np.ones(64))
    assert_same(nqk.quantize_linear(X, q.scale, q.zero_point, format=format), q.codes)


@given(st.integers(1, 64), st.integers(1, 12))
def test_a_block_is_inferred_only_where_no_other_fits(width, height):
    q = nqk.quantize(X, "uint8", block=(height, width))
    sizes = [
        [size for size in range(1, n + 1) if -(-n // size) == count]
        for n, count in zip(X.shape, q.scale.shape, strict=True)
    ]
    if sizes == [[height], [width]]:
        assert_same(nqk.quantize_linear(X, q.scale, q.zero_point), q.codes)
    else:
        with pytest.raises(ValueError, match=r"several sizes.*block=q\.block"):
            nqk.quantize_linear(X, q.scale, q.zero_point)


def test_scales_that_do_not_fit():
    q = nqk.quantize(X, "fp4:16:fp8")
    for scale, options, cause in [
        (q.scale, {"format": q.format, "block": 16}, "pass global_scale"),
        (np.ones((12, 4), "f"), {"global_scale": 2.0, "block": 16}, "only to NVFP4"),
        (np.ones((12, 4), "f"), {"block": 32}, r"needs \(12, 2\)"),
        (np.ones((12, 4), "f"), {"block": 16, "block_size": 16}, "twice"),
        (np.ones((12, 63), "f"), {}, "no blocks"),
    ]:
        with pytest.raises(ValueError, match=cause):
            nqk.quantize_linear(X, scale, **options)
