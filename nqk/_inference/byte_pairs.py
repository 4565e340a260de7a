"""BPE by a list of merges: of bytes, which GGUF calls "gpt2", and of characters, "gemma4"."""

from collections.abc import Callable

import tokenizers
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

from nqk._containers.gguf.families.vocabularies import Rule


def byte_pair_encoder(
    ids: dict[str, int], merges: list[str], rule: Rule
) -> Callable[[str], list[int]]:
    """Raises ValueError if the merges do not fit the vocabulary."""
    # llama.cpp drops a byte that has no token, but merges nothing across it.
    end = max(ids.values(), default=-1) + 1
    absent = {byte: end for byte in ByteLevel.alphabet() if byte not in ids}
    model = tokenizers.models.BPE(ids | absent, _pairs(ids, merges), ignore_merges=rule.whole_words)
    tokenizer = tokenizers.Tokenizer(model)
    splits = [Split(tokenizers.Regex(pattern), "isolated") for pattern in rule.patterns]
    tokenizer.pre_tokenizer = Sequence(
        [*splits, ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    return lambda text: [id for id in tokenizer.encode(text).ids if id != end]


def character_pair_encoder(ids: dict[str, int], merges: list[str]) -> Callable[[str], list[int]]:
    """A character with no token becomes its bytes' tokens."""
    model = tokenizers.models.BPE(ids, _pairs(ids, merges), byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = Split(tokenizers.Regex(r"\n+"), "isolated")
    return lambda text: list(tokenizer.encode(text.replace(" ", "\u2581")).ids)


def _pairs(ids: dict[str, int], merges: list[str]) -> list[tuple[str, str]]:
    # Of a repeated merge, llama.cpp keeps the first rank.
    pairs = [merge.partition(" ")[::2] for merge in dict.fromkeys(merges)]
    for left, right in pairs:
        if not (left in ids and right in ids and left + right in ids):
            merge = f"{left} {right}".strip()
            raise ValueError(f"the merge {merge!r} does not join two tokens into a third")
    return pairs
