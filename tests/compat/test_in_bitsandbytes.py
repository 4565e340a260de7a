"""The drop-in and the patch give bitsandbytes' own bytes."""

import bitsandbytes as bnb
import pytest
import torch
import transformers
from bitsandbytes import functional as host

import nqk
from nqk.compat import bitsandbytes as ours
from nqk.compat._bitsandbytes import blocks
from tests.support.tiny_models import outputs, save_tiny

pytestmark = [
    pytest.mark.torch,
    pytest.mark.patched_libraries,
    pytest.mark.filterwarnings("ignore:::(torch|transformers|bitsandbytes|accelerate)"),
]


@pytest.fixture(autouse=True)
def _uncompiled():
    """The host would have torch compile C++ for each odd shape."""
    with torch.compiler.set_stance("force_eager"):
        yield


def weights(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def assert_same_bits(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert torch.equal(*(t.contiguous().flatten().view(torch.uint8) for t in (found, expected)))


def restored_by_host(packed, state):
    """FP4's code 8 goes in as code 0, since the host's sign for that zero depends on the CPU."""
    if state.quant_type == "fp4":
        high, low = (packed.view(torch.uint8) >> shift & 15 for shift in (4, 0))
        packed = (high * (high != 8) << 4 | low * (low != 8)).view(packed.dtype)
    return host.dequantize_4bit(packed, state)


@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((300, 512), {}),
        ((300, 512), {"compress_statistics": True, "quant_storage": torch.bfloat16}),
        ((7, 3, 75), {"blocksize": 32}),
        ((2, 4096), {"blocksize": 4096}),
    ],
)
def test_bytes_and_state(quant_type, dtype, shape, options):
    (x := weights(*shape, dtype=dtype))[1] = 0
    packed, state = ours.quantize_4bit(x, quant_type=quant_type, **options)
    theirs, their_state = host.quantize_4bit(x, quant_type=quant_type, **options)
    assert_same_bits(packed, theirs)
    torch.testing.assert_close(state.as_dict(True), their_state.as_dict(True), rtol=0, atol=0)
    assert_same_bits(ours.dequantize_4bit(theirs, their_state), restored_by_host(packed, state))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("shape", [(96, 128), (32, 2048)])
def test_weights_that_the_host_has_repacked(shape, nested):
    x = weights(*shape) * torch.linspace(0.1, 2, shape[1])
    packed, state = host.quantize_4bit(x, quant_type="nf4", compress_statistics=nested)
    expected = host.dequantize_4bit(packed, state)
    packed, state = host._convert_weight_packed_for_cpu(packed, state)
    found = [ours.dequantize_4bit(packed, state), ours.dequantize_4bit(packed.t(), state).t()]
    found.append(ours.dequantize_4bit(*host._convert_weight_packed_for_cpu_inverse(packed, state)))
    for values in found:  # The repack rounds the scales to bfloat16.
        assert (values - expected).norm() < 0.01 * expected.norm()


def test_nqks_own_nf4_has_the_hosts_codes():
    q = nqk.quantize(x := weights(300, 512), "nf4", block=64)
    packed, state = host.quantize_4bit(x, quant_type="nf4")
    assert (q.codes.ravel()[::2] * 16 + q.codes.ravel()[1::2] == packed.numpy().ravel()).all()
    assert_same_bits(torch.from_numpy(nqk.dequantize(q)), host.dequantize_4bit(packed, state))


def test_buffers_and_errors():
    packed, peaks, out = torch.empty(64, 1, dtype=torch.uint8), torch.empty(2), torch.empty(2, 64)
    x = weights(2, 64)
    assert ours.quantize_4bit(x, peaks, packed)[0] is packed
    assert ours.dequantize_4bit(packed, absmax=peaks, out=out) is out
    assert_same_bits(out, restored_by_host(*host.quantize_4bit(x)))
    with pytest.raises(ValueError, match="invalid blocksize 48"):
        ours.quantize_4bit(x, blocksize=48)
    with pytest.raises(ValueError, match="too few"):
        ours.dequantize_4bit(packed[:9], absmax=peaks, out=out)


@pytest.fixture
def calls(monkeypatch):
    seen = []
    for name in ("quantize", "dequantize"):
        function = getattr(blocks, name)
        monkeypatch.setattr(blocks, name, lambda *a, f=function, n=name: seen.append(n) or f(*a))
    return seen


def test_a_patched_layer_trains_alike(calls):
    def run():
        torch.manual_seed(0)
        layer, x = bnb.nn.Linear4bit(100, 50, quant_type="nf4").to("cpu"), weights(3, 100)
        with torch.no_grad():
            inferred = layer(x)
        layer(x.requires_grad_()).sum().backward()
        return inferred, x.grad

    expected = run()
    with nqk.patch("bitsandbytes"):
        torch.testing.assert_close(run(), expected, rtol=0, atol=0)
    assert calls == ["quantize", "dequantize", "dequantize"]


def test_load_in_4bit(tmp_path, calls):
    # With AVX512-BF16, bitsandbytes needs rows of whole blocks.
    auto = save_tiny(tmp_path, "llama", intermediate_size=128)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    expected = outputs(auto, tmp_path, quantization_config=config)
    with nqk.patch("bitsandbytes"):
        assert torch.equal(outputs(auto, tmp_path, quantization_config=config), expected)
    assert calls.count("quantize") == 14


def test_another_version_stops_a_bare_patch(monkeypatch):
    monkeypatch.setattr("nqk.compat._patching.LIBRARY_NAMES", ("gguf", "bitsandbytes"))
    monkeypatch.setattr(host, "quantize_4bit", lambda A: A)
    with pytest.raises(ImportError, match="cannot patch the bitsandbytes"):
        nqk.patch()
    with nqk.patch("gguf") as patch:
        assert repr(patch) == "<nqk.patch of gguf.quants>"
