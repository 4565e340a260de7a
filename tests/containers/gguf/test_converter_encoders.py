"""Embedding models that nqk's records would get wrong, and that the converter may get right."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import nqk
from devtools.llama_cpp import embeddings, run
from nqk._containers.gguf.model import GgufModel
from tests.containers.gguf.family_cases import randomized, save_case
from tests.support.checkpoints import change_json
from tests.support.tiny_tokenizers import SIZE, TOKENIZERS, sentencepiece_model

pytestmark = [
    pytest.mark.torch,
    pytest.mark.llama_cpp,
    pytest.mark.filterwarnings("ignore:::(torch|transformers|sentence_transformers)"),
]


def with_dense(base, folder, *widths):
    layers = [
        randomized(modules.Dense(*pair, bias=False, activation_function=torch.nn.Identity()))
        for pair in zip((64, *widths), widths, strict=False)
    ]
    model = SentenceTransformer(
        modules=[modules.Transformer(str(base)), modules.Pooling(64, "mean"), *layers]
    )
    model.save(str(folder), create_model_card=False)
    return model


def test_embeddinggemma_keeps_its_dense_modules(checkout, tmp_path):
    base, source, out = tmp_path / "base", tmp_path / "source", tmp_path / "out.gguf"
    save_case(base, "gemma 3", auto=transformers.AutoModel, use_bidirectional_attention=True)
    model = with_dense(base, source, 2048, 64)
    (source / "tokenizer.model").write_bytes(sentencepiece_model())
    with pytest.raises(nqk.CheckpointError, match=r"EmbeddingGemma.*git clone"):
        nqk.quantize_file(source, out, "F32")
    nqk.quantize_file(source, out, "F32", llama_cpp=checkout)
    texts = ["the dog", "def area"]
    assert embeddings(out, texts) == pytest.approx(np.stack([*map(model.encode, texts)]), abs=5e-3)


def test_distilbert_is_refused_where_its_file_would_differ(checkout, tmp_path):
    sizes = {"vocab_size": SIZE, "dim": 64, "hidden_dim": 64, "n_heads": 2, "n_layers": 1}
    classifier = transformers.DistilBertForSequenceClassification(
        transformers.DistilBertConfig(**sizes, num_labels=1)
    )
    for name, model in (("classifier", classifier), ("base", classifier.base_model)):
        model.save_pretrained(tmp_path / name)
        TOKENIZERS["bert"]().save_pretrained(tmp_path / name)
    with_dense(tmp_path / "base", tmp_path / "dense", 32)
    for name, cause in (("classifier", "would run tanh"), ("dense", "Dense module")):
        with pytest.raises(nqk.CheckpointError, match=cause):
            nqk.quantize_file(tmp_path / name, tmp_path / "out.gguf", "F32", llama_cpp=checkout)
    nqk.quantize_file(tmp_path / "base", tmp_path / "out.gguf", "F32", llama_cpp=checkout)


def test_own_code_goes_to_the_converter_only_under_a_class_of_its_own(checkout, tmp_path):
    save_case(source := tmp_path / "source", "bert")
    out, config = tmp_path / "out.gguf", source / "config.json"
    change_json(config, auto_map={"AutoModel": "own.Model"})
    with pytest.raises(nqk.CheckpointError, match="delete auto_map"):
        nqk.quantize_file(source, out, "F32", llama_cpp=checkout)
    change_json(config, architectures=["JinaBertModel"])
    tensors = load_file(weights := source / "model.safetensors")
    save_file({name: t for name, t in tensors.items() if "position" not in name}, weights)
    change_json(source / "tokenizer_config.json", tokenizer_class="BertTokenizer")
    with pytest.raises(nqk.CheckpointError, match=r"JinaBertModel.*git clone"):
        nqk.quantize_file(source, out, "F32")
    nqk.quantize_file(source, out, "F32", llama_cpp=checkout)
    assert GgufModel(out).architecture == "jina-bert-v2"


def test_t5_keeps_its_decoder(checkout, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out.gguf"
    save_case(source, "t5", auto=transformers.AutoModelForSeq2SeqLM, decoder_start_token_id=0)
    (source / "spiece.model").write_bytes(sentencepiece_model("unigram", byte_fallback=False))
    nqk.quantize_file(source, out, "Q8_0", llama_cpp=checkout)
    assert GgufModel(out).architecture == "t5"
    run("llama-completion", "-m", out, "-p", "the dog", "-n", 2, "-t", 1)
