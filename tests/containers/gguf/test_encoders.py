"""Embedding models and cross-encoders give in llama.cpp what they give in transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import nqk
from devtools.llama_cpp import embeddings
from nqk._errors import CheckpointError
from tests.containers.gguf.family_cases import CASES, PROMPT, check_tokens, distance, save_case
from tests.containers.gguf.test_families import CLOSE, UNPOOLED, converted
from tests.support.checkpoints import change_json
from tests.support.tiny_tokenizers import FOR_ENCODERS, corpus, tokens_by_its_file

pytestmark = [
    pytest.mark.torch,
    pytest.mark.llama_cpp,
    pytest.mark.filterwarnings("ignore:::(torch|transformers|sentence_transformers)"),
]

CLASSIFIER = transformers.AutoModelForSequenceClassification
PAIRS = [("the miller's DOG", "we'll go, isn't it?"), ("def area", "Naïve École, Straße; Привет")]
NO_TYPES = {"model_input_names": ["input_ids", "attention_mask"]}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "source"


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("bert", {"num_labels": 1}),
        ("roberta", {"num_labels": 3}),
        ("xlm-roberta", {"num_labels": 1}),
        ("modernbert", {"num_labels": 1}),
        ("modernbert with silu", {"classifier_pooling": "mean", "classifier_activation": "silu"}),
    ],
)
def test_a_cross_encoder_scores_pairs(folder, name, changes):
    model = save_case(folder, name, auto=CLASSIFIER, **changes)
    if name == "bert":
        change_json(folder / "tokenizer_config.json", **NO_TYPES)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        ours = torch.cat([model(**tokenizer(*pair, return_tensors="pt")).logits for pair in PAIRS])
    result = nqk.quantize_file(folder, file := folder.with_suffix(".gguf"), "F32")
    theirs = embeddings(file, map("\t".join, PAIRS))
    assert theirs == pytest.approx(ours.numpy(), abs=2e-3)
    assert any("sorts by the first" in note for note in result.notes) == (model.num_labels > 1)


@pytest.mark.parametrize(
    ("name", "auto", "left_out"),
    [
        ("xlm-roberta", "AutoModelForMaskedLM", "lm_head"),
        ("modernbert", "AutoModelForMaskedLM", "decoder, head"),
        ("t5", "AutoModelForSeq2SeqLM", "decoder"),
    ],
)
def test_a_model_with_its_training_head_embeds_by_the_mean(folder, name, auto, left_out):
    model = save_case(folder, name, auto=getattr(transformers, auto))
    body = model.encoder if name == "t5" else model.base_model
    result = nqk.quantize_file(folder, file := folder.with_suffix(".gguf"), "F32")
    assert any(note.endswith(f"from this file: {left_out}.") for note in result.notes)
    assert any("generates none" in note for note in result.notes) == (name == "t5")
    texts = [PROMPT, *PAIRS[1]]
    for text, theirs in zip(texts, embeddings(file, texts), strict=True):
        with torch.no_grad():
            ours = body(input_ids=torch.tensor([tokens_by_its_file(folder, text)]))[0][0].mean(0)
        assert theirs == pytest.approx(ours.numpy(), abs=2e-3)


@pytest.mark.parametrize(
    ("name", "pooling"), [("xlm-roberta", "cls"), ("modernbert", "mean"), ("t5", "mean")]
)
def test_a_model_that_sentence_transformers_saved(folder, name, pooling):
    save_case(base := folder.with_name("base"), name)
    model = SentenceTransformer(
        modules=[modules.Transformer(str(base)), modules.Pooling(64, pooling)]
    )
    model.save(str(folder), create_model_card=False)
    ours = np.stack([model.encode(text) for text in PAIRS[1]])
    assert embeddings(converted(folder), PAIRS[1]) == pytest.approx(ours, abs=2e-3)
    change_json(folder / "sentence_bert_config.json", do_lower_case=True)
    with pytest.raises(CheckpointError, match="keeps the case"):
        converted(folder, name="other.gguf")


def test_a_cross_encoder_that_sentence_transformers_saved(folder):
    save_case(base := folder.with_name("base"), "xlm-roberta", auto=CLASSIFIER, num_labels=1)
    (model := CrossEncoder(str(base))).save(str(folder), create_model_card=False)
    logits = embeddings(converted(folder), map("\t".join, PAIRS))[:, 0]
    assert 1 / (1 + np.exp(-logits)) == pytest.approx(model.predict(PAIRS), abs=1e-3)


def test_modernbert_takes_its_embedding_from_a_tied_head(folder):
    model = save_case(folder, "modernbert", auto=transformers.AutoModelForMaskedLM)
    tensors = load_file(path := folder / "model.safetensors")
    tensors["decoder.weight"] = tensors.pop("model.embeddings.tok_embeddings.weight")
    save_file(tensors, path)
    assert distance(model.base_model, converted(folder), *UNPOOLED) < CLOSE


@pytest.mark.parametrize("has_shared", [False, True])
def test_t5_takes_its_encoders_own_embedding(folder, has_shared):
    model = save_case(folder, "t5")
    tensors = load_file(path := folder / "model.safetensors")
    tensors["encoder.embed_tokens.weight"] = table = tensors.pop("shared.weight")
    save_file(tensors | ({"shared.weight": -table} if has_shared else {}), path)
    assert distance(model, converted(folder), *UNPOOLED) < CLOSE


@pytest.mark.parametrize("name", FOR_ENCODERS)
def test_every_class_of_character_beside_every_other(folder, name):
    save_case(folder, name)
    text = corpus() + " \uff21\ufb01\u2460"  # A unigram model's table spells these in ASCII.
    check_tokens(folder, converted(folder), text)


@pytest.mark.parametrize("name", ["roberta", "modernbert", "umt5"])
def test_a_size_is_met(folder, name):
    model = save_case(folder, name)
    size = converted(folder, "Q8_0").stat().st_size - 1000
    nqk.quantize_file(folder, file := folder.parent / "sized.gguf", size=size)
    assert file.stat().st_size <= size
    assert distance(model, file, *UNPOOLED) < 1  # Unrelated vectors are more than 3 apart.


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("bert", {}, "llama.cpp gives every token the first type"),
        ("bert", {"architectures": ["BertForTokenClassification"]}, "no such head"),
        ("roberta", {"id2label": {"1": "yes"}}, "each label from 0 on"),
        ("roberta", {"num_labels": 5, "id2label": None}, "its config calls for .5, 64."),
        ("roberta", {"max_position_embeddings": 2}, "starts at position 2"),
        ("modernbert", {"classifier_bias": True}, "classifier_bias to True"),
        ("modernbert", {"classifier_activation": "relu"}, "only 'gelu', 'silu', 'tanh'"),
        ("modernbert", {"norm_bias": True}, "norm_bias to True"),
        ("modernbert", {"rope_scaling": {"rope_type": "linear", "factor": 2}}, "rope_type"),
        ("modernbert", {"layer_types": ["sliding_attention"] * 4}, "one with full attention"),
        ("t5", {"relative_attention_max_distance": 64}, "runs only 128"),
        ("t5", {"dense_act_fn": "silu"}, "only GELU with a gate"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(folder, name, changes, cause):
    save_case(folder, name, auto=None if CASES[name].model_type == "t5" else CLASSIFIER)
    change_json(folder / "config.json", **changes)
    with pytest.raises(CheckpointError, match=cause):
        converted(folder)


def test_unigrams_that_would_make_a_line_end_unknown_are_refused(folder):
    save_case(folder, "xlm-roberta")
    change_json(folder / "tokenizer.json", normalizer=None)
    with pytest.raises(CheckpointError, match="splits at line ends"):
        converted(folder)


def test_a_pair_that_llama_cpp_cannot_join_is_refused(folder):
    save_case(folder, "modernbert", auto=CLASSIFIER)
    steps = json.loads((folder / "tokenizer.json").read_bytes())["post_processor"]
    del steps["pair"][2]
    change_json(folder / "tokenizer.json", post_processor=steps)
    with pytest.raises(CheckpointError, match=r"joins two texts, A and B, as \[0, 'A', 'B', 1\]"):
        converted(folder)
