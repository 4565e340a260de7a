"""`nqk compare` on encoders' checkpoints and GGUF files, beside llama.cpp and transformers."""

import numpy as np
import pytest
import torch
import transformers

import nqk
from devtools.llama_cpp import embeddings
from nqk._containers.registry import open_model
from nqk._inference.encoders.in_torch import TorchEncoder
from tests.cli.support import run_here
from tests.containers.gguf.family_cases import PROMPT, save_case
from tests.containers.gguf.test_encoders import CLASSIFIER, NO_TYPES, PAIRS
from tests.support.checkpoints import change_json
from tests.support.tiny_tokenizers import TOKENIZERS

pytestmark = [
    pytest.mark.torch,
    pytest.mark.llama_cpp,
    pytest.mark.filterwarnings("ignore:::(torch|transformers)"),
]

LINES = [*PAIRS[0], *PAIRS[1], " ".join(PROMPT.split())]


@pytest.fixture
def compare(tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("\n".join(LINES), encoding="utf-8")

    def run(*models):
        capsys.readouterr()
        return run_here(capsys, "compare", *models, "--text", text, "--json")

    return run


def cosines(ours, theirs):
    return (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)


@pytest.mark.parametrize(
    ("name", "auto"),
    [
        ("bert", "AutoModelForMaskedLM"),
        ("xlm-roberta", "AutoModel"),
        ("modernbert with silu", "AutoModel"),
        ("t5", "AutoModelForSeq2SeqLM"),
        ("umt5", "AutoModelForTextEncoding"),
    ],
)
def test_gguf_embeds_as_in_llama_cpp(tmp_path, compare, name, auto):
    save_case(source := tmp_path / "source", name, auto=getattr(transformers, auto))
    files = [tmp_path / f"{preset}.gguf" for preset in ("F32", "Q4_0")]
    for file in files:
        nqk.quantize_file(source, file, file.stem)
    assert compare(source, files[0]).json()["relative_error"] < 1e-5
    theirs = cosines(*(embeddings(file, LINES) for file in files))
    ours = compare(*files).json()  # Its tokens come from the file alone.
    assert 1 - ours["mean_cosine"] == pytest.approx(1 - theirs.mean(), rel=0.1)
    assert ours["seconds"] is None
    encoders = (TorchEncoder(name, open_model(str(path))) for path in (source, files[0]))
    expected, found = ([*map(e.tokenizer(24), LINES)] for e in encoders)
    assert found == expected


@pytest.mark.parametrize("name", ["bert", "xlm-roberta", "modernbert"])
def test_gguf_scores_as_in_llama_cpp(tmp_path, compare, name):
    save_case(source := tmp_path / "source", name, auto=CLASSIFIER, num_labels=1)
    change_json(source / "tokenizer_config.json", **NO_TYPES)
    nqk.quantize_file(source, file := tmp_path / "out.gguf", "F32")
    result = compare(source, file).json()
    assert (result["pooling"], result["rank_correlation"]) == (None, pytest.approx(1))
    assert result["relative_error"] < 1e-4
    encoder = TorchEncoder(name, open_model(str(file)))
    ours = np.stack([*encoder.run([encoder.tokenizer(99)(*pair) for pair in PAIRS])])
    assert ours == pytest.approx(embeddings(file, map("\t".join, PAIRS)), abs=2e-3)


def test_a_quantized_checkpoint_scores_as_in_transformers(tmp_path):
    save_case(source := tmp_path / "source", "bert", auto=CLASSIFIER, num_labels=2)
    nqk.quantize_file(source, out := tmp_path / "out", "int4")
    inputs = transformers.AutoTokenizer.from_pretrained(out)(*PAIRS[0], return_tensors="pt")
    assert inputs["token_type_ids"].any()
    with torch.no_grad():
        theirs = CLASSIFIER.from_pretrained(out)(**inputs).logits[0]
    encoder = TorchEncoder("out", open_model(str(out)))
    (ours,) = encoder.run([encoder.tokenizer(99)(*PAIRS[0])])
    assert ours == pytest.approx(theirs.numpy(), abs=1e-4)


def test_an_encoder_without_a_record_runs_and_a_decoder_is_no_match(tmp_path, compare):
    sizes = {"dim": 32, "hidden_dim": 32, "n_heads": 2, "n_layers": 1, "max_position_embeddings": 9}
    for name in ("one", "other"):
        model = transformers.DistilBertModel(transformers.DistilBertConfig(**sizes))
        model.save_pretrained(tmp_path / name)
    TOKENIZERS["bert"]().save_pretrained(tmp_path / "one")
    same, other = compare(tmp_path / "one", tmp_path / "one", tmp_path / "other").json()
    assert (same["relative_error"], same["top_result_agreement"]) == (0, 1)
    assert other["mean_cosine"] < 0.9
    save_case(tmp_path / "decoder", "qwen3")
    assert "not a text encoder" in compare(tmp_path / "one", tmp_path / "decoder").refusal()
