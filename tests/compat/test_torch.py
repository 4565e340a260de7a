"""`nqk.compat.torch`."""

import copy
import importlib

import pytest
import torch
import transformers
from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts
from transformers.pytorch_utils import Conv1D

import nqk
from nqk.compat import torch as ours
from tests import test_public_api as public

pytestmark = pytest.mark.torch


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu], ids=str
)
def test_casts_are_torchs(dtype):
    x = torch.rand(5, 99) + 0.01
    assert torch.equal(ours.cast(x, dtype).view(torch.uint8), x.to(dtype).view(torch.uint8))
    assert torch.equal(ours.cast(x.to(dtype), "fp32"), x.to(dtype).float())


@pytest.mark.parametrize("format", ["int4:32:bf16", "mxfp8", "fp4:16:fp8", "nf4:64", "q8_0"])
def test_results_share_their_memory(format):
    q = ours.quantize(x := torch.randn(4, 64, dtype=torch.bfloat16, requires_grad=True), format)
    field = "data" if format == "q8_0" else "codes"
    assert getattr(q, field).data_ptr() == getattr(q.numpy(), field).ctypes.data
    assert (ours.dequantize(q).numpy() == nqk.dequantize(plain := nqk.quantize(x, format))).all()
    assert (q.shape, q.nbytes) == ((4, 64), plain.nbytes)


def test_autograd_notices_out():
    for write in (
        lambda t: nqk.round(t, out=t),
        lambda t: ours.cast(t + 1, "fp32", out=t.detach()),
    ):
        loss = ((saved := torch.randn(9)) * torch.ones(9, requires_grad=True)).sum()
        write(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with torch.inference_mode():
        assert nqk.round(x := torch.tensor([0.4]), out=x) == 0


def test_samples_give_less_error():
    original = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.Dropout(), Conv1D(8, 96))
    batches, errors = list(torch.randn(5, 100, 64).cumsum(-1)), []
    for samples in (None, batches[1:]):
        results = ours.round_weights(module := copy.deepcopy(original), "int3", samples)
        assert module.training
        assert torch.equal(module[2].weight.T, ours.dequantize(results["2.weight"]))
        errors.append((module.eval()(batches[0]) - original.eval()(batches[0])).norm())
        original.train()
    assert errors[1] < errors[0] / 2


def test_what_is_left_alone():
    parts = {name: torch.nn.Linear(32, 32) for name in ("head", "excluded", "used")}
    module = torch.nn.ModuleDict(
        parts | {"odd": torch.nn.Linear(33, 2), "table": torch.nn.Embedding(32, 32)}
    )
    module.head.weight = module.table.weight
    with pytest.warns(nqk.QuantizationWarning, match="left as they were.*odd.weight"):
        assert list(ours.round_weights(module, "q4_0", exclude="excluded")) == ["used.weight"]


def test_an_error_changes_nothing():
    module = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    module[1].weight.data[0, 0], before = 1e6, module[0].weight.clone()
    with pytest.raises(nqk.QuantizationError, match=r"1\.weight"):
        ours.round_weights(module, "fp16")
    assert torch.equal(module[0].weight, before)


@pytest.mark.filterwarnings("ignore:::(torch|transformers)")
def test_experts_are_rounded_and_a_computed_weight_is_named():
    experts = MixtralExperts(MixtralConfig(hidden_size=32, intermediate_size=32))
    for stack in experts.parameters():
        torch.nn.init.normal_(stack)
    normed = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(32, 32))
    with pytest.warns(nqk.QuantizationWarning, match=r"computed.*: 1\.weight"):
        results = ours.round_weights(torch.nn.ModuleList([experts, normed]), "int4")
    assert torch.equal(experts.down_proj.flatten(0, 1), ours.dequantize(results["0.down_proj"]))


@pytest.mark.filterwarnings("ignore:::(torch|transformers)")
@pytest.mark.parametrize(
    ("family", "kind", "name", "as_rows"),
    [
        ("gpt_oss", "GptOssExperts", "down_proj", lambda weight: weight.mT),
        ("llama4", "Llama4TextExperts", "gate_up_proj", lambda weight: weight.mT),
        ("dbrx", "DbrxExpertGLU", "w2", lambda weight: weight.view(2, 64, 32).mT),
        ("jetmoe", "JetMoeParallelExperts", "weight", lambda weight: weight),
    ],
)
def test_experts_blocks_run_along_their_inputs(family, kind, name, as_rows):
    config = transformers.PretrainedConfig(num_local_experts=2, moe_num_experts=2, hidden_size=32)
    config.update({"intermediate_size": 64, "ffn_hidden_size": 64})
    config.update({"hidden_act": "silu", "ffn_act_fn": {}, "swiglu_limit": 7, "swiglu_alpha": 1})
    code = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    experts = getattr(code, kind)(*((2, 32, 64) if family == "jetmoe" else [config]))
    for stack in experts.parameters():
        torch.nn.init.normal_(stack)
    rows = as_rows(experts.get_parameter(name))
    expected = ours.round_weights(linear(rows.flatten(0, 1).clone()), "int4")["weight"]
    ours.round_weights(experts, "int4")
    assert torch.equal(rows.flatten(0, 1), ours.dequantize(expected))


def test_recurrent_layers_are_rounded():
    results = ours.round_weights(layer := torch.nn.LSTM(32, 32), "int4")
    assert list(results) == ["weight_ih_l0", "weight_hh_l0"]
    assert torch.equal(layer.weight_hh_l0, ours.dequantize(results["weight_hh_l0"]))


@pytest.mark.parametrize(("width", "expected"), [(32, [6, 10]), (64, [6, 10, 10])])
def test_attentions_projections_see_their_inputs(monkeypatch, width, expected):
    attention = torch.nn.MultiheadAttention(32, 2, kdim=width, vdim=width)
    memory = torch.ones(5, 2, width)
    sample = {"value": memory, "key": memory, "query": torch.ones(3, 2, 32)}
    assert rows_seen(monkeypatch, attention, sample) == expected


SMALL = {"vocab_size": 50, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 32}
IS_REAL = torch.arange(8) < torch.tensor([[8], [3], [5], [1], [2], [8], [4], [6]])


def rows_seen(monkeypatch, model, sample):
    """How many rows of input each layer's Hessian gets, in the order of the calls."""
    seen = []
    monkeypatch.setattr(nqk.Hessian, "add", lambda _, rows: seen.append(rows[..., 0].numel()))
    with pytest.warns(nqk.QuantizationWarning, match="no sample was seen"):
        ours.round_weights(model, "int4", [sample])
    return seen


@pytest.mark.filterwarnings("ignore:::(torch|transformers)")
def test_padded_tokens_are_not_counted(monkeypatch):
    tokens, real = torch.randint(3, 50, (8, 8)), int(IS_REAL.sum())
    config = transformers.OPTConfig(ffn_dim=32, word_embed_proj_dim=32, **SMALL)
    assert rows_seen(monkeypatch, transformers.OPTModel(config), (tokens, IS_REAL)) == [real] * 6
    t5 = transformers.T5Model(
        transformers.T5Config(d_ff=32, d_kv=16, num_decoder_layers=1, **SMALL)
    )
    sample = {"input_ids": tokens, "attention_mask": IS_REAL.long(), "decoder_input_ids": tokens}
    # The encoder, the decoder's own attention and its query, the encoder's keys and values.
    expected = [real] * 6 + [64] * 5 + [real] * 2 + [64] * 3
    assert rows_seen(monkeypatch, t5, sample) == expected


def test_what_is_padded_changes_no_weight():
    layer, x, found = torch.nn.TransformerEncoderLayer(32, 2, 32), torch.randn(8, 8, 32), []
    for fill in (0, 9):
        padded = x.where(IS_REAL.T[..., None], fill)
        sample = {"src": padded, "src_key_padding_mask": ~IS_REAL}
        with pytest.warns(nqk.QuantizationWarning, match="without GPTQ.*self_attn"):
            ours.round_weights(module := copy.deepcopy(layer), "int4", [sample])
        found.append(module.state_dict())
    torch.testing.assert_close(*found, rtol=0, atol=0)


def linear(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight = torch.nn.Parameter(weight)
    return layer


def test_layers_that_share_memory():
    whole, halves, crossed, table = (before := torch.randn(4, 64, 64)).clone()
    views = whole[:32], whole, whole.T, halves[:, :32], halves[:, 32:], crossed[:40], crossed[24:]
    module = torch.nn.ModuleList(map(linear, (*views, table[8:])))
    module.append(torch.nn.Embedding.from_pretrained(table))
    with pytest.warns(nqk.QuantizationWarning) as caught:
        results = ours.round_weights(module, "int4")
    assert list(results) == ["1.weight", "3.weight", "4.weight"]
    for name, result in results.items():
        assert torch.equal(module.get_parameter(name), ours.dequantize(result))
    assert torch.equal(torch.stack([crossed, table]), before[2:])
    named = [str(warning.message).partition(": ")[2].partition(";")[0] for warning in caught]
    assert named == ["7.weight, 5.weight, 6.weight", "0.weight, 2.weight"]


def test_large_parameters_outside_linear_layers_are_named():
    module = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Conv1d(32, 32, 3))
    module.mixer, module.small = (torch.nn.Parameter(torch.ones(n, n)) for n in (64, 2))
    with pytest.warns(nqk.QuantizationWarning, match=r"unknown layout: mixer, 1\.weight; to leave"):
        ours.round_weights(module, "int4")
    assert list(ours.round_weights(module, "int4", exclude=["mixer", "1"])) == ["0.weight"]


def test_a_result_of_tensors_is_packed_and_saved(tmp_path):
    nqk.save(tmp_path / "saved", {"q": (q := ours.quantize(torch.randn(8, 32), "int4:32"))})
    packed = (nqk.pack(one, "matmul_nbits")["B"] for one in (q, nqk.load(tmp_path / "saved")["q"]))
    assert (next(packed) == next(packed)).all()


def test_public_names_and_signatures():
    pinned = [line for line in public.PINNED if line.startswith(public.NEED_TORCH)]
    public.assert_pinned(list(public.python_lines(with_torch=True)), pinned)
