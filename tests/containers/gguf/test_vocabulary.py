"""llama.cpp tokenizes a converted model's text as the model's own tokenizer does."""

import json
import re

import pytest
import sentencepiece
import transformers
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import normalizers, pre_tokenizers

import nqk
from devtools import gguf_models
from devtools.llama_cpp import in_checkout, run, tokens_of
from nqk._containers.gguf.families.vocabularies import RULE_NAMES
from nqk._errors import CheckpointError
from tests.containers.gguf.family_cases import save_case
from tests.support.tiny_tokenizers import (
    AWKWARD,
    SIZE,
    TOKENIZERS,
    byte_level,
    corpus,
    sentencepiece_model,
    split_by,
    tokens_by_its_file,
    word_pieces,
)

pytestmark = [
    pytest.mark.torch,
    pytest.mark.llama_cpp,
    pytest.mark.filterwarnings("ignore:::(torch|transformers)"),
]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "source"


def with_tokenizer(folder, tokenizer):
    is_encoder = isinstance(tokenizer, transformers.BertTokenizer)
    save_case(folder, "bert" if is_encoder else "llama 2")
    tokenizer.save_pretrained(folder)


def converted(folder):
    nqk.quantize_file(folder, file := folder.with_suffix(".gguf"), "F32", force=True)
    return file


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_every_class_of_character_beside_every_other(folder, kind):
    with_tokenizer(folder, TOKENIZERS[kind]())
    # llama.cpp knows only ASCII's cases, which the summary says.
    text = corpus().encode("ascii", "ignore").decode() if kind in ("tekken", "gpt-4o") else corpus()
    # A model that generates gets no end token after its prompt.
    expected = tokens_by_its_file(folder, text)[: -1 if kind == "unigram" else None]
    assert tokens_of(converted(folder), text) == expected


@pytest.mark.parametrize("kind", ["tekken", "gpt-4o"])
def test_a_pattern_that_splits_by_case_keeps_combining_marks_in_their_word(folder, kind):
    tokenizer = TOKENIZERS[kind]().backend_tokenizer
    [(word, _)] = tokenizer.pre_tokenizer.pre_tokenize_str(text := "e\u0301s")
    with_tokenizer(folder, TOKENIZERS[kind]())
    content = json.loads((path := folder / "tokenizer.json").read_bytes())
    ids, merges = content["model"]["vocab"], content["model"]["merges"]
    merges[:0] = [[word[:n], word[n]] for n in range(1, len(word))]
    for n in range(2, len(word) + 1):
        ids.setdefault(word[:n], len(ids))
    path.write_text(json.dumps(content))
    assert tokens_of(converted(folder), text, "--no-bos") == [ids[word]]


@pytest.mark.parametrize("options", [(False, None), (False, True), (True, False)], ids=str)
def test_word_pieces_that_keep_case_or_accents(folder, options):
    with_tokenizer(folder, word_pieces(*options))
    assert tokens_of(converted(folder), corpus()) == tokens_by_its_file(folder, corpus())


def test_a_tokenizer_saved_for_training_generates(folder):
    (tokenizer := TOKENIZERS["llama"]()).add_eos_token = True
    with_tokenizer(folder, tokenizer)
    *prompt, end = tokens_by_its_file(folder, "the miller")
    assert end == tokenizer.eos_token_id
    assert tokens_of(file := converted(folder), "the miller") == prompt
    options = "-p", "the miller", "-n", 8, "--ignore-eos", "--no-display-prompt", "--temp", 0
    assert run("llama-completion", "-m", file, *options, "-t", 1).strip()


def test_a_gguf_source_keeps_its_eos_only_if_it_pools(tmp_path):
    def describe(writer):
        gguf_models.describe_llama(writer)
        writer.add_add_eos_token(True)

    shapes = gguf_models.llama_shapes().items()
    tensors = {name: gguf_models.weights(shape, "float32") for name, shape in shapes}
    source = gguf_models.save(tmp_path / "model.gguf", tensors, describe)
    nqk.quantize_file(source, out := tmp_path / "out.gguf", "Q8_0")
    assert tokens_of(out, "w1") == tokens_of(source, "w1")[:-1]
    run("llama-completion", "-m", out, "-p", "w1", "-n", 1, "-t", 1)
    nqk.quantize_file(source, out, "Q8_0", override_kv={"llama.pooling_type": 3}, force=True)
    assert tokens_of(out, "w1") == tokens_of(source, "w1")


def test_the_names_of_rules_are_llama_cpps():
    source = in_checkout("src/llama-vocab.cpp").read_text(encoding="utf-8")
    assert set(re.findall(r'tokenizer_pre == "(.+?)"', source)) == RULE_NAMES


def tokens_of_a_chat(file):
    """Those that llama-completion gives the model for one message."""
    options = "--jinja", "--single-turn", "-p", "hi", "-n", "1", "-t", "1", "--verbose-prompt"
    log = run("llama-completion", "-m", file, *options, last_words="n_keep =", stream="stderr")
    return [*map(int, re.findall(r" (\d+) -> '", log))]


@pytest.mark.parametrize("has_bos", [True, False])
def test_the_bos_of_deepseek_r1_distill(folder, has_bos):
    """Its tokenizer.json adds none, and its config.json names the end token as the BOS."""
    start, end, *roles = (
        f"<\uff5c{name}\uff5c>".replace(" ", "\u2581")
        for name in ("begin of sentence", "end of sentence", "User", "Assistant")
    )
    (tokenizer := TOKENIZERS["qwen2"]()).add_tokens([end, start], special_tokens=True)
    tokenizer.add_tokens(roles)
    save_case(folder, "qwen2", bos_token_id=tokenizer.convert_tokens_to_ids(end))
    tokenizer.save_pretrained(folder)
    template = in_checkout("models/templates/deepseek-ai-DeepSeek-R1-Distill-Llama-8B.jinja")
    settings = {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": has_bos}
    settings |= {"bos_token": {"__type": "AddedToken", "content": start} if has_bos else None}
    settings |= {"eos_token": end, "pad_token": end, "unk_token": None}
    settings |= {"chat_template": template.read_text(encoding="utf-8")}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    # transformers 4 reads this setting from the file, and 5 only from its caller.
    loaded = transformers.AutoTokenizer.from_pretrained(folder, add_bos_token=has_bos)
    assert tokens_of(file := converted(folder), AWKWARD) == loaded.encode(AWKWARD)
    chat = loaded.apply_chat_template(
        [{"role": "user", "content": "hi"}], add_generation_prompt=True
    )
    assert chat["input_ids"].count(loaded.convert_tokens_to_ids(start)) == has_bos
    assert tokens_of_a_chat(file) == chat["input_ids"]


@pytest.mark.parametrize("kind", ["llama-bpe", "qwen2", "smollm", "gemma", "llama", "bert"])
def test_a_fine_tunes_new_tokens(folder, kind):
    tokenizer = TOKENIZERS[kind]()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|user|>", "[TOOL]"]})
    tokenizer.add_tokens(["<think>", "zebra"])
    with_tokenizer(folder, tokenizer)
    assert len(tokenizer) < SIZE  # The embedding is padded.
    text = "[TOOL]<|user|><think>zebra" if kind == "llama" else "a<|user|>b <think> zebra\n[TOOL]c"
    text += " ZEBRA" * (kind == "bert")
    expected = tokens_by_its_file(folder, text)
    assert {*range(len(tokenizer) - 4, len(tokenizer))} <= {*expected}
    assert tokens_of(converted(folder), text) == expected


def test_llama_cpp_stops_at_every_end_token(folder):
    tokenizer = TOKENIZERS["qwen2"]()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<done>", "<over>", "<|im_end|>"]})
    with_tokenizer(folder, tokenizer)
    ends = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<done>", "<over>"])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    options = "-m", converted(folder), "-p", "a", "--verbose"
    log = run("llama-tokenize", *options, last_words="max token length", stream="stderr")
    assert {*map(int, re.findall(r"EOG token += (\d+)", log))} == {*ends, tokenizer.eos_token_id}


@pytest.mark.parametrize("has_prefix", [True, False])
def test_only_a_sentencepiece_model(folder, has_prefix):
    save_case(folder, "llama 2")
    (folder / "tokenizer.json").unlink()
    symbols = {} if has_prefix else {"user_defined_symbols": "<table>"}
    (folder / "tokenizer.model").write_bytes(data := sentencepiece_model(**symbols))
    settings = {"eos_token": "</s>", "pad_token": "<pad>", "add_prefix_space": has_prefix}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "added_tokens.json").write_text(json.dumps({"<pad>": SIZE}))  # with no embedding
    proto, text = ModelProto.FromString(data), corpus() + "a<table>the"
    proto.normalizer_spec.add_dummy_prefix = has_prefix
    model = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
    assert tokens_of(converted(folder), text) == model.encode(text, add_bos=True)


@pytest.mark.parametrize("kind", ["gpt-2", "qwen2", "bert"])
def test_only_the_older_files(folder, kind):
    with_tokenizer(folder, tokenizer := TOKENIZERS[kind]())
    expected = tokens_by_its_file(folder, AWKWARD)
    (folder / "tokenizer.json").unlink()
    tokenizer.backend_tokenizer.model.save(str(folder))
    assert tokens_of(converted(folder), AWKWARD) == expected


def _normalized(normalizer):
    tokenizer = TOKENIZERS["smollm"]()
    tokenizer.backend_tokenizer.normalizer = normalizer
    return tokenizer


def _overgrown():
    (tokenizer := TOKENIZERS["qwen2"]()).add_tokens([f"word{n}" for n in range(100)])
    return tokenizer


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: split_by(r"\p{N}{1,2}|\s+"), r"\p{N}{1,2}"),
        (lambda: byte_level(pre_tokenizers.Punctuation(), use_regex=True), "Punctuation"),
        (byte_level, "patterns none"),
        (lambda: _normalized(normalizers.Lowercase()), "Lowercase"),
        (_overgrown, "none for the tokenizer's 'word"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_not_match(folder, make, cause):
    with_tokenizer(folder, make())
    with pytest.raises(CheckpointError, match=re.escape(cause)):
        converted(folder)
