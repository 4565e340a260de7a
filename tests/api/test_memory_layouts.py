"""However an array lies in memory, the result is that of a clean copy; and the rules for `out`."""

import dataclasses
import re
import tracemalloc

import numpy as np
import pytest

import nqk
from tests import reference
from tests.support.cases import hessian_of, weights
from tests.support.compare import assert_same, threads


def strided(x):
    return np.repeat(x, 2, axis=-1)[..., ::2]


def unaligned(x):
    moved = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


class ArrayLike:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.array, dtype)


WRITABLE = {
    "strided": strided,
    "transposed": lambda x: x.T.copy().T,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "unaligned": unaligned,
}
LAYOUTS = WRITABLE | {
    "big-endian": lambda x: x.byteswap().view(x.dtype.newbyteorder()),
    "read-only": read_only,
    "tagged": lambda x: x.view(np.dtype(x.dtype, metadata={"unit": "m"})),
    "array-like": ArrayLike,
}
each_layout = pytest.mark.parametrize("lay", LAYOUTS.values(), ids=LAYOUTS)

X = weights((6, 40)) * np.float32(50)
CODES = np.arange(240, dtype=np.uint8).reshape(6, 40)
SCALE = np.linspace(0.1, 1, 30, dtype=np.float32).reshape(6, 5)
ZERO_POINT = np.arange(30, dtype=np.uint8).reshape(6, 5)
IMPORTANCE = np.linspace(0, 3, 40)
HESSIAN = hessian_of(40)

# name: (function, arguments, options)
CALLS = {
    "round": ("round", (X, "stochastic"), {"seed": 3}),
    "round float64": ("round", (X.astype(np.float64),), {}),
    "cast": ("cast", (X, "bfloat16"), {"rounding": "stochastic", "seed": 3}),
    "cast float16": ("cast", (X.astype(np.float16), "float32"), {}),
    "quantize": ("quantize", (X, "int4"), {"block": 16}),
    "quantize bfloat16": ("quantize", (X.astype("bfloat16"), "int4"), {"block": 16}),
    "search": ("quantize", (X, "int4"), {"block": 16, "importance": IMPORTANCE}),
    "quantize_linear": ("quantize_linear", (X, SCALE, ZERO_POINT), {"block_size": 8}),
    "dequantize_linear": ("dequantize_linear", (CODES, SCALE, ZERO_POINT), {"block_size": 8}),
    "pack_bits": ("pack_bits", (CODES.astype(np.int16) * 99, 16), {}),
    "unpack_bits": ("unpack_bits", (CODES.ravel(), 3), {"count": 640}),
    "gptq": ("gptq", (X, HESSIAN, "int4"), {"block": 16, "act_order": True}),
}


def run(library, name, lay=np.asarray):
    function, args, options = CALLS[name]

    def laid(value):
        return lay(value) if isinstance(value, np.ndarray) else value

    return getattr(library, function)(*map(laid, args), **{k: laid(v) for k, v in options.items()})


@each_layout
@pytest.mark.parametrize("name", CALLS)
def test_inputs(name, lay):
    assert_same(run(nqk, name, lay), run(reference, name))


@pytest.mark.parametrize("name", [name for name in CALLS if name != "gptq"])
def test_broadcast_inputs(name):
    def broadcast(x):
        return np.broadcast_to(x[-1:], x.shape)

    assert_same(run(nqk, name, broadcast), run(reference, name, broadcast))


@each_layout
def test_activations(lay):
    hessian = nqk.Hessian(40)
    hessian.add(lay(X.reshape(2, 3, 40)))
    assert_same(hessian.matrix, reference.hessian(X))


@each_layout
def test_the_fields_of_a_tensor(lay):
    q = run(nqk, "gptq").tensor
    names = ("codes", "scale", "zero_point", "group_index")
    moved = dataclasses.replace(q, **{name: lay(getattr(q, name)) for name in names})
    assert_same(nqk.dequantize(moved), reference.dequantize(q))


@pytest.mark.parametrize("block", [32, 7, (3, 5), (32, 1), "row", None])
def test_a_transposed_input_of_several_bands(block, monkeypatch):
    monkeypatch.setattr("nqk._api.affine._BAND_ELEMENTS", 1)
    x = weights((700, 300)).T
    found, expected = (nqk.quantize(a, "uint4", block=block) for a in (x, x.copy()))
    for field in ("codes", "scale", "zero_point"):
        assert_same(getattr(found, field), getattr(expected, field))
    x[5, 2] = np.nan
    with pytest.raises(nqk.QuantizationError, match=r"\(5, 2\)"):
        nqk.quantize(x, "uint4", block=block)


@each_layout
@pytest.mark.parametrize("shape", [(37, 96), (37 * 96,), (5, 7, 96), (1, 37 * 96)], ids=str)
def test_an_input_that_is_copied_in_bands(shape, lay, monkeypatch):
    monkeypatch.setattr("nqk._api.bands._BAND", 500)
    monkeypatch.setattr("nqk._api.bands._LEAST_RUN_BYTES", 16)
    x = weights(shape) * np.float32(50)
    for function, arguments, options in (
        ("round", ["floor"], {}),
        ("round", ["stochastic"], {"seed": 3}),
        ("cast", ["float16"], {}),
        ("cast", ["bfloat16"], {"rounding": "stochastic", "seed": 3}),
    ):
        found = getattr(nqk, function)(lay(x), *arguments, **options)
        assert_same(found, getattr(reference, function)(x, *arguments, **options))
    assert_same(nqk.quantize(lay(x), "q8_0").data, nqk.quantize(x, "q8_0").data)
    x.flat[[2000, 3000]] = 1e30
    index = tuple(map(int, np.unravel_index(2000 // 32 * 32, shape)))
    with pytest.raises(nqk.QuantizationError, match=re.escape(f"starts at index {index}")):
        nqk.quantize(lay(x), "q8_0")


def test_a_strided_input_is_not_copied_whole():
    x, out = strided(np.ones((4096, 4096), np.float32)), np.empty((4096, 4096), np.float16)
    nqk.cast(x[:1], "float16")
    with threads(2):
        tracemalloc.start()
        nqk.cast(x, "float16", out=out)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < x.nbytes / 4
    assert (out == 1).all()


def test_a_memory_map(tmp_path):
    np.save(tmp_path / "x.npy", X)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert_same(nqk.quantize(mapped, "int4", block=16), run(reference, "quantize"))


@pytest.mark.parametrize("shape", [(), (0,), (0, 5), (5, 0), (2, 0, 3)], ids=str)
def test_no_axes_or_no_elements(shape):
    x, scale = np.full(shape, 2.5, np.float32), np.float32(0.5)
    assert_same(nqk.round(x), np.full(shape, 2, np.float32))
    assert_same(nqk.cast(x, "float16"), x.astype(np.float16))
    assert_same(nqk.quantize_linear(x, scale), np.full(shape, 5, np.uint8))
    assert_same(nqk.dequantize_linear(np.full(shape, 5, np.uint8), scale), x)
    for block in (None, -1, 4) if shape else (None, ()):
        q = nqk.quantize(x, "int4", block=block)
        assert_same(q, reference.quantize(x, "int4", block=block))
        assert_same(nqk.dequantize(q), x)
        assert_same(nqk.pack_bits(q.codes, 4), reference.pack_bits(q.codes, 4))


@pytest.mark.parametrize("block", [-1, 16])
def test_gptq_without_rows(block):
    args = X[:0], HESSIAN, "int4"
    assert_same(nqk.gptq(*args, block=block), reference.gptq(*args, block=block))


TENSOR = reference.quantize(X, "int4", block=16)
# name: (input, call)
WITH_OUT = {
    "round": (X, lambda x, **out: nqk.round(x, "stochastic", seed=3, **out)),
    "cast": (X, lambda x, **out: nqk.cast(x, "bfloat16", **out)),
    "quantize_linear": (X, lambda x, **out: nqk.quantize_linear(x, 0.1, **out)),
    "dequantize_linear": (CODES, lambda x, **out: nqk.dequantize_linear(x, 0.1, **out)),
    "dequantize": (
        TENSOR.codes,
        lambda x, **out: nqk.dequantize(nqk.AffineTensor(**vars(TENSOR) | {"codes": x}), **out),
    ),
}
each_call_with_out = pytest.mark.parametrize(("x", "call"), WITH_OUT.values(), ids=WITH_OUT)


@each_call_with_out
@pytest.mark.parametrize("lay", WRITABLE.values(), ids=WRITABLE)
def test_out_in_any_layout(x, call, lay):
    expected = call(x)
    out = lay(np.full_like(expected, 77))
    assert call(x, out=out) is out
    assert_same(out, expected, x)


ORDERS = (0, 1, 2), (2, 1, 0), (1, 2, 0), (2, 0, 1)


@pytest.mark.parametrize("out_order", [None, *ORDERS], ids=str)
@pytest.mark.parametrize("order", ORDERS, ids=str)
def test_each_of_the_input_and_the_result_in_its_own_order(order, out_order):
    def laid(array, axes):
        return array.transpose(axes).copy().transpose(np.argsort(axes))

    x, codes, blocks = X.reshape(6, 8, 5), CODES.reshape(6, 8, 5), {"axis": 1, "block_size": 3}
    parameters = [np.resize(array.ravel()[1:], (6, 3, 5)) for array in (SCALE, ZERO_POINT)]
    for name, given, rest, options in (
        ("round", x, (), {}),
        ("cast", x, ["bfloat16"], {}),
        ("cast", x.astype(np.float16), ["float32"], {}),
        ("quantize_linear", x, parameters, blocks),
        ("quantize_linear", x, [SCALE[0], ZERO_POINT[0]], {"axis": 2}),
        ("dequantize_linear", codes, parameters, blocks),
    ):
        expected = getattr(reference, name)(given, *rest, **options)
        out = out_order and laid(np.full_like(expected, 77), out_order)
        found = getattr(nqk, name)(laid(given, order), *rest, **options, out=out)
        assert found is out or found.flags.c_contiguous
        assert_same(found, expected)


def test_a_refusal_spares_a_transposed_input_that_is_also_out():
    x = X.astype(np.float16).T
    x[3, 2] = np.nan
    before = x.copy()
    with pytest.raises(nqk.QuantizationError, match=r"\(3, 2\)"):
        nqk.quantize_linear(x, 0.1, format="int16", out=x.view(np.int16))
    assert_same(x, before)


@pytest.mark.parametrize("lay", [np.copy, *WRITABLE.values()], ids=["dense", *WRITABLE])
def test_out_may_be_exactly_the_input(lay):
    x = lay(X)
    nqk.round(x, "stochastic", seed=3, out=x[...])
    assert_same(x, run(reference, "round"), X)


@each_call_with_out
@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda out: out[:-1], id="too small"),
        pytest.param(lambda out: out.T.copy(), id="another shape"),
        pytest.param(lambda out: out[None], id="another rank"),
        pytest.param(lambda out: out.view(f"i{out.itemsize}"), id="another dtype"),
        pytest.param(read_only, id="read-only"),
    ],
)
def test_an_unfit_out_is_refused_untouched(x, call, spoil):
    out = spoil(np.full_like(call(x), 77))
    before = out.copy()
    with pytest.raises(ValueError, match="out"):
        call(x, out=out)
    assert_same(out, before)


@each_call_with_out
@pytest.mark.parametrize("offset", [0, 8])
def test_an_overlapping_out_is_refused_untouched(x, call, offset):
    result, memory = call(x), np.zeros(2048, np.uint8)
    source = memory[: x.nbytes].view(x.dtype).reshape(x.shape)
    source[...] = x
    out = memory[offset : offset + result.nbytes].view(result.dtype).reshape(result.shape)
    if offset == 0 and out.dtype == x.dtype:
        out = out[::-1]  # the same bytes, but not the same elements
    before = memory.copy()
    with pytest.raises(ValueError, match="overlap"):
        call(source, out=out)
    assert_same(memory, before)


def test_an_out_that_holds_the_scale_is_refused():
    out = np.ones(CODES.shape, np.float32)
    with pytest.raises(ValueError, match="overlap"):
        nqk.dequantize_linear(CODES, out[0], out=out)
    assert (out == 1).all()
