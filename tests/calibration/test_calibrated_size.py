"""`--size` with `--calibrate`, the gradients behind it, and experts."""

import numpy as np
import pytest
import torch

import nqk
from devtools.gguf_models import llama_shapes, save_llama, weights
from devtools.llama_cpp import run
from nqk._calibration.calibration import Calibration
from nqk._calibration.hessians import LayerInput, Moments
from nqk._calibration.settings import Settings
from nqk._containers.gguf.model import GgufModel
from nqk._model.plan import Step
from nqk._model.request import Request
from nqk._storage import Storage
from tests.calibration.support import SMALL, TEXT, compared, judged, save_checkpoint
from tests.calibration.test_calibration import stop_at
from tests.cli.support import run_here

pytestmark = [pytest.mark.torch, pytest.mark.llama_cpp]

SIZED = {"calibrate": TEXT, "bits": 4.6, "types": "q2_k,q4_k,q6_k", **SMALL}


@pytest.fixture
def source(tmp_path):
    """Its second block writes so little that none of its tensors matters."""
    quiet = {
        name: weights(shape, np.float32) / 100
        for name, shape in llama_shapes().items()
        if name in ("blk.1.attn_output.weight", "blk.1.ffn_down.weight")
    }
    return save_llama(tmp_path / "model.gguf", replaced=quiet)


def test_bits_go_where_they_matter(source, tmp_path):
    result = nqk.quantize_file(source, ours := tmp_path / "ours.gguf", **SIZED)
    formats = {t.name: t.format for t in result.tensors if t.quantized}
    assert {formats[f"blk.1.ffn_{way}.weight"] for way in ("up", "gate", "down")} == {"q2_k"}
    in_first_block = {format for name, format in formats.items() if name.startswith("blk.0.")}
    assert in_first_block == {"q4_k", "q6_k"}
    nqk.quantize_file(source, preset := tmp_path / "preset.gguf", "Q4_K_S", calibrate=TEXT, **SMALL)
    assert ours.stat().st_size < preset.stat().st_size
    assert judged(source, ours)["kl_divergence"] < 0.6 * judged(source, preset)["kl_divergence"]


@pytest.mark.parametrize(
    ("sizes", "name"),
    [
        ({}, "blk.0.attn_k.weight"),
        ({}, "output.weight"),
        ({"tied": True}, "token_embd.weight"),
        ({"experts": 4}, "blk.1.ffn_up_exps.weight"),
    ],
)
def test_sensitivity_predicts_the_divergence(tmp_path, monkeypatch, sizes, name):
    monkeypatch.setattr("nqk._calibration.fisher.surviving_shares", lambda *_: torch.ones(2, 1))
    source, shapes = save_llama(tmp_path / "model.gguf", np.float32, **sizes), llama_shapes(**sizes)
    model, settings = GgufModel(source), Settings(calibrate=TEXT, damp=0.1, **SMALL)
    candidates = [[Step(tensor, Storage(nqk.FORMATS["q4_0"]))] for tensor in model.tensors]
    request = Request(source=str(source), destination=str(tmp_path / "out"))
    with (calibration := Calibration(model, candidates, request, settings)).store.held():
        rows, columns = calibration.backward_pass().layers[name]
    noise = weights(shapes[name], np.float32, seed=99) / 30
    noisy = {name: weights(shapes[name], np.float32, list(shapes).index(name)) + noise}
    other = save_llama(tmp_path / "noisy.gguf", np.float32, noisy, **sizes)
    predicted = np.einsum("ei,ej,eij", rows, columns, noise.reshape(*rows.shape, -1) ** 2)
    # Each token is counted alone, which understates an error that many tokens read.
    assert 0.6 < compared(source, other).kl_divergence / predicted < 2.4


@pytest.mark.parametrize("stage", ["Measuring sensitivity", "Calibrating"])
def test_a_size_resumes(source, tmp_path, stage):
    with pytest.raises(KeyboardInterrupt):
        nqk.quantize_file(source, tmp_path / "resumed.gguf", **SIZED, **stop_at(0.7, stage))
    stages = set()
    progress = {"calibration_progress": lambda stage, *_: stages.add(stage)}
    nqk.quantize_file(source, resumed := tmp_path / "resumed.gguf", **SIZED, **progress)
    assert ("Measuring sensitivity" in stages) == (stage == "Measuring sensitivity")
    nqk.quantize_file(source, whole := tmp_path / "whole.gguf", **SIZED)
    assert resumed.read_bytes() == whole.read_bytes()


def test_llama_quantize_follows_a_saved_plan(source, tmp_path, capsys):
    plan, theirs = tmp_path / "plan.txt", tmp_path / "theirs.gguf"
    options = "--bits=9", "--types=q2_k,q6_k,bf16", "--save-plan", plan, "--json", "--dry-run"
    ours = run_here(capsys, "quantize", source, tmp_path / "o.gguf", *options).json()["tensors"]
    run("llama-quantize", "--tensor-type-file", plan, source, theirs, "Q8_0", 1)
    assert [t.type.name for t in GgufModel(theirs).tensors] == [t["format"] for t in ours]
    assert "bf16" in plan.read_text()


def test_experts_are_fitted_and_the_rare_ones_named(tmp_path):
    source = save_llama(tmp_path / "model.gguf", experts=4, hidden=256, tied=True)
    result = nqk.quantize_file(
        source, ours := tmp_path / "ours.gguf", "Q4_0", calibrate=TEXT, **SMALL
    )
    assert all(t.output_error < t.plain_output_error for t in result.tensors if t.quantized)
    assert any("lean on those of their layer: expert" in note for note in result.notes)
    but_experts = tmp_path / "but-experts.gguf"
    nqk.quantize_file(
        source, half := tmp_path / "half.gguf", "Q4_0", calibrate=TEXT, exclude="*exps*", **SMALL
    )
    nqk.quantize_file(half, but_experts, "Q4_0", allow_requantize=True)
    assert (
        judged(source, ours)["kl_divergence"] < 0.9 * judged(source, but_experts)["kl_divergence"]
    )


def test_a_checkpoints_experts_are_fitted(tmp_path):
    save_checkpoint(source := tmp_path / "model", "mixtral")
    nqk.quantize_file(source, tmp_path / "plain", "int4", symmetric=True)
    result = nqk.quantize_file(
        source, tmp_path / "ours", "int4", symmetric=True, calibrate=TEXT, **SMALL
    )
    assert all(t.output_error for t in result.tensors if t.quantized)
    ours, plain = (compared(source, tmp_path / name).kl_divergence for name in ("ours", "plain"))
    assert ours < 0.8 * plain


@pytest.mark.parametrize("is_real", [False, True])
def test_held_out_tokens_tell_a_real_pattern_from_chance(is_real):
    random = torch.Generator().manual_seed(0)
    inputs, noise, moments = *torch.randn(2, 400, 128, generator=random), Moments(128, 128)
    if is_real:
        inputs = inputs[:, :16] @ noise[:16] + inputs / 20
    for rows, is_held_out in ((slice(300), False), (slice(300, None), True)):
        moments.add(inputs[rows], (inputs if is_real else noise)[rows], is_held_out=is_held_out)
    read = LayerInput(moments, None)
    share = read.refitted(torch.eye(128), run=1)[1]
    assert (read.damp < 0.1 and share > 0.9) if is_real else (read.damp > 1 and share < 0.3)


def test_a_dry_run_leaves_no_folder(tmp_path):
    source, out = save_llama(tmp_path / "model.gguf"), tmp_path / "new" / "newer" / "out.gguf"
    result = nqk.quantize_file(source, out, bits=6, calibrate=TEXT, dry_run=True, **SMALL)
    assert any("measured effect" in note for note in result.notes)
    assert list(tmp_path.iterdir()) == [source]
