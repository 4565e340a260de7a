"""Byte-level BPE, which GGUF calls "gpt2", with the splitting rules of llama.cpp."""

from collections.abc import Callable
from typing import NamedTuple

import tokenizers
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split


class Rule(NamedTuple):
    # Each cuts the pieces that the one before it left.
    patterns: tuple[str, ...]
    # Whether a piece that is a token is taken whole, whatever the merges would make of it.
    whole_words: bool = False
    adds_bos: bool = False


_ANY_CASE_ENDING = "'(?:[dDmMsStT]|[lL]{2}|[rRvV][eE])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = rf"'(?:[dmst]|ll|[rv]e)| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|{_SPACES}"
# llama.cpp knows the case of ASCII letters only.
_UPPER, _LOWER = r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+"  # llama.cpp puts no space in such a range.


def _by_lines(word: str, digits: int, after_signs: str = "") -> tuple[str]:
    """The form that GPT-4 began: short numbers, and line ends kept with what they follow."""
    return (rf"{word}|\p{{N}}{{1,{digits}}}|{_SIGNS}[\r\n{after_signs}]*|\s*[\r\n]+|{_SPACES}",)


_WORD = rf"{_ANY_CASE_ENDING}|{_LEAD}\p{{L}}+"
_FAMILIES = {
    "default": Rule((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 mpt olmo jais trillion granite-docling": Rule(
        (_GPT2,)
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Rule((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 pixtral": Rule(
        _by_lines(_WORD, 3), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe": Rule(_by_lines(_WORD, 3)),
    "qwen2 deepseek-r1-qwen kormo megrez stablelm2 hunyuan": Rule(_by_lines(_WORD, 1)),
    "tekken": Rule(_by_lines(_CASED_WORD, 1, "/"), whole_words=True, adds_bos=True),
    "deepseek-coder": Rule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}")),
}
# By the value of tokenizer.ggml.pre.
RULES = {name: rule for names, rule in _FAMILIES.items() for name in names.split()}


def byte_pair_encoder(
    ids: dict[str, int], merges: list[str], rule: Rule
) -> Callable[[str], list[int]]:
    """Raises ValueError if the merges do not fit the vocabulary."""
    # llama.cpp drops a byte that has no token, but merges nothing across it.
    end = max(ids.values(), default=-1) + 1
    absent = {byte: end for byte in ByteLevel.alphabet() if byte not in ids}
    # Of a repeated merge, llama.cpp keeps the first rank.
    pairs = [merge.partition(" ")[::2] for merge in dict.fromkeys(merges)]
    for left, right in pairs:
        if not (left in ids and right in ids and left + right in ids):
            merge = f"{left} {right}".strip()
            raise ValueError(f"the merge {merge!r} does not join two tokens into a third")
    model = tokenizers.models.BPE(ids | absent, pairs, ignore_merges=rule.whole_words)
    tokenizer = tokenizers.Tokenizer(model)
    splits = [Split(tokenizers.Regex(pattern), "isolated") for pattern in rule.patterns]
    tokenizer.pre_tokenizer = Sequence(
        [*splits, ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    return lambda text: [id for id in tokenizer.encode(text).ids if id != end]
