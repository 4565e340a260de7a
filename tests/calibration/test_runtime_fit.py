"""What llama.cpp's rounding of activations changes, and what a calibration says of its result."""

import re
from pathlib import Path

import numpy as np
import pytest

import nqk
from devtools.gguf_models import llama_shapes, save, save_llama, weights
from devtools.llama_cpp import last_output
from nqk._calibration import gptq
from nqk._containers.gguf.model import GgufModel
from tests.calibration.support import HELD_OUT, SMALL, TEXT, judged

pytestmark = [pytest.mark.torch, pytest.mark.llama_cpp]

OPTIONS = {"calibrate": TEXT, **SMALL}


def with_outlier(path, norm, readers, **sizes):
    """One channel of the norm's output is 100 times the others, and its readers make up for it."""
    shapes, gain = llama_shapes(**sizes), np.ones(256, np.float32)
    gain[7] = 100
    replaced = {n: weights(shapes[n], np.float32, 50 + k) / gain for k, n in enumerate(readers)}
    return save_llama(path, np.float32, replaced | {norm: gain}, **sizes)


def floats(path, name):
    (tensor,) = (tensor for tensor in GgufModel(path).tensors if tensor.name == name)
    tensor.read_floats(values := np.empty(tensor.shape, np.float32))
    return values


@pytest.mark.parametrize(
    ("norm", "readers"),
    [
        ("blk.0.ffn_norm.weight", ["blk.0.ffn_gate.weight", "blk.0.ffn_up.weight"]),
        ("output_norm.weight", ["output.weight"]),
    ],
)
def test_an_outlier_is_moved_into_the_weights(tmp_path, norm, readers):
    source = with_outlier(tmp_path / "model.gguf", norm, readers)
    nqk.quantize_file(source, ours := tmp_path / "ours.gguf", "Q6_K", **OPTIONS)
    assert floats(ours, norm)[7] < 100 / 8
    nqk.quantize_file(source, unmoved := tmp_path / "kept.gguf", "Q6_K", smoothing=False, **OPTIONS)
    assert judged(source, ours)["kl_divergence"] < 0.5 * judged(source, unmoved)["kl_divergence"]


def save_lora(path, name, rows, columns):
    def describe(writer):
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        writer.add_float32("adapter.lora.alpha", 4)

    shapes = {f"{name}.lora_a": (4, columns), f"{name}.lora_b": (rows, 4)}
    return save(path, {n: weights(shape, np.float32) for n, shape in shapes.items()}, describe)


@pytest.mark.parametrize("smoothing", [True, False])
def test_an_adapter_fits_only_without_smoothing(tmp_path, smoothing):
    readers = ["blk.0.ffn_gate.weight", "blk.0.ffn_up.weight"]
    source = with_outlier(tmp_path / "model.gguf", "blk.0.ffn_norm.weight", readers, layers=1)
    options = {"smoothing": smoothing, **OPTIONS}
    ours, plain = nqk.quantize_file(source, f"{tmp_path}/out/", "Q8_0,BF16", **options).files
    kept = [tensor.name for tensor in ours.tensors if not tensor.quantized]
    are_equal = [np.array_equal(floats(source, n), floats(Path(ours.destination), n)) for n in kept]
    assert kept and all(are_equal) != smoothing
    assert any("or with `smoothing=False`" in note for note in ours.notes) == smoothing
    assert not any("rescaled" in note for note in plain.notes)
    card = (tmp_path / "out" / "README.md").read_text(encoding="utf-8")
    assert ("do not fit `model-Q8_0.gguf`**" in card) == smoothing
    assert (", smoothing=False" in card) != smoothing

    lora = "--lora", save_lora(tmp_path / "lora.gguf", readers[1], 512, 256)
    wanted, found = (
        last_output(model, "a fox", *lora)[1] - last_output(model, "a fox")[1]
        for model in (source, ours.destination)
    )
    miss = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
    assert miss > 0.5 if smoothing else miss < 0.25


def test_work_and_measurements_tell_whether_there_was_smoothing(source, tmp_path):
    options = {"bits": 6, "types": "q4_0,q8_0", "dry_run": True}
    arguments, kept = (source, tmp_path / "out.gguf"), {"measurements": tmp_path / "kept.json"}
    with pytest.raises(KeyboardInterrupt):
        nqk.quantize_file(*arguments, **options, **OPTIONS, calibration_progress=stop_at_types)
    first = nqk.quantize_file(*arguments, **options, **kept, **OPTIONS, smoothing=False)
    assert any("holds unfinished work for another" in note for note in first.notes)
    for more in (OPTIONS | {"smoothing": False}, {}):
        assert nqk.quantize_file(*arguments, **options, **kept, **more).tensors == first.tensors
    with pytest.raises(nqk.CheckpointError, match="measured with `smoothing=False`"):
        nqk.quantize_file(*arguments, **options, **kept, **OPTIONS)


def stop_at_types(stage, *_):
    if stage == "Trying types":
        raise KeyboardInterrupt


def test_an_excluded_tensor_is_not_rescaled(tmp_path):
    norm, readers = "blk.0.ffn_norm.weight", ["blk.0.ffn_gate.weight", "blk.0.ffn_up.weight"]
    source, ours = with_outlier(tmp_path / "model.gguf", norm, readers), tmp_path / "ours.gguf"
    nqk.quantize_file(source, ours, "Q6_K", exclude=readers[0], **OPTIONS)
    for name in (norm, readers[0]):
        assert floats(ours, name).tobytes() == floats(source, name).tobytes()


@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["guessed", "measured"])
def test_a_tied_head_that_reads_an_outlier_gets_short_blocks(tmp_path, options):
    """It cannot be rescaled, and Q6_K would round 255 other inputs with the outlier."""
    table = "token_embd.weight"
    source = with_outlier(tmp_path / "model.gguf", "output_norm.weight", [table], tied=True)
    plain = save_llama(tmp_path / "plain.gguf", np.float32, tied=True)
    choice = {"bits": 6.4, "types": "q5_0,q6_k", "dry_run": True, **options}
    for model, expected in ((source, "q5_0"), (plain, "q6_k")):
        tensors = nqk.quantize_file(model, tmp_path / "out.gguf", **choice).tensors
        assert next(t.format for t in tensors if t.name == table) == expected


@pytest.fixture
def source(tmp_path):
    return save_llama(tmp_path / "model.gguf")


def test_the_reported_divergences_are_those_of_the_files(source, tmp_path):
    options = OPTIONS | {"calibrate": True}
    result = nqk.quantize_file(source, ours := tmp_path / "ours.gguf", "Q4_K_M", **options)
    nqk.quantize_file(source, plain := tmp_path / "plain.gguf", "Q4_K_M")
    figures = result.kl_divergence, result.uncalibrated_kl_divergence
    assert figures == pytest.approx(
        [judged(source, f)["kl_divergence"] for f in (ours, plain)], 0.4
    )
    assert "text: {:.3g}, and {:.3g} with the same types".format(*figures) in result.notes[-1]


def test_a_calibration_that_does_worse_is_not_written(source, tmp_path, monkeypatch):
    monkeypatch.setattr(gptq.LayerInput, "refitted", lambda _, matrix, run: (2 * matrix, 1.0))
    result = nqk.quantize_file(source, ours := tmp_path / "ours.gguf", "Q8_0", **OPTIONS)
    nqk.quantize_file(source, plain := tmp_path / "plain.gguf", "Q8_0")
    assert ours.read_bytes() == plain.read_bytes()
    assert result.kl_divergence == result.uncalibrated_kl_divergence
    assert result.notes[-1].endswith("so the weights are rounded to nearest.")


def test_a_dry_run_gives_the_time_and_the_memory(tmp_path):
    def forecast(layers, **sizes):
        source = save_llama(tmp_path / "model.gguf", layers=layers)
        options = {"calibrate": True, "context": 256, "dry_run": True, **sizes}
        note = nqk.quantize_file(source, tmp_path / "out.gguf", "Q4_0", **options).notes[-1]
        *time, size = re.search(r"about (\d+):(\d+):(\d+) .* ([\d.]+) GB", note).groups()
        return np.polyval(list(map(int, time)), 60), float(size)

    few, many = forecast(2, samples=16), forecast(2, samples=4096)
    assert many[0] > few[0] and many[1] > few[1] + 5


def test_measurements_are_refused_for_another_text(source, tmp_path):
    options = {"types": "q4_0,q8_0", "measurements": tmp_path / "kept.json", "dry_run": True}
    for bits in (6, 7):
        nqk.quantize_file(source, tmp_path / "out.gguf", bits=bits, **options, **OPTIONS)
    with pytest.raises(nqk.CheckpointError, match="measured with another text"):
        other = OPTIONS | {"calibrate": HELD_OUT}
        nqk.quantize_file(source, tmp_path / "out.gguf", bits=6, **options, **other)


def test_an_embedding_models_last_norm_is_kept(tmp_path):
    source = with_outlier(tmp_path / "model.gguf", norm := "output_norm.weight", ["output.weight"])
    pooling = {"override_kv": {"llama.pooling_type": 3}}
    nqk.quantize_file(source, ours := tmp_path / "ours.gguf", "Q6_K", **pooling, **OPTIONS)
    assert floats(ours, norm)[7] == 100


def test_a_silent_block_does_not_decide_what_is_rescaled(tmp_path):
    """In the first block any layer would pass for the one that makes `ffn_down`'s input."""
    gain = np.where(np.arange(512) == 7, np.float32(100), np.float32(1))
    replaced = {
        "blk.0.ffn_down.weight": np.zeros((256, 512), np.float32),
        "blk.1.ffn_up.weight": weights((512, 256), np.float32, 50) * gain[:, None],
        "blk.1.ffn_down.weight": weights((256, 512), np.float32, 51) / gain,
    }
    source = save_llama(tmp_path / "model.gguf", np.float32, replaced)
    nqk.quantize_file(source, ours := tmp_path / "ours.gguf", "Q8_0", **OPTIONS)
    names = "blk.1.ffn_gate.weight", "blk.1.ffn_up.weight"
    ratios = [np.std(floats(source, name)[7]) / np.std(floats(ours, name)[7]) for name in names]
    assert np.round(np.log2(ratios)).tolist() == [0, 5]


@pytest.mark.parametrize(
    ("format", "figures", "cause"),
    [("Q8_0", [np.inf, np.inf], "not finite"), ("IQ2_XXS", [2, 1], "did worse than none")],
)
def test_a_result_that_cannot_serve_is_refused(
    source, tmp_path, monkeypatch, format, figures, cause
):
    monkeypatch.setattr("nqk._calibration.calibration.divergences", lambda *_: figures)
    with pytest.raises(nqk.QuantizationError, match=cause):
        nqk.quantize_file(source, tmp_path / "out.gguf", format, **OPTIONS | {"samples": 2})
    assert not (tmp_path / "out.gguf").exists()
