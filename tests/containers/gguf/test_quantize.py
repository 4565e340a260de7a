"""GGUF to GGUF without llama.cpp: what is written, and what is refused."""

import errno
import re
import struct
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest

import nqk
from devtools import gguf_models as models
from nqk._containers.gguf.model import GgufModel
from nqk._errors import CheckpointError, OptionError
from nqk._model import tensors as stored_tensors
from tests.cli.support import run_here, run_process
from tests.support.compare import threads

UP = "blk.0.ffn_up_exps.weight"
SHAPE = (3, 10, 96)


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    monkeypatch.setattr(stored_tensors, "SLAB_WEIGHTS", 256)


@pytest.fixture
def quantize(tmp_path):
    """Saves the tensors and quantizes them. A failure must leave nothing behind."""

    def run(tensors, preset="Q4_0", **options):
        source = models.save(tmp_path / "in.gguf", tensors)
        before = set(tmp_path.iterdir())
        try:
            return nqk.quantize_file(source, tmp_path / "out.gguf", preset, **options)
        except BaseException:
            assert set(tmp_path.iterdir()) == before
            raise

    return run


def experts(value=None, dtype=np.float32):
    values = models.weights(SHAPE, dtype)
    if value is not None:
        values[2, 7, 50] = value
    return values


def written(result):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(result.destination).tensors}


def test_slabs_give_the_bytes_and_error_of_the_whole(quantize):
    values, norm, seen = experts(), models.weights((700,)), []
    result = quantize({UP: values, "norm": norm}, progress=lambda *both: seen.append(both))
    blocks = nqk.quantize(values, "q4_0")
    assert np.array_equal(written(result)[UP], blocks.data)
    assert np.array_equal(written(result)["norm"], norm)
    error = np.linalg.norm(nqk.dequantize(blocks) - values) / np.linalg.norm(values)
    assert result.relative_error == pytest.approx(error)
    assert [(t.format, t.quantized) for t in result.tensors] == [("f32", False), ("q4_0", True)]
    assert seen == sorted(seen)
    assert seen[-1] == (values.size + norm.size,) * 2


def test_each_expert_takes_its_own_importance(quantize, tmp_path):
    values, sums = experts(), models.importance_sums({UP: SHAPE})
    imatrix = models.save_old_imatrix(tmp_path / "imatrix.dat", sums)
    result = quantize({UP: values, "other.weight": values}, imatrix=imatrix)
    for data, matrix, row in zip(written(result)[UP], values, sums[UP] / 7, strict=True):
        assert np.array_equal(data, nqk.quantize(matrix, "q4_0", importance=row).data)
    assert result.notes == ("The importance matrix has no entry for other.weight.",)


@pytest.mark.parametrize(
    ("sums", "cause"),
    [
        (np.ones((1, 96)), f"another model: it has 96 values for {UP}, which needs 288"),
        (np.full((3, 96), np.nan), f"gives {UP} an importance of nan"),
        (np.full((3, 96), -7), f"gives {UP} an importance of -1"),
        (np.full((3, 96), 1e30), f"tensor {UP}: importance is"),
    ],
    ids=["size", "NaN", "negative", "huge"],
)
def test_an_unfit_importance_matrix(quantize, tmp_path, sums, cause):
    imatrix = models.save_old_imatrix(tmp_path / "imatrix.dat", {UP: sums.astype(np.float32)})
    with pytest.raises(ValueError, match=cause):
        quantize({UP: experts()}, imatrix=imatrix)


def test_an_importance_matrix_is_not_a_model(tmp_path):
    source = models.save_imatrix(tmp_path / "in.gguf", models.importance_sums({UP: SHAPE}))
    with pytest.raises(CheckpointError, match=r"in\.gguf is an importance matrix.*`imatrix`"):
        nqk.quantize_file(source, tmp_path / "out.gguf", "Q4_0")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("kind", "architecture", "cause"),
    [
        (gguf.GGUFType.ADAPTER, "llama", "is an adapter"),
        (gguf.GGUFType.MODEL, "controlvector", "is a control vector"),
    ],
)
def test_other_files_that_are_not_models(tmp_path, kind, architecture, cause):
    source = tmp_path / "in.gguf"
    models.save(source, {"x": experts()}, lambda writer: writer.add_type(kind), architecture)
    with pytest.raises(CheckpointError, match=cause):
        nqk.quantize_file(source, tmp_path / "out.gguf", "Q4_0")


def test_q2_k_s_needs_importance(quantize, tmp_path):
    tensors = {UP: models.weights((2, 256))}
    with pytest.raises(OptionError, match="pass `imatrix`"):
        quantize(tensors, "q2_k_s")
    assert "needs `imatrix`" in quantize(tensors, "q2_k_s", dry_run=True).notes[0]
    imatrix = models.save_old_imatrix(tmp_path / "imatrix.dat", {"x": np.ones(1, np.float32)})
    with pytest.raises(CheckpointError, match=f"lacks {UP}"):
        quantize(tensors, "q2_k_s", imatrix=imatrix)


@pytest.mark.parametrize("preset", ["Q4_0", "BF16", "F32", "COPY"])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "an infinity")])
def test_a_non_finite_weight_is_named(quantize, preset, value, word):
    with pytest.raises(nqk.QuantizationError, match=rf"tensor {UP} holds {word} at \[2, 7, 50\]"):
        quantize({UP: experts(value)}, preset)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_a_nan_is_found_in_every_float_that_is_copied(quantize, dtype):
    with pytest.raises(nqk.QuantizationError, match=r"bias holds NaN at \[2, 7, 50\]"):
        quantize({"bias": experts(np.nan, dtype)})


@pytest.mark.parametrize("preset", ["q4_0", "float16"])
def test_a_weight_too_large_is_named(quantize, preset):
    message = f"tensor {UP} holds -1e+07 at [2, 7, 50], which is too large for {preset}"
    with pytest.raises(nqk.QuantizationError, match=re.escape(message)):
        quantize({UP: experts(-1e7)}, preset)


def test_requantizing_must_be_allowed(quantize):
    blocks = nqk.quantize(experts(), "q8_0")
    tensors = {UP: (blocks.data, models.Type.Q8_0)}
    with pytest.raises(CheckpointError, match=r"already q8_0.*`allow_requantize=True`"):
        quantize(tensors)
    assert quantize(tensors, "Q8_0", dry_run=True).tensors[0].reason == "already q8_0"
    result = quantize(tensors, allow_requantize=True)
    assert np.array_equal(written(result)[UP], nqk.quantize(nqk.dequantize(blocks), "q4_0").data)
    blocks.data[1, 2, 35] = 0x7E
    with pytest.raises(nqk.QuantizationError, match=r"a NaN scale in the block at \[1, 2, 32\]"):
        quantize(tensors, allow_requantize=True, force=True)


def test_a_type_that_cannot_be_decoded_is_only_copied(quantize):
    data = np.ones((4, 292), np.uint8)
    with pytest.raises(CheckpointError, match="q8_k, which nqk can copy but not decode"):
        quantize({UP: (data, models.Type.Q8_K)}, allow_requantize=True)
    assert np.array_equal(written(quantize({UP: (data, models.Type.Q8_K)}, "copy"))[UP], data)


def test_q2_0_is_read(tmp_path):
    """The gguf package does not know it, so a header is changed from Q1_0, which is as long."""
    data = np.tile(np.uint8([0x00, 0x38, *[0b11100100] * 16]), (2, 1))
    source = models.save(tmp_path / "in.gguf", {UP: (data, models.Type.Q1_0)})
    entries = struct.pack("<QQI", 128, 2, 41), struct.pack("<QQI", 64, 2, 42)
    source.write_bytes(source.read_bytes().replace(*entries))
    result = nqk.quantize_file(source, tmp_path / "out.gguf", "F32", allow_requantize=True)
    assert written(result)[UP].tolist() == [[-0.5, 0, 0.5, 1] * 16] * 2


@pytest.mark.parametrize(
    ("columns", "preset", "options", "format"),
    [
        (40, "Q4_0", {}, "f16"),
        (96, "Q4_K_M", {"pure": True}, "q5_0"),
        (96, "Q4_0", {"token_embedding_type": "q6_k"}, "q8_0"),
    ],
)
def test_rows_that_stop_llama_quantize_fall_back(quantize, columns, preset, options, format):
    tensors = {"token_embd.weight": models.weights((2, columns))}
    (result,) = quantize(tensors, preset, dry_run=True, **options).tensors
    assert (result.format, result.reason[:26]) == (format, "rows are not a multiple of")


def test_tensors_that_hold_no_weights_are_copied(quantize):
    tensors = {"a.weight": np.zeros((0, 32), np.float32), "b.weight": np.eye(32, dtype=np.int32)}
    result = quantize(tensors)
    assert [tensor.reason for tensor in result.tensors] == ["empty", "stored as integers"]
    assert np.array_equal(written(result)["b.weight"], tensors["b.weight"])


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ({"tensor_types": {"attn_x": "q8_0"}}, "attn_x matches no tensor"),
        ({"output_tensor_type": "q8_0"}, "`output_tensor_type` had no tensor"),
        ({"token_embedding_type": "q8_0"}, "`token_embedding_type` had no tensor"),
    ],
)
def test_an_option_that_changes_nothing_is_noted(quantize, tmp_path, options, note):
    (line,) = quantize({UP: experts()}, dry_run=True, **options).notes
    assert note in line
    assert [path.name for path in tmp_path.iterdir()] == ["in.gguf"]


@pytest.mark.parametrize(
    ("preset", "options", "cause"),
    [
        ("Q4_KM", {}, "nearest are q4_k_m"),
        ("Q4_0", {"output_tensor_type": "q8_k"}, "cannot write q8_k"),
        ("Q4_0", {"token_embedding_type": ""}, "unknown tensor type"),
        ("Q4_0", {"tensor_types": {"(": "q8_0"}}, "not a regular expression"),
    ],
)
def test_a_bad_option(quantize, preset, options, cause):
    with pytest.raises(OptionError, match=cause):
        quantize({UP: experts()}, preset, **options)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space")])
def test_a_stop_midway_keeps_the_old_file(quantize, tmp_path, error):
    def stop(done, total):
        if done > total // 2:
            raise error

    (tmp_path / "out.gguf").write_bytes(b"old")
    with pytest.raises(type(error)):
        quantize({UP: experts()}, progress=stop, force=True)
    assert (tmp_path / "out.gguf").read_bytes() == b"old"


def test_no_file_that_is_read_is_overwritten(tmp_path):
    models.save_llama(tmp_path / "model.gguf", layers=1, split=8)
    first, second = sorted(tmp_path.iterdir())
    imatrix = models.save_old_imatrix(tmp_path / "imatrix.dat", {"x": np.ones(1, np.float32)})
    for destination in (first, second, imatrix):
        with pytest.raises(CheckpointError, match="is the source"):
            nqk.quantize_file(first, destination, "Q4_0", imatrix=imatrix, force=True)


@pytest.mark.parametrize("shape", [(8192, 8192), (2, 1 << 25), (1 << 26,)], ids=str)
@pytest.mark.parametrize(("count", "share"), [(2, 1 / 4), (32, 1 / 2)])
def test_memory_does_not_follow_a_tensor(tmp_path, monkeypatch, shape, count, share):
    monkeypatch.undo()
    small = models.save_hollow(tmp_path / "small.gguf", {UP: (2, 32)}, lambda _: None)
    large = models.save_hollow(tmp_path / "large.gguf", {UP: shape}, lambda _: None)
    nqk.quantize_file(small, tmp_path / "out.gguf", "Q8_0")  # Compiling is not counted.
    tracemalloc.start()
    try:
        with threads(count):
            nqk.quantize_file(large, tmp_path / "out.gguf", "Q8_0", force=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert GgufModel(tmp_path / "out.gguf").tensors[0].shape == shape
    (tmp_path / "out.gguf").unlink()
    assert peak < large.stat().st_size * share


def test_the_command_shows_a_name_as_text_and_refuses_without_numba(tmp_path):
    data = nqk.quantize(experts(), "q8_0").data
    source = models.save(tmp_path / "in.gguf", {"\x1b[2J[red].weight": (data, models.Type.Q8_0)})
    (tmp_path / "numba.py").write_text("raise SystemExit('Numba was imported')")
    outcome = run_process(
        "quantize", source, tmp_path / "out.gguf", "--format", "q4_0", PYTHONPATH=str(tmp_path)
    )
    assert r"\x1b[2J[red].weight is already q8_0" in outcome.refusal()


def test_the_summary_gives_the_files_sizes_and_the_format_that_counted(tmp_path, capsys):
    source = models.save(tmp_path / "in.gguf", {UP: experts()}, lambda w: w.add_name("x" * 50_000))
    out = tmp_path / "out.gguf"
    text = run_here(capsys, "quantize", source, out, "--format=Q8_0", "--format=Q4_0").out
    assert (
        f"Size: {source.stat().st_size / 1e3:.1f} kB -> {out.stat().st_size / 1e3:.1f} kB" in text
    )
    assert "Only the last --format counts, Q4_0; nothing was written as Q8_0." in text
