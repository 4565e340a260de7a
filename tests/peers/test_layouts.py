"""`nqk.pack`, MX and NVFP4, held to the programs that read and write them."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file

import nqk
from devtools.gguf_models import weights
from nqk._api.arrays import as_tensor
from nqk._containers.registry import open_model
from nqk._inference.model import StreamedModel
from nqk.compat import torch as ours
from tests.support.tiny_models import outputs, save_tiny

pytestmark = [
    pytest.mark.torch,
    pytest.mark.overlays,
    pytest.mark.filterwarnings("ignore:::(torch|transformers|compressed_tensors)"),
]

READERS = Path(sys.prefix, "overlays", "readers")
W = weights((64, 256), "float32")


@pytest.fixture(autouse=True)
def _uncompiled():
    with torch.compiler.set_stance("force_eager"):
        yield


def tensors(q, layout):
    return {name: as_tensor(array, torch) for name, array in nqk.pack(q, layout).items()}


@pytest.mark.parametrize(
    ("format", "layout", "preset"),
    [
        ("uint4:128", "pack-quantized", "W4A16_ASYM"),
        ("int4:128:symmetric", "pack-quantized", "W4A16"),
        ("fp8:row", "float-quantized", "FP8_DYNAMIC"),
        ("mxfp8", "mxfp8-quantized", "MXFP8A16"),
        ("fp4:e8m0", "mxfp4-pack-quantized", "MXFP4A16"),
        ("fp4:fp8", "nvfp4-pack-quantized", "NVFP4A16"),
    ],
)
def test_compressed_tensors_reads_it(format, layout, preset):
    q, scheme = nqk.quantize(W, format), preset_name_to_scheme(preset, ["Linear"])
    reader = BaseCompressor.get_value_from_registry(layout)
    found = reader.decompress(tensors(q, "compressed-tensors"), scheme)["weight"]
    assert torch.equal(found, ours.dequantize(q, dtype=found.dtype))


def test_nvfp4_is_what_compressed_tensors_writes():
    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
    for size in (1, 0.37, 55):
        groups = (x := torch.from_numpy(W) * size).reshape(64, -1, 16)
        second = generate_gparam(x.min(), x.max())
        scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, second)
        given = {"weight": x, "weight_scale": scale, "weight_global_scale": second}
        theirs = BaseCompressor.get_value_from_registry("nvfp4-pack-quantized").compress(
            given, scheme
        )
        for name, found in tensors(nqk.quantize(x, "fp4:fp8"), "compressed-tensors").items():
            assert torch.equal(found.view(torch.uint8), theirs[name].view(torch.uint8)), name


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["fp8", "float8_e5m2", "fp6", "float6_e3m2fn", "fp4"])
def test_mx_is_torchaos(format, monkeypatch):
    monkeypatch.syspath_prepend(READERS)
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    q = nqk.quantize(
        x := torch.from_numpy(W) * 2.0 ** torch.arange(-32, 32)[:, None], f"{format}:e8m0"
    )
    names = {"fp6": "fp6_e2m3", "float6_e3m2fn": "fp6_e3m2", "fp4": torch.float4_e2m1fn_x2}
    scale, codes = to_mx(x, names.get(format) or getattr(torch, q.format), 32)
    expected = nqk.pack_bits(q.codes, 4) if format == "fp4" else q.codes
    assert scale.view(torch.uint8).numpy().tobytes() == q.scale.tobytes()
    assert codes.view(torch.uint8).numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize("format", ["int2:32:symmetric", "uint3:64", "int4:32", "uint8:row"])
def test_autogptq_reads_it(format):
    layer = runpy.run_path(READERS / "auto_gptq/nn_modules/qlinear/qlinear_cuda.py")["QuantLinear"]
    q = nqk.gptq(W, W.T @ W, format, act_order=True).tensor
    reader = layer(
        nqk.FORMATS[q.format].bits, q.block[1], 256, 64, False, weight_dtype=torch.float32
    )
    reader.load_state_dict(tensors(q, "gptq"))
    assert torch.equal(reader(torch.eye(256)).T, ours.dequantize(q))


def test_what_a_layout_cannot_hold():
    positive = nqk.quantize(abs(W), "uint4:32")
    assert not nqk.pack(positive, "gptq_v2")["qzeros"].any()
    for q, layout, cause in [
        (positive, "gptq", "use gptq_v2"),
        (nqk.quantize(W, "nf4:64"), "compressed-tensors", "not nf4"),
        (nqk.quantize(W, "int4:48"), "matmul_nbits", "not 48"),
        (nqk.gptq(W, W.T @ W, "int4:32", act_order=True), "matmul_nbits", "static_groups"),
    ]:
        with pytest.raises(ValueError, match=cause):
            nqk.pack(q, layout)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp6", "mxfp4", "nvfp4"])
@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [("llama", torch.bfloat16), ("llama", torch.float32), ("gpt2", torch.float16)],
    ids=str,
)
def test_transformers_runs_a_checkpoint(tmp_path, monkeypatch, format, model_type, dtype):
    monkeypatch.setattr("nqk._model.tensors.SLAB_WEIGHTS", 2000)
    auto = save_tiny(source := tmp_path / "source", model_type, dtype)
    nqk.quantize_file(source, out := tmp_path / "out", format)
    streamed, tokens = StreamedModel(open_model(str(out))), torch.arange(2, 14)[None]
    with torch.no_grad(), streamed.streaming():
        expected = streamed.network(tokens).logits
    assert (outputs(auto, out).float() - expected).norm() < 0.01 * expected.norm()
    assert 0 < (outputs(auto, source).float() - expected).norm() < 0.3 * expected.norm()
    if (format, model_type) == ("nvfp4", "llama"):
        stored = load_file(out / "model.safetensors")
        names = (f"model.layers.0.self_attn.{x}_proj.weight_global_scale" for x in "qkv")
        assert len({stored[name].item() for name in names}) == 1
