"""`nqk compare` on ONNX models, beside the same figures from ONNX Runtime and NumPy alone."""

import json
import sys

import numpy as np
import onnx
import pytest
import tokenizers
from onnx import helper

import nqk
from devtools.onnx_models import graph_of, info, model_of, normal
from tests.cli.support import run_here, run_process
from tests.support.checkpoints import add_files
from tests.support.onnx_exports import IDS, WORDS, output_of, save_export

TEXTS = np.random.default_rng(0).integers(3, WORDS, (12, 5))
LINES = [" ".join(f"w{id}" for id in ids) for ids in TEXTS]


def save_models(folder, **options):
    """The original's folder, which has the tokenizer, a lone quantized file, and a text."""
    source = save_export(folder / "source", **options)
    words = {f"w{id}": id for id in range(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("w2", 2), ("w1", 1))
    tokenizer.enable_padding(length=20)
    tokenizer.save(str(source / "tokenizer.json"))
    nqk.quantize_file(source, quantized := folder / "out.onnx", "int4")
    (text := folder / "text.txt").write_text("\n\n".join([*LINES, LINES[0]]))
    return source, quantized, text


def spearman(ours, theirs):
    moved = np.argsort(np.argsort(ours)) - np.argsort(np.argsort(theirs))
    return 1 - 6 * (moved**2).sum() / (len(ours) ** 3 - len(ours))


@pytest.mark.parametrize("pooling", ["mean", "cls", "max"])
def test_embeddings(tmp_path, capsys, pooling):
    source, quantized, text = save_models(tmp_path)
    if pooling != "mean":
        (source / "modules.json").write_text(
            '[{"type": "a.Pooling", "path": "1"}, {"type": "Dense"}]'
        )
        config = add_files(source, "1/config.json") / "1/config.json"
        config.write_text(json.dumps({f"pooling_mode_{pooling}_tokens": True}))
    pool = {"mean": lambda v: v.mean(1), "cls": lambda v: v[:, 0], "max": lambda v: v.max(1)}[
        pooling
    ]
    vectors = []
    for file in (source / "onnx/model.onnx", quantized):
        rows = np.vstack([pool(output_of(file, np.array([[1, *ids, 2]]))) for ids in TEXTS])
        vectors.append(rows / np.linalg.norm(rows, axis=1, keepdims=True))
    cosines = (vectors[0] * vectors[1]).sum(1)
    result = run_here(capsys, "compare", source, quantized, "--text", text, "--json").json()
    assert (result["passages"], result["pooling"]) == (12, pooling)
    assert 1 - result["mean_cosine"] == pytest.approx(1 - cosines.mean(), rel=1e-2)
    assert 1 - result["least_cosine"] == pytest.approx(1 - cosines.min(), rel=1e-2)
    assert any("Dense module" in note for note in result["notes"]) == (pooling != "mean")
    if pooling != "cls":  # Without attention, every text has the same first vector.
        ours, theirs = ((v @ v.T)[~np.eye(12, dtype=bool)].reshape(12, 11) for v in vectors)
        correlation = np.mean([*map(spearman, ours, theirs)])
        assert 1 > result["rank_correlation"] == pytest.approx(correlation)
        assert result["top_result_agreement"] == np.mean(ours.argmax(1) == theirs.argmax(1))


def test_a_reranker_gets_pairs_with_their_token_types(tmp_path, capsys):
    source, quantized, text = save_models(tmp_path, reranks=True)
    pairs = [[1, *TEXTS[q], 2, *TEXTS[(q + n) % 12], 2] for q in (0, 4, 8) for n in range(8)]
    types = np.array([[0] * 7 + [1] * 6])
    ours, theirs = (
        np.reshape([output_of(file, np.array([ids]), types) for ids in pairs], (3, 8))
        for file in (source / "onnx/model.onnx", quantized)
    )
    result = run_here(capsys, "compare", source, quantized, "--text", text, "--json").json()
    error = np.linalg.norm(theirs - ours) / np.linalg.norm(ours)
    assert result["relative_error"] == pytest.approx(error, rel=1e-3)
    assert result["rank_correlation"] == pytest.approx(np.mean([*map(spearman, ours, theirs)]))
    table = run_here(capsys, "compare", source, quantized, "--text", text).out.splitlines()
    assert table[0] == "Ranked 12 passages for 3 queries"
    assert f"{error:.2%}" in table[3]


def test_records_are_passages_and_no_torch_is_needed(tmp_path):
    source, quantized, _ = save_models(tmp_path)
    add_files(source, "model.safetensors")  # Beside it, the ONNX file is the original.
    records = (json.dumps({"text": line.replace(" ", "\n")}) for line in LINES[:4])
    (text := tmp_path / "text.jsonl").write_text("\n".join(records))
    code = "import sys, nqk._cli; sys.modules['torch'] = None; sys.exit(nqk._cli.main())"
    arguments = "compare", source, quantized, "--text", text, "--json"
    result = run_process(*arguments, command=[sys.executable, "-c", code]).json()
    assert result["passages"] == 4
    assert min(result["seconds"], result["original_seconds"]) > 0


def test_scores_are_known_under_any_name(tmp_path, capsys):
    source, _, text = save_models(tmp_path, reranks=True)
    renamed = onnx.compose.add_prefix(
        onnx.load(source / "onnx/model.onnx"), "my_", rename_inputs=False
    )
    onnx.save(renamed, other := tmp_path / "other.onnx")
    result = run_here(capsys, "compare", source, other, "--text", text, "--json").json()
    assert (result["pooling"], result["relative_error"]) == (None, 0)


def save_graph(path, op="Identity", **attributes):
    """`y` is `op` of `x`, and `top` says where each row of it is largest."""
    nodes = [helper.make_node(op, ["x"], ["y"], **attributes)]
    nodes.append(helper.make_node("ArgMax", ["y"], ["top"], axis=1))
    outputs = [info("y", None), info("top", None, "int64")]
    onnx.save(model_of(graph_of(nodes, [info("x", [None, 8])], outputs), 21), path)
    return path


def test_any_model_on_arrays(tmp_path, capsys):
    ops = "Identity", "Abs", "Transpose"
    files = [save_graph(tmp_path / f"{op}.onnx", op) for op in ops]
    np.savez(inputs := tmp_path / "in.npz", x=(x := normal((50, 8), dtype="float64")), unused=1)
    arguments = "compare", *files, "--inputs", inputs
    absolute, transposed = run_here(capsys, *arguments, "--json").json()
    y, top = absolute["outputs"]
    assert y["relative_error"] == pytest.approx(np.linalg.norm(abs(x) - x) / np.linalg.norm(x))
    assert y["largest_error"] == pytest.approx(-2 * x.min())
    assert top["agreement"] == np.mean(abs(x).argmax(1) == x.argmax(1))
    assert transposed["relative_error"] is None
    assert "shape (8, 50), and the original's (50, 8)" in transposed["notes"][0]
    table = run_here(capsys, *arguments, "--plot", tmp_path / "plot.svg").out
    assert f"{y['relative_error']:.2%}" in table.splitlines()[2]
    assert "Abs.onnx" in (tmp_path / "plot.svg").read_text()


def test_random_numbers_and_nan_are_named(tmp_path, capsys):
    np.savez(inputs := tmp_path / "in.npz", x=normal((5, 8)))
    plain, noisy, root = (
        save_graph(tmp_path / f"{op}.onnx", op) for op in ("Abs", "RandomNormalLike", "Sqrt")
    )
    assert "random numbers" in run_here(capsys, "compare", noisy, plain, "--inputs", inputs).out
    message = run_here(capsys, "compare", plain, root, "--inputs", inputs).refusal()
    assert "Sqrt.onnx gives NaN or infinity in y" in message


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"input_ids": None}, "also takes input_ids, a tensor(int64) of ['batch', 'length']"),
        ({"input_ids": IDS + 0.5}, "float64 values of input_ids do not fit the int64"),
        ({"input_ids": IDS[0]}, "fails on this input in ONNX Runtime"),
        ({"input_ids": np.array([{}])}, "is not an .npz file of plain arrays"),
    ],
)
def test_arrays_that_do_not_fit(tmp_path, capsys, changes, cause):
    arrays = {"input_ids": IDS, "attention_mask": IDS > 0, "token_type_ids": IDS * 0} | changes
    np.savez(inputs := tmp_path / "in.npz", **{k: v for k, v in arrays.items() if v is not None})
    source = save_export(tmp_path / "source")
    assert cause in run_here(capsys, "compare", source, source, "--inputs", inputs).refusal()


def test_what_cannot_be_compared_on_a_text(tmp_path, capsys):
    source, quantized, text = save_models(tmp_path)
    reranker = save_export(tmp_path / "reranker", reranks=True)
    for models, cause in (
        ((quantized, quantized), "none of the models has a tokenizer"),
        ((source, reranker), "reranker gives scores and"),
        ((source, save_graph(tmp_path / "other.onnx")), "takes x, which a text does not give"),
        ((source, quantized, "--chunks=2"), "needs 3 different passages"),
    ):
        assert cause in run_here(capsys, "compare", *models, "--text", text).refusal()
    assert "or --inputs" in run_here(capsys, "compare", source, quantized).refusal(2)


def test_tokenizers_1_is_named_as_the_cause(tmp_path, capsys, monkeypatch):
    source, quantized, text = save_models(tmp_path)
    monkeypatch.setattr(tokenizers, "Tokenizer", object)  # That release's has no `encode`.
    outcome = run_here(capsys, "compare", source, quantized, "--text", text)
    assert outcome.status == 1 and 'pip install "tokenizers<1"' in outcome.err
