"""Small trained tokenizers of each kind, saved by transformers as a model's would be."""

import io
import json
import random
from functools import cache

import sentencepiece
import tokenizers
import transformers
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Regex, pre_tokenizers, processors
from tokenizers.pre_tokenizers import ByteLevel, Split
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.tokenization_utils_base import generate_merges

AWKWARD = """\
It's the miller's DOG, isn't it?  They'RE sure we'll go; I'd say "no"... (HTTPServer, iPhone)

def area(r):\r
\t    return 3.14159265 * r**2  # $1,234,567.89 <= x^2 | ~y `z` a/b;//
/        if x:\x20\x20\x20

Naïve École ÉTÉ, Straße; Привет МИР! 你好。日本語のテキスト ٣٤٥٦ 20261228
🙂👍🏽 €5 «ok»  end"""
SIZE = 1024
_CASED = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]{0}[\p{Ll}\p{Lm}\p{Lo}\p{M}]{1}"
_WORDS = [_CASED.replace("{0}", a).replace("{1}", b) for a, b in ("*+", "+*")]
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TEKKEN = "|".join(_WORDS) + r"|\p{N}" + _REST
O200K = "".join(f"{w}(?i:'s|'t|'re|'ve|'m|'ll|'d)?|" for w in _WORDS) + r"\p{N}{1,3}" + _REST
MARKS = {"bos_token": "<s>", "eos_token": "</s>"}


@cache
def corpus():
    """Scraps of the text in a random order, which put every class beside every other."""
    draw = random.Random(0)
    starts = draw.choices(range(len(AWKWARD)), k=2000)
    return AWKWARD * 8 + "".join(AWKWARD[at : at + draw.randint(1, 6)] for at in starts)


@cache
def _byte_pairs():
    """Trained without splitting, so that a wrong cut gives other tokens."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
    options = {"initial_alphabet": ByteLevel.alphabet(), "special_tokens": [*MARKS.values()]}
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=SIZE - 40, max_token_length=6, show_progress=False, **options
    )
    tokenizer.train_from_iterator([corpus()], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return {"vocab": model["vocab"], "merges": list(map(tuple, model["merges"]))}


@cache
def sentencepiece_model(kind="bpe", **options):
    model = io.BytesIO()
    usual = {"byte_fallback": True, "normalization_rule_name": "identity", "split_digits": True}
    usual |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus().replace("🙂", "").splitlines()),
        model_writer=model,
        model_type=kind,
        vocab_size=SIZE - 40,
        hard_vocab_limit=False,
        minloglevel=2,
        **usual | options,
    )
    return model.getvalue()


def _pieces():
    model = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
    ids = {model.IdToPiece(id): id for id in range(model.GetPieceSize())}
    scores = {piece: model.GetScore(id) for piece, id in ids.items()}
    return {"vocab": ids, "merges": generate_merges(ids, scores)}


def byte_level(*steps, adds_bos=False, use_regex=False, **options):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(**_byte_pairs(), **options))
    last = ByteLevel(add_prefix_space=False, use_regex=use_regex)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    if adds_bos:
        template = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **MARKS)


def split_by(pattern, **options):
    return byte_level(Split(Regex(pattern), "isolated"), **options)


def _of_class(name):
    marks = MARKS | {"unk_token": None, "pad_token": None}
    return lambda: getattr(transformers, name)(**_byte_pairs(), **marks)


def word_pieces(lowercase=True, strip_accents=None):
    trainee = tokenizers.BertWordPieceTokenizer(lowercase=lowercase, strip_accents=strip_accents)
    trainee.train_from_iterator([corpus().replace("🙂", "")], 500, show_progress=False)
    ids = trainee.get_vocab()
    ids |= {f"[unused{id}]": id for id in range(len(ids), SIZE - 40)}
    return transformers.BertTokenizer(ids, do_lower_case=lowercase, strip_accents=strip_accents)


def _unigram():
    model = sentencepiece_model("unigram", byte_fallback=False)
    model = sentencepiece.SentencePieceProcessor(model_proto=model)
    vocab = [(model.IdToPiece(id), model.GetScore(id)) for id in range(model.GetPieceSize())]
    vocab += [(f"<spare{id}>", -99.0) for id in range(len(vocab), SIZE - 40)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram(vocab, unk_id=0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    ends = [("<s>", 1), ("</s>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **MARKS)


def _normalizing_unigrams(name, marks, **options):
    """With SentencePiece's usual table of characters, as XLM-RoBERTa's and T5's have."""
    data = sentencepiece_model("unigram", byte_fallback=False, normalization_rule_name="nmt_nfkc")
    model = ModelProto.FromString(data)
    vocab = [(mark, 0.0) for mark in marks] + [(p.piece, p.score) for p in model.pieces[3:]]
    vocab += [(f"<spare{id}>", -99.0) for id in range(len(vocab), SIZE - 40)]
    table = model.normalizer_spec.precompiled_charsmap
    return getattr(transformers, name)(vocab, _spm_precompiled_charsmap=table, **options)


def _roberta():
    """Its ids start as the real one's do, since positions depend on the padding token's."""
    pairs = _byte_pairs()
    tokens = dict.fromkeys(("<s>", "<pad>", "</s>", "<unk>", *pairs["vocab"]))
    ids = {token: id for id, token in enumerate(tokens)}
    return transformers.RobertaTokenizer(ids, pairs["merges"])


def _modernbert():
    """It has runs of spaces as added tokens, and one mark between two texts."""
    tokenizer = byte_level(use_regex=True)
    tokenizer.pad_token = "</s>"
    tokenizer.add_tokens([" " * count for count in (4, 3, 2)])
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B </s>", [("<s>", 0), ("</s>", 1)]
    )
    return tokenizer


FOR_ENCODERS = {
    "roberta": _roberta,
    "xlm-roberta": lambda: _normalizing_unigrams(
        "XLMRobertaTokenizer", ("<s>", "<pad>", "</s>", "<unk>", "<mask>")
    ),
    "modernbert": _modernbert,
    "t5": lambda: _normalizing_unigrams("T5Tokenizer", ("<pad>", "</s>", "<unk>"), extra_ids=8),
}
_GEMMA_MARKS = MARKS | {"pad_token": "<unk>", "mask_token": "<unk>", "add_bos_token": True}
TOKENIZERS = {
    "gpt-2": _of_class("GPT2Tokenizer"),
    "qwen2": _of_class("Qwen2Tokenizer"),
    "qwen35": _of_class("Qwen3_5Tokenizer"),
    "smollm": lambda: byte_level(pre_tokenizers.Digits(True), use_regex=True),
    "llama-bpe": lambda: split_by(TikTokenConverter().pattern, adds_bos=True, ignore_merges=True),
    "dbrx": lambda: byte_level(Split(Regex(TikTokenConverter().pattern), "removed", invert=True)),
    "tekken": lambda: split_by(TEKKEN, adds_bos=True, ignore_merges=True),
    "gpt-4o": lambda: split_by(O200K),
    "llama": lambda: transformers.LlamaTokenizer(**_pieces(), add_bos_token=True, legacy=True),
    "gemma": lambda: transformers.GemmaTokenizer(**_pieces(), **_GEMMA_MARKS),
    "bert": word_pieces,
    "unigram": _unigram,
}


def tokens_by_its_file(folder, text):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
