"""The gguf drop-in and the gguf patch, each against the package as it comes."""

import contextlib

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import nqk
from nqk.compat import gguf as drop_in
from tests import reference
from tests.support.block_cases import (
    BLOCK_FORMATS,
    edge_rows,
    heavy_tailed,
    random_blocks,
    under_powers_of_two,
    without_payloads,
)
from tests.support.compare import assert_same

IN_HOST = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "TQ1_0", "TQ2_0", "MXFP4", "BF16", "F16", "F32"]
KNOWN = [name for name in BLOCK_FORMATS if name not in ("q1_0", "q2_0")]  # gguf has no classes.
NEW = [name for name in map(str.upper, KNOWN) if name not in IN_HOST]
X = heavy_tailed((35, 512))


@pytest.fixture(params=["drop-in", "patch"])
def ours(request):
    """A context that gives the module to call. Outside it, `gguf` is unpatched."""

    @contextlib.contextmanager
    def patched():
        with nqk.patch("gguf"):
            yield gguf

    return patched if request.param == "patch" else lambda: contextlib.nullcontext(drop_in)


def assert_as_host(ours, function, data, name):
    with np.errstate(all="ignore"):
        expected = getattr(gguf, function)(data, Type[name])
    with ours() as module:
        assert_same(getattr(module, function)(data, Type[name]), expected)


@pytest.mark.parametrize("name", IN_HOST)
def test_same_bytes_as_the_host(ours, name):
    for data in (X, X[0], X.reshape(5, 7, 512), X[::2, ::2], np.asfortranarray(X)):
        assert_as_host(ours, "quantize", data, name)
    assert_as_host(ours, "quantize", edge_rows() + np.float32(0), name)  # with no -0
    assert_as_host(ours, "dequantize", gguf.quantize(X, Type[name])[::2], name)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int32", ">f4"])
@pytest.mark.parametrize("name", ["Q8_0", "BF16", "F16"])
def test_every_input_type_goes_by_way_of_float32(ours, name, dtype):
    assert_as_host(ours, "quantize", (X.astype(float) * 1000 / 3).astype(dtype), name)


def test_no_rows(ours):
    for name in ("Q8_0", "BF16", "F16"):
        assert_as_host(ours, "quantize", X[:0], name)


def test_float64_rounds_twice_as_in_the_host(ours):
    assert_as_host(ours, "quantize", np.array([1 + 2.0**-8 + 2.0**-40]), "BF16")


@pytest.mark.parametrize("name", NEW)
def test_types_that_the_host_cannot_make(ours, name):
    with pytest.raises(NotImplementedError):
        gguf.quantize(X, Type[name])
    with ours() as module:
        assert_same(module.quantize(X, Type[name]), reference.quantize(X, name.lower()).data)


@pytest.mark.parametrize("format", KNOWN)
def test_any_bytes_restore_as_in_the_host(ours, format):
    data, qtype = random_blocks(format, 100).data, Type[format.upper()]
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, qtype)
    with ours() as module:
        assert_same(without_payloads(module.dequantize(data, qtype)), without_payloads(expected))


def test_types_that_nqk_lacks_go_to_the_host(ours):
    with ours() as module, pytest.raises(NotImplementedError):
        module.quantize(X, Type.I8)


def test_the_drop_in_serves_a_type_that_has_no_class_in_the_host():
    expected = reference.quantize(X, "q1_0")
    assert_same(drop_in.quantize(X, Type.Q1_0), expected.data)
    assert_same(drop_in.dequantize(expected.data, Type.Q1_0), reference.dequantize(expected))


def test_bf16_of_every_top_half_and_each_kind_of_bottom_half(ours):
    bottoms = np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    data = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | bottoms).view(np.float32)
    assert_as_host(ours, "quantize", data, "BF16")
    assert_as_host(ours, "dequantize", data.view(np.uint8), "BF16")


def test_bf16_to_q8_0_directly_and_by_way_of_float32(ours):
    with ours() as module:
        stored = module.quantize(X, Type.BF16)
        direct = module.quantize(stored.view(ml_dtypes.bfloat16), Type.Q8_0)
        assert_same(direct, module.quantize(module.dequantize(stored, Type.BF16), Type.Q8_0))


@pytest.mark.parametrize("sign", [1, -1])
def test_f16_still_warns_of_an_overflow(ours, sign):
    with ours() as module, pytest.warns(RuntimeWarning, match="overflow"):
        assert module.quantize(np.float32([1, sign * 1e5]), Type.F16)[1] == sign * np.inf


@pytest.mark.parametrize("name", ["Q4_0", "Q5_0"])
def test_pruned_blocks_keep_the_hosts_sign_of_zero(name):
    pruned = np.float32([[-1] * 32 + [1] * 32, [1, -1] * 32, [-1, 1] * 32]) * 0
    pruned[2, 40] = 1e-9  # too small for a float16 scale, but no longer an empty block
    for rows in (pruned, edge_rows()):
        assert_same(drop_in.quantize(rows, Type[name]), gguf.quantize(rows, Type[name]))


@pytest.mark.parametrize("name", ["Q4_1", "Q5_1"])
def test_only_the_sign_of_a_stored_zero_differs(name):
    theirs, mine = (module.quantize(edge_rows(), Type[name]) for module in (gguf, drop_in))
    assert_same(mine, reference.quantize(edge_rows(), name.lower()).data)
    assert set(np.unique(theirs ^ mine)) <= {0, 0x80}
    assert np.array_equal(gguf.dequantize(theirs, Type[name]), gguf.dequantize(mine, Type[name]))


def test_mxfp4_does_not_wrap_the_exponent_of_a_tiny_block():
    tiny = np.full((1, 32), 2.0**-126, np.float32)
    assert_same(drop_in.dequantize(drop_in.quantize(tiny, Type.MXFP4), Type.MXFP4), tiny)


def test_mxfp4_just_under_powers_of_two():
    blocks = under_powers_of_two()
    blocks = blocks[blocks[:, 0] >= 2.0**-125]
    # NumPy's float32 logarithm is not correctly rounded on every CPU.
    agreed = np.log2(blocks[:, 0]) == np.log2(blocks[:, 0].astype(float)).astype(np.float32)
    assert agreed.mean() > 0.5
    assert_as_host(lambda: contextlib.nullcontext(drop_in), "quantize", blocks[agreed], "MXFP4")


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e7])
def test_a_value_that_would_corrupt_its_block_is_refused(ours, value):
    data = X.copy()
    data[33, 64] = value
    with ours() as module, pytest.raises(nqk.QuantizationError, match=r"\(33, 64\)") as raised:
        module.quantize(data, Type.Q8_0)
    # On a QuantError, llama.cpp's converter would fall back to F16 and store an infinity.
    assert not isinstance(raised.value, gguf.QuantError)


def test_bad_row_lengths_raise_the_hosts_errors(ours):
    with ours() as module:
        for data in (X[:, :40], gguf.LazyNumpyTensor.from_eager(X[:, :40])):
            with pytest.raises(gguf.QuantError, match=r"\(35, 40\)"):
                module.quantize(data, Type.Q8_0)
        with pytest.raises(ValueError, match="35"):
            module.dequantize(np.zeros((2, 35), np.uint8), Type.Q8_0)


@pytest.mark.parametrize("name", ["Q8_0", "Q4_K", "BF16", "F16"])
def test_lazy_tensors_stay_lazy(ours, name):
    lazy, loads = gguf.LazyNumpyTensor, []
    source = lazy(meta=lazy.eager_to_meta(X), func=lambda: loads.append(1) or X)
    with ours() as module:
        stored = module.quantize(source, Type[name])
        expected = module.quantize(X, Type[name])
        assert (type(stored), stored.shape, stored.dtype) == (lazy, expected.shape, expected.dtype)
        restored = module.dequantize(stored, Type[name])
        assert (type(restored), restored.shape, loads) == (lazy, X.shape, [])
        assert_same(lazy.to_eager(restored), module.dequantize(expected, Type[name]))
        assert_same(lazy.to_eager(stored), expected)


def test_classes(ours):
    with ours() as module:
        q4_k = module.quants.Q4_K
        stored = module.quants.quantize(X, Type.Q4_K)
        assert (q4_k.qtype, q4_k.block_size, q4_k.type_size) == (Type.Q4_K, 256, 144)
        assert q4_k.can_quantize(X)
        assert_same(q4_k.quantize(X), stored)
        assert_same(q4_k.quantize_rows(X), stored)
        assert_same(q4_k.quantize_blocks(X.reshape(-1, 256)), stored.reshape(-1, 144))
        restored = q4_k.dequantize_blocks(stored.reshape(-1, 144))
    assert_same(restored.reshape(X.shape), gguf.dequantize(stored, Type.Q4_K))


def test_kernels_get_the_whole_tensor_at_once(ours, monkeypatch):
    shapes, real = [], nqk.quantize
    monkeypatch.setattr(nqk, "quantize", lambda x, name: shapes.append(x.shape) or real(x, name))
    with ours() as module:
        module.quantize(X, Type.Q8_0)
    assert shapes == [X.shape]


def test_public_names_are_the_hosts():
    assert all(hasattr(gguf.quants, name) and hasattr(drop_in, name) for name in drop_in.__all__)
    assert all(hasattr(gguf, name) for name in dir(drop_in) if not name.startswith("_"))
    assert (drop_in.QuantError, drop_in.GGUFWriter) == (gguf.QuantError, gguf.GGUFWriter)
    assert gguf.quants._type_traits[Type.Q8_0] is gguf.Q8_0
