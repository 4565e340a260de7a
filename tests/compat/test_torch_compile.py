"""`fake_quantize`, and nqk's calls under torch.compile."""

import dataclasses

import numpy as np
import pytest
import torch

import nqk
from nqk.compat import torch as ours
from tests.support.compare import assert_same
from tests.support.dlpack import Exported, OldExported

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")]

FORMATS = {
    "q4_k": {},
    "uint4:48": {},
    "int8": {},
    "int3": {"block": (2, -1), "symmetric": True, "importance": np.arange(256.0)},
    "nf4": {"block": "row"},
    "mxfp8": {},
    "fp4:16:fp8": {},
    "fp4": {"scale_dtype": "fp8", "global_scale": 100.1},
}


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager"} | options)


def assert_equal(actual, expected):
    if dataclasses.is_dataclass(expected):
        assert type(actual) is type(expected)
        assert_same(actual.numpy(), expected.numpy())
    elif isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_equal(*pair)
    elif isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.requires_grad) == (expected.dtype, expected.requires_grad)
        assert_same(nqk.cast(actual, "float64"), nqk.cast(expected, "float64"))
    else:
        assert actual == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("format", [*FORMATS, "fp16"])
def test_fake_quantize_rounds_and_passes_the_gradient(format, dtype):
    x, options = torch.randn(256, 4, dtype=dtype).T.requires_grad_(), FORMATS.get(format, {})
    y = ours.fake_quantize(x, format, **options)
    if format == "fp16":
        assert_equal(y.detach(), x.detach().half().to(dtype))
    else:
        assert_equal(y.detach(), ours.dequantize(ours.quantize(x, format, **options), dtype=dtype))
    y.mul_(2).backward(gradient := torch.randn_like(x))
    assert torch.equal(x.grad, 2 * gradient)


@pytest.mark.parametrize(
    ("x", "format", "options", "error", "cause"),
    [
        (torch.ones(2, 48), "q4_0", {}, ValueError, "multiple of 32"),
        (torch.ones(2, 32), "q4_0", {"block": 32}, ValueError, "leave out block"),
        (torch.ones(2), "bf16", {"block": 32}, ValueError, "has no scales"),
        (torch.ones(2), "bf16", {"importance": [1, 1]}, ValueError, "has no scales"),
        (torch.ones(2), "q4k", {}, ValueError, "nearest are q4_k"),
        (torch.ones(2).int(), "bf16", {}, TypeError, "not int32"),
        (np.ones(2), "int8", {}, TypeError, "must be a torch.Tensor"),
        (torch.tensor([0, torch.nan]), "int8", {}, nqk.QuantizationError, r"NaN at index \(1,\)"),
    ],
)
def test_fake_quantize_refuses(x, format, options, error, cause):
    with pytest.raises(error, match=cause):
        ours.fake_quantize(x, format, **options)


@pytest.mark.parametrize(("format", "options"), FORMATS.items(), ids=FORMATS)
def test_a_compiled_graph_has_the_eager_results(format, options):
    def calls(x):
        q = ours.quantize(x, format, **options)
        return q, q.shape, ours.dequantize(q), ours.fake_quantize(x, format, **options)

    graph = compiled(calls)
    for shape in (4, 256), (7, 256):  # The second makes the shape symbolic.
        x = torch.randn(shape, requires_grad=True)
        assert_equal(results := graph(x), calls(x))
        assert torch.equal(*torch.autograd.grad(results[-1], x, x), x)


def test_arguments_that_vary_between_calls():
    def calls(x, q, block, seed, out):
        ours.round(x, "stochastic", seed=seed, out=out)
        narrow = ours.cast(x, torch.float8_e5m2, rounding="stochastic", seed=seed)
        return narrow, ours.dequantize(q), ours.quantize(x, "uint4", block=block)

    graph = compiled(calls, dynamic=True)
    for columns, block, seed in (64, 32, 5), (20, 32, 6), (96, 48, 2**64 - 1):
        x = torch.randn(3, columns)
        q, outs = ours.quantize(x, "int8:row"), torch.zeros(2, 3, columns)
        assert_equal(
            graph(x, q, block, seed, out := outs[0].clone()), calls(x, q, block, seed, outs[1])
        )
        assert torch.equal(out, outs[1])


def test_another_format_compiles_another_graph():
    graph, x = compiled(ours.fake_quantize), torch.randn(2, 64)
    for format in "int2", "int8", "bf16":
        assert_equal(graph(x, format), ours.fake_quantize(x, format))


def test_calls_without_a_seed_stay_apart():
    graph = compiled(lambda x: [ours.round(x, "stochastic") + 0 * x for _ in range(2)])
    x = torch.full((256,), 0.5, requires_grad=True)
    assert len({y.detach().numpy().tobytes() for y in (*graph(x), *graph(x))}) == 4


def test_the_other_calls_run_between_graphs():
    def calls(layer):
        ours.round_weights(layer, "int4")
        q = ours.quantize(layer.weight, "int4:32")
        return q[1:], q.nbytes

    layer = torch.nn.Linear(64, 4)
    assert_equal(
        compiled(calls, fullgraph=False)(layer), (ours.quantize(layer.weight[1:], "int4:32"), 164)
    )


def test_opcheck():
    x, seed, ops = torch.randn(4, 256), torch.tensor(3), torch.ops.nqk
    q, rest = ours.quantize(x, "uint4:48"), (None, None)  # opcheck cannot take float8 inputs.
    fields = q.codes, q.scale, q.zero_point, q.format, q.block, *rest
    learned = x.T.clone().requires_grad_()
    for operator, arguments in [
        (ops.cast, (x.T, torch.bfloat16, "stochastic", False, seed)),
        (ops.round, (x, "half_away", None)),
        (ops.quantize, (x, "q4_k", None, False, None, *rest)),
        (ops.quantize, (x, "uint4", (-1, 48), False, torch.float32, *rest)),
        (ops.quantize, (x, "float4_e2m1fn", (1, 16), False, torch.float8_e4m3fn, *rest)),
        (ops.dequantize, (*fields, torch.float32)),
        (ops.dequantize_blocks, (ours.quantize(x, "q4_k").data, "q4_k", torch.float32)),
        (ops.fake_quantize, (learned, "uint4", (1, 2), False, torch.float32, *rest)),
    ]:
        torch.library.opcheck(operator, arguments)


@pytest.mark.parametrize("kind", [Exported, OldExported])
@pytest.mark.parametrize("name", ["bfloat16", *(n for n in nqk.FORMATS if n.startswith("float8"))])
def test_dlpack_gives_the_types_that_numpy_lacks(name, kind):
    x = (torch.rand(5, 7) + 0.1).to(getattr(torch, name)).T[1:]
    assert_same(nqk.cast(kind(x), "float32"), x.float().numpy())


def test_the_gradient_passes_in_forward_mode_and_under_torch_func():
    x, ones = torch.linspace(-1, 1, 64).reshape(2, 32), torch.ones(2, 32)
    values, tangent = torch.func.jvp(lambda x: ours.fake_quantize(x, "q4_0"), (x,), (2 * ones,))
    assert torch.equal(values, ours.fake_quantize(x, "q4_0")) and torch.equal(tangent, 2 * ones)
    assert torch.equal(torch.func.grad(lambda x: ours.fake_quantize(x, "q4_0").sum())(x), ones)


def test_importance_may_be_any_array():
    x, importance = torch.linspace(-1, 1, 64).reshape(2, 32) ** 3, np.arange(32.0)[::-1]
    expected = ours.dequantize(ours.quantize(x, "uint4", importance=importance))
    for array in (importance, nqk.cast(importance, "bfloat16")):
        assert torch.equal(ours.fake_quantize(x, "uint4", importance=array), expected)
