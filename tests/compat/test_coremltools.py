"""coremltools' convention against its C twin, and the adapter over a stand-in for the host."""

import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import nqk
from nqk.compat import coremltools as adapter
from nqk.compat._coremltools import quantizers as coreml
from tests.reference import hosts
from tests.support.cases import boundary_blocks, weights
from tests.support.host_cases import assert_twins

# Each mix of a float type and a code type compiles its own kernels.
KINDS = [
    ("float16", True, False),
    ("float16", False, False),
    ("float32", True, False),
    ("float64", False, True),
    *(
        pytest.param(*kind, marks=pytest.mark.slow)
        for kind in [
            ("float16", True, True),
            ("float16", False, True),
            ("float32", False, False),
            ("float32", True, True),
            ("float64", True, False),
        ]
    ),
]
each_kind = pytest.mark.parametrize(("dtype", "signed", "float_codes"), KINDS)


def assert_parity(*arguments, **options):
    functions = coreml.quantize, hosts.coreml_quantize
    assert_twins(*(partial(function, *arguments, **options) for function in functions))


def finite_edges(dtype):
    rows = boundary_blocks(dtype, 19)
    return rows[np.isfinite(rows).all(axis=1)]


@each_kind
@pytest.mark.parametrize("symmetric", [False, True])
def test_parity_on_edges(dtype, signed, float_codes, symmetric):
    for bits in (1, 2, 3, 4, 6, 8)[symmetric or signed :]:  # the host has no int1
        grid = bits, signed, symmetric
        assert_parity(finite_edges(dtype), (1, 19), *grid, float_codes=float_codes)


@each_kind
def test_parity_for_blocks_on_any_axis(dtype, signed, float_codes):
    x = weights((6, 10, 96), dtype)
    for i, block in enumerate([(1, 1, 32), (1, 10, 96), (6, 10, 1), (3, 5, 12), (6, 2, 96)]):
        assert_parity(x, block, 8, signed, i % 2 == 0, float_codes=float_codes)
    assert_parity(x[0, 0, :1].reshape(()), (), 4, signed, False, float_codes=float_codes)


@pytest.mark.parametrize("block", [(1, 32), (600, 1), (600, 1024)])
def test_parity_across_threads(block):
    assert_parity(weights((600, 1024), "float16"), block, 4, True, False, float_codes=False)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_parity_at_16_bits(dtype):
    assert_parity(finite_edges(dtype), (1, 19), 16, True, False, float_codes=False)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_dequantize_parity(dtype):
    codes = np.random.default_rng(0).integers(-128, 128, (600, 1020), np.int8)
    scale = weights((600, 2), dtype)
    scale[:2] = [[np.finfo(dtype).smallest_subnormal], [np.finfo(dtype).max / 200]]
    for zero_point in (None, codes[:1, :1], codes[:4, :3]):
        given = codes, scale, zero_point
        assert_twins(
            lambda given=given: (coreml.dequantize(*given),),
            lambda given=given: (hosts.coreml_dequantize(*given),),
        )


@each_kind
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_every_finite_block_comes_back(dtype, signed, float_codes, symmetric, bits):
    x = finite_edges(dtype)
    parts = coreml.quantize(x, (1, 19), bits, signed, symmetric, float_codes=float_codes)
    scale, restored = parts[1].astype(np.float64), coreml.dequantize(*parts).astype(np.float64)
    assert (scale > 0).all()
    assert np.isfinite(scale).all()
    # The host's nearest subnormal scale may cut up to a sixteenth off the range. For float64,
    # that is also how coarse the host's float32 results get.
    is_coarse = scale < np.finfo("float32" if dtype == "float64" else dtype).tiny
    reach = abs(x).max(axis=1, keepdims=True).astype(np.float64)
    allowed = scale + np.where(is_coarse, reach / 8 + (dtype == "float64") * 2.0**-149, 0)
    assert (abs(restored - x) <= allowed).all()


@pytest.fixture
def host(monkeypatch):
    """The little that the adapter asks of coremltools."""

    def builtin(bits, signed):
        return SimpleNamespace(get_bitwidth=lambda: bits, is_unsigned=lambda: not signed)

    def nptype(dtype):
        return np.dtype("u1" if dtype.is_unsigned() else "i1", metadata={"true_dtype": dtype})

    module = SimpleNamespace(
        types=SimpleNamespace(
            get_nbits_int_builtin_type=builtin, is_int=lambda _: True, nptype_from_builtin=nptype
        ),
        promote_rank_to_same_as_data=lambda parameters, data, axis: parameters,
        compute_qparams_by_dtype=lambda *_: "the host's",
        dequantize_by_scale_and_zp=lambda *_: "the host's",
    )
    monkeypatch.setitem(sys.modules, "coremltools", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "coremltools.optimize._utils", module)
    return module


def test_blocks_and_metadata(host):
    x = np.float16([[0, 0, -8, 7], [0, 15, 0, 30]])
    codes, scale, zero_point = adapter.compute_qparams(x, 4, True, "LINEAR", None, [1, 2])
    assert codes.tolist() == [[0, 0, -8, 7], [-8, 7, -8, 7]]
    assert (scale.tolist(), zero_point.tolist()) == ([[1, 1], [1, 2]], [[0, 0], [-8, -8]])
    assert codes.dtype.metadata["true_dtype"].get_bitwidth() == 4
    assert zero_point.dtype.metadata == codes.dtype.metadata
    assert (adapter.dequantize_by_scale_and_zp(codes, scale, zero_point) == x).all()


def test_axes_and_squeezing(host):
    x = np.float64([[[-127, 3.5]], [[254, 2]]])
    codes, scale, zero_point = adapter.quantize_weight(
        x, (1, -1), 8, False, "LINEAR_SYMMETRIC", "B"
    )
    assert codes.tolist() == [[[0, 131]], [[254, 128]]]
    assert (scale.tolist(), zero_point.tolist(), zero_point.dtype) == ([1, 2], [127, 127], np.uint8)


def test_what_the_kernels_do_not_serve_goes_to_the_host(host):
    x = np.ones((4, 6), np.float32)
    for weight, bits, sizes in [(x, 8, [1, 4]), (x, 8, [1]), (x, 32, [1, 0]), (x > 0, 8, [1, 0])]:
        assert adapter.compute_qparams(weight, bits, True, "LINEAR", None, sizes) == "the host's"
    assert adapter.dequantize_by_scale_and_zp(x, x[:3], None) == "the host's"


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_weight_that_is_not_finite_is_named(host, bad):
    x = np.zeros((4, 6), np.float32)
    x[2, 3] = bad
    with pytest.raises(nqk.QuantizationError, match=r"at index \(2, 3\)"):
        adapter.compute_qparams(x, 8, True, "LINEAR", None, [1, 0])


def test_one_symmetric_bit_is_refused(host):
    with pytest.raises(ValueError, match="single code"):
        adapter.compute_qparams(np.ones(2), 1, False, "LINEAR_SYMMETRIC", None, [0])
