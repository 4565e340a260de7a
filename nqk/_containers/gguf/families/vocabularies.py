"""How llama.cpp splits text before it merges bytes, and which tokens it knows by name."""

import re
from collections.abc import Sequence
from typing import NamedTuple


class Rule(NamedTuple):
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    whole_words: bool = False
    """Whether a piece that is a token is taken whole, whatever the merges would make of it."""
    adds_bos: bool = False
    originals: tuple[str, ...] | None = None
    """The patterns of tokenizer.json, where llama.cpp's only come near them."""


_ANY_CASE_ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_ASCII_ENDING = "'(?:[dDmMsStT]|[lL]{2}|[rRvV][eE])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s+(?!\S)|\s+"
GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|{_SPACES}"
_CASES = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
# llama.cpp knows no other letter's case.
_ASCII_CASES = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
# llama.cpp puts no space in a range of characters.
_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+"
_CODER = r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+"


def _by_lines(word: str, digits: int, after_signs: str = "", signs: str = _SIGNS) -> str:
    """The form that GPT-4 began: short numbers, and line ends kept with what they follow."""
    number = r"\p{N}" if digits == 1 else rf"\p{{N}}{{1,{digits}}}"
    return rf"{word}|{number}|{signs}[\r\n{after_signs}]*|\s*[\r\n]+|{_SPACES}"


def _words(digits: int, letters: str = r"\p{L}", signs: str = _SIGNS) -> Rule:
    ours, original = (
        _by_lines(f"{ending}|{_LEAD}{letters}+", digits, signs=signs)
        for ending in (_ASCII_ENDING, _ANY_CASE_ENDING)
    )
    return Rule((ours,), originals=(original,))


def _cased_words(digits: int, *, with_endings: bool) -> Rule:
    def pattern(upper: str, lower: str, ending: str) -> str:
        end = ending if with_endings else ""
        word = f"{_LEAD}{upper}*{lower}+{end}|{_LEAD}{upper}+{lower}*{end}"
        return _by_lines(word, digits, "/")

    ours = pattern(*_ASCII_CASES, f"(?:{_ASCII_ENDING})?")
    return Rule((ours,), originals=(pattern(*_CASES, f"{_ANY_CASE_ENDING}?"),))


_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}",
)
_DEEPSEEK_SIGNS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+"
_CLAUSE = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_TEKKEN, _GPT4O = _cased_words(1, with_endings=False), _cased_words(3, with_endings=True)

# nqk writes the first name of each.
_NAMED_RULES = {
    "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 mpt olmo jais trillion granite-docling": Rule(
        (GPT2,)
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Rule((r"\p{N}", GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": _words(3)._replace(
        whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": _words(3),
    "glm4 glm5": _words(3)._replace(whole_words=True),
    "qwen2 deepseek-r1-qwen kormo megrez stablelm2 hunyuan f2llmv2 solar-open grok-2": _words(1),
    "qwen35": _words(1, r"[\p{L}\p{M}]", r" ?[^\s\p{L}\p{M}\p{N}]+"),
    "tekken pixtral": _TEKKEN._replace(whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": _GPT4O,
    "granite-embed-multi-97m inkling2": _GPT4O._replace(whole_words=True),
    "deepseek-coder": Rule(
        (*_CODER, _ASIAN, r"\p{N}"),
        originals=(*_CODER, "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", r"\p{N}"),
    ),
    "deepseek-llm": Rule(
        (r"[\r\n]", r"\s?[\p{Lu}\p{Ll}\p{Lt}]+", _DEEPSEEK_SIGNS, r"\s+\z", _ASIAN, r"\p{N}+")
    ),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": Rule(_DEEPSEEK_V3),
    "bloom poro-chat gpt3-finnish": Rule((_CLAUSE,)),
    "viking": Rule((_CLAUSE, r"\p{N}")),
    "falcon": Rule((r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}")),
    "default": Rule((r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}")),
}
RULES = {name: rule for names, rule in _NAMED_RULES.items() for name in names.split()}
"""By the value of tokenizer.ggml.pre."""
_OTHER_RULES = """
    afmoe bailingmoe bailingmoe2 chameleon cohere2moe domyn-edge domyn-small exaone-moe flint gemma4
    granite-embed-multi-311m jais-2 jina-de jina-es jina-v1-en jina-v2-code jina-v2-de jina-v2-es
    k2-horizon kimi-k2 laguna llada-moe minicpm5 mmbert modern-bert nemotron-3.5-embed roberta-bpe
    sarvam-moe seed-coder soprano spark2_5 superbpe tekken-num3 tiny_aya ufakzeka whitespace youtu
    zonos3
"""
RULE_NAMES = frozenset((*RULES, *_OTHER_RULES.split()))
"""All that llama.cpp loads."""

NEEDED_TO_STRIP = {"<unk>", "<s>", "</s>", "<|endoftext|>"}
PHI3 = re.compile(r"(?i)(phi)-?(3)")
"""By this word in a model's name, llama.cpp strips spaces, or fails if it lacks those tokens."""

END_MARKS = (
    *("</s>", "<EOT>", "<end_of_turn>", "<|end|>", "<|end_of_text|>", "<|endoftext|>"),
    *("<|eom_id|>", "<|eot_id|>", "<|im_end|>", "<|return|>", "<|call|>", "<eos>", "<turn|>"),
    *("<|tool_response>", "<end_of_utterance>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
)
"""llama.cpp ends a turn at these, and takes them for control tokens whatever the file says."""

_SPELLINGS = "'(?i:[sdmt]|ll|ve|re)", "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_ENDINGS = re.compile("|".join(map(re.escape, _SPELLINGS)))


def rules_for(patterns: Sequence[str]) -> list[str]:
    """The names of the rules that cut text as these patterns of a tokenizer.json do."""
    escaped = (p.replace("\r", r"\r").replace("\n", r"\n").replace("}{1}", "}") for p in patterns)
    spelled = tuple(_ENDINGS.sub(_ANY_CASE_ENDING, pattern) for pattern in escaped)
    named = _NAMED_RULES.items()
    return [names.split()[0] for names, r in named if (r.originals or r.patterns) == spelled]
