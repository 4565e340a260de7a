"""The drop-in beside coremltools itself, and inside it."""

import inspect
import warnings

import coremltools as ct
import numpy as np
import pytest
import torch
from coremltools.converters.mil import Builder
from coremltools.converters.mil.mil import types
from coremltools.optimize import _utils as host
from coremltools.optimize.torch import quantization

import nqk
from nqk.compat import coremltools as ours
from tests.support.cases import weights
from tests.support.compare import assert_same
from tests.support.host_cases import assert_all_same

pytestmark = [pytest.mark.torch, pytest.mark.patched_libraries]

each_float = pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
each_mode = pytest.mark.parametrize("mode", ["LINEAR", "LINEAR_SYMMETRIC"])
CODES = [(8, True), (8, False), (4, True), (4, False), (2, False), (3, False), (6, False)]
BLOCKS = [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 32], [4, 1, 1], [2, 3, 8], [1, -1, 16]]


def test_names_and_arguments():
    for name in ours.__all__:
        mine, theirs = (inspect.signature(getattr(module, name)) for module in (ours, host))
        assert [(p.name, p.kind, p.default) for p in mine.parameters.values()] == [
            (p.name, p.kind, p.default) for p in theirs.parameters.values()
        ]


@each_float
@each_mode
@pytest.mark.parametrize(("bits", "signed"), CODES)
def test_blocks_have_the_hosts_bits(dtype, mode, bits, signed):
    for seed, sizes in enumerate(BLOCKS):
        x = weights((12, 6, 64), dtype, seed) * [1, 0.05, 30][seed % 3]
        x[1], x[2], x[3] = abs(x[1]), -abs(x[2]), 0.3
        arguments = x, bits, signed, mode, np.int8, sizes
        expected = host.compute_qparams(*arguments)
        assert_all_same(ours.compute_qparams(*arguments), expected)
        restored = host.dequantize_by_scale_and_zp(*expected)
        assert_same(ours.dequantize_by_scale_and_zp(*expected), restored)


@each_float
@each_mode
@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize(("axes", "axis"), [((1, 2), 0), ((0, -1), -2), (None, None), (0, None)])
def test_axes_have_the_hosts_bits(dtype, mode, signed, axes, axis):
    x = weights((40, 7, 9), dtype).transpose(0, 2, 1)
    arguments = x, axes, types.int8 if signed else types.uint8, mode
    expected = host.quantize_weight_by_dtype(*arguments)
    assert_all_same(ours.quantize_weight_by_dtype(*arguments), expected)
    if axes != 0:
        restored = host.dequantize_by_scale_and_zp(*expected, axis)
        assert_same(ours.dequantize_by_scale_and_zp(*expected, axis), restored)
    arguments = x, axes, 4, signed, mode, types.np_int4_dtype if signed else np.uint8
    assert_all_same(ours.quantize_weight(*arguments), host.quantize_weight(*arguments))


@each_mode
@pytest.mark.parametrize(("bits", "signed"), CODES[:4])
def test_float16_differs_only_where_the_host_fails(mode, bits, signed):
    rng = np.random.default_rng(0)
    x = np.float16(rng.uniform(-1, 1, (20000, 8)) * 2 ** rng.uniform(-24, 15.99, (20000, 1)))
    arguments = x, bits, signed, mode, None, [1, 0]
    mine = ours.compute_qparams(*arguments)
    with np.errstate(all="ignore"):
        theirs = host.compute_qparams(*arguments)
        error = abs(host.dequantize_by_scale_and_zp(*theirs) - x.astype(float)).max(axis=1)
    differs = ((mine[0] != theirs[0]) | (mine[1] != theirs[1])).any(axis=1)
    reach = abs(x).max(axis=1)
    assert 100 < differs.sum() < len(x) / 2
    assert not differs[(reach > 1e-4) & (reach < 250)].any()
    our_error = abs(ours.dequantize_by_scale_and_zp(*mine) - x.astype(float)).max(axis=1)
    assert (our_error <= mine[1][:, 0].astype(float) + reach / 8).all()
    assert np.median(np.nan_to_num(error / reach.clip(6e-8), nan=1)[differs]) > 1 / 16


@pytest.mark.parametrize(
    ("weight", "bits", "mode", "sizes", "error"),
    [
        ([[1.0]], 8, "LINEAR", [0, 0], ValueError),
        (np.ones((2, 2), int), 8, "LINEAR", [0, 0], ValueError),
        (np.ones((2, 2)), 8, "LINEAR", [0], AssertionError),
        (np.ones((2, 2)), 8, "CUBIC", [0, 0], AssertionError),
        (np.ones((2, 2)), 5, "LINEAR", [0, 0], KeyError),
        (np.ones((2, 0)), 8, "LINEAR", [1, 0], ValueError),
    ],
)
def test_the_hosts_exceptions(weight, bits, mode, sizes, error):
    arguments = weight, bits, True, mode, np.int8, sizes
    with pytest.raises(error) as theirs:
        host.compute_qparams(*arguments)
    with nqk.patch("coremltools"), pytest.raises(error) as mine:
        host.compute_qparams(*arguments)
    assert mine.value.args == theirs.value.args


def test_blocks_that_do_not_divide_and_wide_codes():
    x = weights((4, 6), "float64")
    wide = [(x, bits, True, "LINEAR", None, [1, 0]) for bits in (16, 32)]
    expected = [host.compute_qparams(*arguments) for arguments in wide]
    with nqk.patch("coremltools"):
        assert host.compute_qparams(x, 8, True, "LINEAR", np.int8, [1, 4]) is None
        for arguments, theirs in zip(wide, expected, strict=True):
            assert_all_same(host.compute_qparams(*arguments), theirs)


def faulty_channels():
    weight = weights((8, 64), "float16")
    weight[:4] = 0
    weight[1, :2], weight[2, :3], weight[3, :2] = (1e-6, -1e-6), (-600, 600, 1), (4e4, -4e4)
    return weight


def stored_by_linear_quantize_weights(weight, mode, dtype):
    @Builder.program([Builder.TensorSpec((1, 64), types.fp16)], opset_version=ct.target.iOS18)
    def program(x):
        return Builder.linear(x=x, weight=weight)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = ct.convert(program, minimum_deployment_target=ct.target.iOS18, skip_model_load=True)
    optimize = ct.optimize.coreml
    config = optimize.OpLinearQuantizerConfig(mode=mode, dtype=dtype, weight_threshold=1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = optimize.linear_quantize_weights(model, optimize.OptimizationConfig(config))
    operations = model._mil_program.find_ops(op_type="constexpr_blockwise_shift_scale")
    (op,) = (op for op in operations if op.data.shape == weight.shape)
    numeric = [str(w.message) for w in caught if "encountered in" in str(w.message)]
    return (op.data.val, op.scale.val, None if op.offset is None else op.offset.val), numeric


@each_mode
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int4"])
def test_linear_quantize_weights_keeps_zero_tiny_and_huge_channels(mode, dtype):
    weight = faulty_channels()
    theirs, complaints = stored_by_linear_quantize_weights(weight, mode, dtype)
    assert complaints
    assert theirs[1][0] == 0
    with nqk.patch("coremltools"):
        (data, scale, offset), complaints = stored_by_linear_quantize_weights(weight, mode, dtype)
    assert not complaints
    assert ((scale > 0) & np.isfinite(scale)).all()
    assert not data[0].any()
    assert (offset is None) == (theirs[2] is None)
    if theirs[2] is not None:
        assert offset[0] == 0
    error = abs(host.dequantize_by_scale_and_zp(data, scale, offset) - weight.astype(float))
    assert (error[:4] <= 0.6 * scale[:4].astype(float)).all()
    assert error[1].max() < 1e-7
    assert_same(data[4:], theirs[0][4:])
    assert_same(scale[4:], theirs[1][4:])


def test_post_training_quantizer_keeps_a_pruned_channel():
    model = torch.nn.Sequential(torch.nn.Linear(64, 8))
    weight = faulty_channels().astype(np.float32)
    model[0].weight.data = torch.tensor(weight)
    config = quantization.PostTrainingQuantizerConfig.from_dict(
        {"global_config": {"weight_dtype": "int8", "granularity": "per_channel"}}
    )
    with nqk.patch("coremltools"):
        layer = quantization.PostTrainingQuantizer(model, config).compress()[0]
    scale = layer.state_dict()["_COREML_/weight/quantization_scale"].numpy()
    assert (scale > 0).all()
    assert (abs(layer.weight.detach().numpy() - weight) <= 0.51 * scale).all()
