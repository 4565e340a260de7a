"""`--calibrate`, from a tiny model to a file that its real loader runs."""

import json
import sys

import numpy as np
import pytest
import torch

import nqk
from devtools.gguf_models import save_llama, weights
from nqk._calibration.hessians import Moments
from nqk._calibration.wiring import find_wiring
from nqk._containers.registry import open_model
from nqk._inference.model import StreamedModel, borrowed_torch
from nqk._inference.sampling import sample
from tests.calibration.support import SMALL, TEXT, compared, judged, save_checkpoint
from tests.cli.support import run_here, run_process
from tests.support.compare import threads

pytestmark = [pytest.mark.torch, pytest.mark.llama_cpp]

WRITERS = {
    "llama": {"self_attn.o_proj", "mlp.down_proj"},
    "qwen3": {"self_attn.o_proj", "mlp.down_proj"},
    "gpt2": {"attn.c_proj", "mlp.c_proj"},
    "gpt_neox": {"attention.dense", "mlp.dense_4h_to_h"},
    "gptj": {"attn.out_proj", "mlp.fc_out"},
    "opt": {"self_attn.out_proj", "fc2"},
    "gemma2": set(),  # A norm stands between each layer and the stream.
}


@pytest.fixture
def source(tmp_path):
    return save_llama(tmp_path / "model.gguf", layers=3)


def calibrated(source, name, format="Q4_0", **options):
    path = source.with_name(name)
    return path, nqk.quantize_file(source, path, format, **{"calibrate": TEXT} | SMALL | options)


@pytest.mark.parametrize("format", ["Q4_0", "Q4_K_M", "Q2_K_S"])
def test_llama_cpp_finds_less_error_than_plain_rounding_leaves(source, format):
    ours, result = calibrated(source, "ours.gguf", format)
    types = {t.name: t.format for t in result.tensors if t.quantized}
    plain = source.with_name("plain.gguf")
    nqk.quantize_file(source, plain, "Q4_0", tensor_types=types, output_tensor_type="q6_k")
    assert judged(source, ours)["kl_divergence"] < 0.7 * judged(source, plain)["kl_divergence"]
    ratios = [t.output_error / t.plain_output_error for t in result.tensors if t.quantized]
    assert min(ratios) > 0 and np.median(ratios) < 0.9 and max(ratios) < 1.3
    assert not list(source.parent.glob("*.calibration"))


def test_the_loss_of_float8_tensors_is_measured(tmp_path):
    small = {"blk.0.ffn_up.weight": weights((512, 256), np.float32) / 64}
    small["blk.0.ffn_down.weight"] = weights((256, 512), np.float32) * 64
    source = save_llama(tmp_path / "model.gguf", replaced=small, layers=1)
    ours, result = calibrated(source, "ours.gguf", "Q8_0", tensor_types={"ffn_up": "f8_e4m3"})
    theirs = judged(source, ours)["kl_divergence"]
    assert compared(source, ours).kl_divergence == pytest.approx(theirs, rel=0.1)
    assert theirs / 3 < result.kl_divergence < 3 * theirs  # It is of another text.


@pytest.mark.parametrize("model_type", WRITERS)
def test_checkpoints_of_several_families(tmp_path, model_type):
    auto = save_checkpoint(source := tmp_path / "model", model_type)
    model = StreamedModel(open_model(str(source)))
    with torch.no_grad(), model.loaded(model.outer):
        assert find_wiring(model, 64).residual_gains == dict.fromkeys(WRITERS[model_type], 1)

    ours, _ = calibrated(source, "ours", "int4")
    nqk.quantize_file(source, tmp_path / "plain", "int4")
    error = compared(source, ours).kl_divergence
    assert error < 0.8 * compared(source, tmp_path / "plain").kl_divergence

    tokens = torch.arange(2, 50)[None]
    for folder in (source, ours):
        model = StreamedModel(open_model(str(folder)))
        with torch.no_grad(), model.streaming():
            expected = auto.from_pretrained(folder).eval()(tokens).logits
            torch.testing.assert_close(model.network(tokens).logits, expected)


def test_later_layers_make_up_for_earlier_ones(source):
    """Only the refit can move an 8-bit layer by far more than 8-bit rounding does."""
    coarse = {"blk.0": "q2_k"}
    _, result = calibrated(source, "ours.gguf", "Q8_0", tensor_types=coarse)
    errors = {tensor.name: tensor.relative_error for tensor in result.tensors}
    assert errors["blk.1.ffn_down.weight"] > 0.02  # Rounding alone gives 0.005.


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_sampled_text_follows_the_models_probabilities(tmp_path, model_type):
    auto = save_checkpoint(tmp_path, model_type)
    model = StreamedModel(open_model(str(tmp_path)))
    seeds = [[5, number] for number in range(6)]
    with torch.no_grad(), model.streaming():
        tokens = sample(model, model.source.tokenizer(), seeds, 32, lambda _: None)
        logits = auto.from_pretrained(tmp_path).eval()(torch.from_numpy(tokens)).logits[:, :-1, 2:]
    assert tokens.min() >= 2
    totals = np.pad(logits.double().softmax(-1).cumsum(-1).numpy(), ((0, 0), (0, 0), (1, 0)))
    draws = 1 - np.stack([np.random.default_rng([5, n]).random(32)[1:] for n in range(6)])
    below, above = (np.take_along_axis(totals, tokens[:, 1:, None] - k, 2)[..., 0] for k in (2, 1))
    assert np.all((below - 1e-4 < draws) & (draws < above + 1e-4))


def test_own_text_is_seeded(source):
    first, again, other = (
        calibrated(source, f"{name}.gguf", calibrate=True, seed=seed)[0].read_bytes()
        for name, seed in (("first", None), ("again", 0), ("other", 1))
    )
    assert first == again != other


def test_saved_forms_of_a_text_give_the_same_file(source):
    saved = source.with_name("text.txt")
    saved.write_bytes(TEXT.read_text(encoding="utf-8").replace("\n", "\r\n").encode("utf-16"))
    ours = calibrated(source, "saved.gguf", calibrate=saved)[0]
    assert ours.read_bytes() == calibrated(source, "clean.gguf")[0].read_bytes()


def stop_at(share, stage="Calibrating"):
    def progress(name, done, total):
        if name == stage and done > share * total:
            raise KeyboardInterrupt

    return {"calibration_progress": progress}


def interrupted(source, name, format="Q4_0", **options):
    with pytest.raises(KeyboardInterrupt):
        calibrated(source, name, format, **options)
    assert not source.with_name(name).exists()
    (folder,) = source.parent.glob("*.calibration")
    return folder


@pytest.mark.parametrize("calibrate", [TEXT, True])
def test_resuming_gives_the_same_file(source, calibrate):
    interrupted(source, "resumed.gguf", calibrate=calibrate, **stop_at(0.8))
    seen = []
    options = {"calibrate": calibrate, "calibration_progress": lambda *step: seen.append(step)}
    path, result = calibrated(source, "resumed.gguf", **options)
    assert "Resumed after block 2 of 3." in result.notes
    stage, done, total = seen[0]
    assert (stage, done / total) == ("Calibrating (resumed)", 2 / 3)
    assert seen[-4:] == [(stage, total, total), *(("Checking the result", n, 2) for n in range(3))]
    whole, expected = calibrated(source, "whole.gguf", calibrate=calibrate)
    assert path.read_bytes() == whole.read_bytes()
    assert result.tensors == expected.tensors


@pytest.mark.parametrize("model_type", ["gpt2", "gptj"])
def test_resuming_a_checkpoint(tmp_path, model_type):
    save_checkpoint(source := tmp_path / "model", model_type, dtype=torch.bfloat16)
    interrupted(source, "resumed", "int4", **stop_at(0.6))
    path, result = calibrated(source, "resumed", "int4")
    assert "Resumed after block 1 of 2." in result.notes
    files = (
        folder / "model.safetensors" for folder in (path, calibrated(source, "whole", "int4")[0])
    )
    assert next(files).read_bytes() == next(files).read_bytes()


@pytest.mark.parametrize("which", [min, max])
def test_damaged_work_is_done_again(source, which):
    folder = interrupted(source, "resumed.gguf", **stop_at(0.34))
    tensors = (path for path in folder.glob("*.npz") if b"facts.npy" in path.read_bytes())
    finished = sorted(tensors, key=lambda path: path.stat().st_mtime_ns)[:8]
    victim = which(finished, key=lambda path: path.stat().st_size)
    content = bytearray(victim.read_bytes())
    content[len(content) // 2] ^= 1
    victim.write_bytes(content)
    path, result = calibrated(source, "resumed.gguf")
    assert not any("Resumed" in note for note in result.notes)
    assert path.read_bytes() == calibrated(source, "whole.gguf")[0].read_bytes()


@pytest.mark.parametrize("key", [b"gains.npy", b"rows blk."], ids=["feedback", "scales"])
def test_a_lost_result_of_the_backward_pass_is_found_again(source, key):
    folder = interrupted(source, "resumed.gguf", **stop_at(0.34))
    lost = [path for path in folder.glob("*.npz") if key in path.read_bytes()]
    assert lost
    for path in lost:
        path.unlink()
    path, _ = calibrated(source, "resumed.gguf")
    assert path.read_bytes() == calibrated(source, "whole.gguf")[0].read_bytes()


@pytest.mark.parametrize("change", [{"damp": 0.2}, {"samples": 15}, {"pure": True}, "source"])
def test_another_jobs_work_is_neither_used_nor_removed(source, change):
    folder = interrupted(source, "out.gguf", **stop_at(0.8))
    if change == "source":
        save_llama(source, layers=3, replaced={"blk.0.attn_q.weight": weights((256, 256), seed=99)})
    _, result = calibrated(source, "out.gguf", **({} if change == "source" else change))
    assert not any("Resumed" in note for note in result.notes)
    assert folder.is_dir()
    assert any(note.startswith(f"{folder} holds unfinished work") for note in result.notes)


def test_the_same_calibration_is_refused_while_it_runs(source):
    def again(stage, done, total):
        with pytest.raises(nqk.CheckpointError, match="the same calibration is running already"):
            calibrated(source, "out.gguf")

    path, _ = calibrated(
        source, "out.gguf", calibration_progress=lambda *step: step[1] == step[2] and again(*step)
    )
    assert path.read_bytes() == calibrated(source, "alone.gguf")[0].read_bytes()


def test_a_source_that_changes_during_a_calibration(source):
    other = save_llama(source.with_name("other.gguf"), layers=3)
    with pytest.raises(nqk.CheckpointError, match="was changed"):
        calibrated(
            source,
            "out.gguf",
            calibration_progress=lambda *_: other.exists() and other.replace(source),
        )


def test_ctrl_c_says_where_the_work_is(source):
    program = """if True:
        import signal, sys, nqk._cli, nqk._calibration.calibration as run
        save = run.finish_block
        run.finish_block = lambda *state: (save(*state), signal.raise_signal(signal.SIGINT))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.exit(nqk._cli.main())
    """
    arguments = source, source.with_name("out.gguf"), "--format=q4_0", "--calibrate", TEXT
    command = [sys.executable, "-c", program, "quantize"]
    outcome = run_process(*arguments, "--samples=2", "--context=16", command=command)
    (folder,) = source.parent.glob("*.calibration")
    assert outcome.status == 130
    assert outcome.err.endswith(f"the same command goes on from the work in {folder}\n")


def test_a_configs_switches_are_not_obeyed(tmp_path):
    save_checkpoint(source := tmp_path / "model", "llama")
    plain = calibrated(source, "plain", "int4", calibrate=True)[0] / "model.safetensors"
    switches = {"return_dict": False, "attn_implementation": "absent"}
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | switches))
    switched = calibrated(source, "switched", "int4", calibrate=True)[0] / "model.safetensors"
    assert switched.read_bytes() == plain.read_bytes()


@pytest.mark.parametrize("columns", [5, 192, 500])
def test_moments_are_the_whole_products(columns):
    values = torch.randint(-3, 4, (40, columns)).float()
    moments = Moments(columns, 3)
    for part in values.split(16):
        moments.add(part, part[:, :3])
    assert all(torch.equal(moments.hessian().round(), values.T @ values) for _ in range(2))
    assert torch.equal(moments.cross.round(), values.T @ values[:, :3])


def test_summary_gives_each_layer_and_raised_damping(source, capsys, monkeypatch):
    # So few tokens do worse than rounding, and the fit would be dropped.
    monkeypatch.setattr("nqk._calibration.calibration.divergences", lambda *_: (0.1, 0.2))
    options = "--format", "q4_0", "--calibrate", TEXT, "--samples", 1, "--context", 8
    outcome = run_here(
        capsys, "quantize", source, source.with_name("o.gguf"), *options, "--damp=1e-12"
    )
    assert outcome.status == 0, outcome.err
    rows = [line.split() for line in outcome.out.splitlines() if line.count("/") == 7]
    assert [row[0] for row in rows] == ["0", "1", "2"]
    assert "Damping was raised to 0.01 for blk.0.attn_q.weight." in outcome.out
    assert "8 tokens are few for layers with 512 inputs" in outcome.out


def test_a_layer_with_no_input_is_rounded_plainly(tmp_path):
    silent = {"blk.1.ffn_norm.weight": np.zeros(256, np.float32)}
    _, result = calibrated(save_llama(tmp_path / "model.gguf", replaced=silent), "out.gguf")
    assert "gave no input: blk.1.ffn_down.weight and 2 more." in " ".join(result.notes)


def test_torch_is_left_as_it_was(source):
    def state():
        return torch.get_num_threads(), torch.get_rng_state().tolist(), torch.is_grad_enabled()

    usual = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        before = state()
        with threads(1):
            calibrated(source, "out.gguf")
        assert state() == before
    finally:
        torch.set_num_threads(usual)


def test_torchs_lack_of_memory_is_a_memory_error():
    with pytest.raises(MemoryError, match="fewer samples"), borrowed_torch():
        torch.empty(1 << 60, dtype=torch.uint8)
    with pytest.raises(MemoryError), borrowed_torch():
        raise RuntimeError("DefaultCPUAllocator: not enough memory")  # as it says on Windows
