"""Real models go from the hub to GGUF, and llama.cpp agrees with transformers."""

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

import nqk
from devtools.llama_cpp import embeddings, run
from devtools.perplexity import in_llama_cpp, in_transformers
from tests.support.tiny_tokenizers import AWKWARD

pytestmark = [
    pytest.mark.torch,
    pytest.mark.llama_cpp,
    pytest.mark.filterwarnings("ignore:::(torch|transformers|sentence_transformers)"),
]

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def file(tmp_path):
    yield (path := tmp_path / "model.gguf")
    path.unlink(missing_ok=True)


@pytest.mark.parametrize("model", [CHAT_MODEL, "openai-community/gpt2"])
def test_perplexity(file, model):
    nqk.quantize_file(model, file, "F32")
    assert in_llama_cpp(file, 2) == pytest.approx(in_transformers(model, 2), rel=0.005)


def test_a_chat_ends_its_turn(file):
    nqk.quantize_file(CHAT_MODEL, file, "Q4_K_M")
    question = "--jinja", "--single-turn", "-p", "What is the capital of France?"
    answer = run("llama-completion", "-m", file, *question, "--temp", 0, "-n", 200, "-t", 1)
    assert "Paris" in answer
    assert answer.strip().endswith("[end of text]")


def test_sentence_embeddings(file):
    model, lines = "sentence-transformers/all-MiniLM-L6-v2", AWKWARD.split("\n\n")
    nqk.quantize_file(model, file, "F32")
    theirs = embeddings(file, lines)
    theirs /= np.linalg.norm(theirs, axis=1, keepdims=True)
    ours = SentenceTransformer(model).encode(lines)
    assert np.sum(ours * theirs, axis=1).min() > 0.9999
