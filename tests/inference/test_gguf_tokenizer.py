"""A GGUF file's tokenizer gives the ids of llama-tokenize."""

import json
import random
import subprocess
from functools import cache

import gguf
import pytest
import tokenizers
from tokenizers.pre_tokenizers import ByteLevel

from devtools.gguf_models import describe_llama, save
from devtools.llama_cpp import in_checkout, program
from nqk._containers.gguf.families.vocabularies import RULES
from nqk._containers.gguf.model import GgufModel
from nqk._errors import CheckpointError
from nqk._inference.gguf_tokenizer import gguf_tokenizer

pytestmark = [pytest.mark.torch, pytest.mark.llama_cpp]

Kind = gguf.TokenType
SAMPLE = """\
 It's the miller's DOG, isn't it?  They'RE sure we'll go; I'd say "no"... (HTTPServer, iPhone)

def area(r):\r
\t    return 3.14159265 * r**2  # $1,234,567.89 <= x^2 | ~y `z` a/b;//
/        if x:\x20\x20\x20

Naïve École ÉTÉ cafe\u0301s, Straße; Привет МИР! 你好。日本語のテキスト 한국어 हिन्दी ٣٤٥٦ ½²
🙂👍🏽 \u00a0\u00a0x\u3000\u2003y\u2028\u200d\x85\x0b\x0c\x1c\x04 \u2581 '\u017f €5 «ok»
<s> </s> <|im_end|> <think> <think>ing a<think><think>b wholeword <0x41> w1 w12
"""
ADDED = {
    "<think>": Kind.USER_DEFINED,
    "nk>ing a": Kind.USER_DEFINED,
    "<|im_end|>": Kind.USER_DEFINED,
    "<spare>": Kind.UNUSED,
}
MARKS = {"<unk>": Kind.UNKNOWN, "<s>": Kind.CONTROL, "</s>": Kind.CONTROL}


@cache
def text():
    """The sample, and scraps of it in a random order, which put every class beside every other."""
    draw = random.Random(0)
    starts = draw.choices(range(len(SAMPLE)), k=3000)
    return SAMPLE + "".join(SAMPLE[at : at + draw.randint(1, 6)] for at in starts) + "  "


@cache
def trained(byte_level):
    """Trained without splitting, so that a wrong cut gives other tokens."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    corpus, alphabet = text().replace(" ", "\u2581").replace("🙂", "").replace("\n", ""), []
    if byte_level:
        tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
        corpus, alphabet = text().replace("\x04", ""), set(ByteLevel.alphabet()) - {"\u0104"}
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=2500, initial_alphabet=list(alphabet), max_token_length=6, show_progress=False
    )
    tokenizer.train_from_iterator([corpus], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), [" ".join(pair) for pair in model["merges"]]


def vocabulary(kinds, words):
    kinds = kinds | {word: Kind.NORMAL for word in words if word not in kinds} | ADDED
    return {"tokens": list(kinds), "token_type": [int(kind) for kind in kinds.values()]}


def byte_pairs(**fields):
    words, merges = trained(byte_level=True)
    listed = vocabulary(MARKS, [*words, "\u0120wholeword"])
    return {"model": "gpt2", "merges": merges + merges[:50], "bos_token_id": 1} | listed | fields


def sentence_pieces(tied=1, **fields):
    """Each score is shared by `tied` tokens."""
    in_bytes = {f"<0x{byte:02X}>": Kind.BYTE for byte in range(256)}
    spaces = ["\u2581" * length for length in range(2, 9)]
    listed = vocabulary(MARKS | in_bytes, trained(byte_level=False)[0] + spaces)
    scores = [-float(id // tied) for id in range(len(listed["tokens"]))]
    return {"model": "llama", "scores": scores} | listed | fields


def write(folder, fields):
    def describe(writer):
        describe_llama(writer)
        for key in [key for key in writer.kv_data[0] if key.startswith("tokenizer.")]:
            del writer.kv_data[0][key]
        for name, value in fields.items():
            if value is not None:
                kind = gguf.GGUFValueType.get_type(value)
                kind = kind.UINT32 if kind == kind.INT32 else kind
                writer.add_key_value(f"tokenizer.ggml.{name}", value, kind)

    return save(folder / "model.gguf", {}, describe)


def load(path):
    return gguf_tokenizer(GgufModel(path).metadata, path)


def assert_same_ids(path):
    source = path.with_suffix(".txt")
    source.write_bytes(text().encode())
    options = ["--ids", "--no-escape", "--no-parse-special", "--log-disable"]
    command = [program("llama-tokenize"), "-m", path, "-f", source, *options]
    expected = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    tokenizer = load(path)
    start = [] if tokenizer.first is None else [tokenizer.first]
    assert start + tokenizer.encode(text()) == expected
    assert tokenizer.encode("") == []
    assert tokenizer.notes == ()


@pytest.mark.parametrize("pre", [*RULES, None])
def test_each_splitting_rule(tmp_path, pre):
    assert_same_ids(write(tmp_path, byte_pairs(pre=pre)))


@pytest.mark.parametrize(
    "name",
    [
        *("command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe"),
        *("llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
    ],
)
def test_the_cases_that_llama_cpp_tests_itself_on(name):
    path = in_checkout(f"models/ggml-vocab-{name}.gguf")
    cases, separator = path.with_suffix(".gguf.inp").read_bytes(), b"\n__ggml_vocab_test__\n"
    texts = map(bytes.decode, cases.removesuffix(separator).split(separator))
    lines = path.with_suffix(".gguf.out").read_text(encoding="utf-8").splitlines()
    tokenizer = load(path)
    assert [*map(tokenizer.encode, texts)] == [[*map(int, line.split())] for line in lines]
    assert tokenizer.notes == ()


def test_the_text_tells_the_rules_apart(tmp_path):
    names = {rule: name for name, rule in RULES.items()}.values()
    loaded = (load(write(tmp_path, byte_pairs(pre=name))) for name in names)
    assert len({(each.first, *each.encode(text())) for each in loaded}) == len(names)


@pytest.mark.parametrize(
    "fields",
    [
        {"pre": "llama-bpe", "add_bos_token": False},
        {"pre": "qwen2", "add_bos_token": True, "bos_token_id": 0},
        {"pre": "tekken", "bos_token_id": None, "token_type": None},
    ],
    ids=str,
)
def test_byte_pair_options(tmp_path, fields):
    assert_same_ids(write(tmp_path, byte_pairs(**fields)))


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tied": 300},
        {"scores": None},
        {"add_space_prefix": False},
        {"add_bos_token": False},
        {"bos_token_id": 2},
    ],
    ids=str,
)
def test_sentence_pieces(tmp_path, fields):
    assert_same_ids(write(tmp_path, sentence_pieces(**fields)))


def test_the_vocabulary_of_the_small_models(tmp_path):
    assert_same_ids(save(tmp_path / "model.gguf", {}, describe_llama))


@pytest.mark.parametrize("make", [byte_pairs, sentence_pieces])
def test_special_ids(tmp_path, make):
    fields = make()
    special = {fields["tokens"][id] for id in load(write(tmp_path, fields)).special}
    assert special == {*MARKS, "<|im_end|>", "<spare>"}


def test_an_unknown_rule_gets_a_note(tmp_path):
    tokenizer = load(write(tmp_path, byte_pairs(pre="next-year")))
    (note,) = tokenizer.notes
    assert "'next-year'" in note
    assert tokenizer.first is None
    assert tokenizer.encode(SAMPLE) == load(write(tmp_path, byte_pairs(pre="dbrx"))).encode(SAMPLE)


def test_tokens_that_no_text_spells_are_passed_over(tmp_path):
    tokens = [b"", b"\xff", b"", b"a", b"b", b"ab"]
    path = write(tmp_path, {"model": "gpt2", "tokens": tokens, "merges": ["a b"]})
    assert load(path).encode("aba") == [5, 3]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model": None}, "has no tokenizer"),
        ({"model": "no_vocab"}, "has no tokenizer"),
        ({"model": "t5"}, "of the kind 't5'"),
        ({"model": ["gpt2"]}, "of the kind"),
        ({"tokens": None}, "tokens is missing"),
        ({"tokens": [1, 2]}, "tokens has the wrong type"),
        ({"tokens": ["a", "b", "a"]}, "'a' is both 0 and 2"),
        ({"merges": None}, "merges is missing"),
        ({"merges": "a b"}, "merges has the wrong type"),
        ({"merges": ["ab"]}, "the merge 'ab'"),
        ({"merges": ["b a"]}, "the merge 'b a'"),
        ({"token_type": [1]}, "token_type has 1 values for 3 tokens"),
        ({"pre": 7}, "pre has the wrong type"),
        ({"add_bos_token": True, "bos_token_id": 3}, "BOS id is 3"),
        ({"model": "llama", "scores": [0.0, 0.0]}, "scores has 2 values for 3 tokens"),
        ({"model": "llama"}, "no token for '\u2581'"),
    ],
    ids=str,
)
def test_bad_metadata(tmp_path, fields, cause):
    sound = {"model": "gpt2", "tokens": ["a", "b", "ab"], "merges": ["a b"]}
    path = write(tmp_path, sound | fields)
    with pytest.raises(CheckpointError, match=cause) as raised:
        load(path).encode("ab")
    assert str(path) in str(raised.value)
