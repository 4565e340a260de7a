"""Cuts a user's text into the sequences that a model is run on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nqk._errors import keyword

Tokens = NDArray[np.int64]

MOST_CHARACTERS_IN_A_TOKEN = 32


@dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[str], list[int]]
    """Adds no BOS or EOS, and reads the spelling of a special token as plain text."""
    first: int | None
    """The BOS id, if every sequence starts with it."""
    special: frozenset[int]
    """The control, unknown and unused ids, which sampling must never draw."""
    notes: tuple[str, ...] = ()
    template: str | None = None
    """The chat template."""
    spellings: Mapping[str, int] = field(default_factory=dict)
    """The special tokens, as the template writes them."""
    marks: Mapping[str, str] = field(default_factory=dict)
    """The special tokens that the chat template knows by name, such as bos_token."""
    tool_template: str | None = None
    """The template for chats that have tools, if it is another."""
    encode_special: Callable[[str], list[int]] | None = None
    """Reads special tokens' spellings too. Without it, the text between them is encoded apart."""


def spread_samples(
    text: str, path: Path, tokenizer: Tokenizer, samples: int, context: int
) -> Tokens:
    """Sequences from all over the text, so that every part of a mixed text is heard."""
    needed, piece = samples * context, context * MOST_CHARACTERS_IN_A_TOKEN
    tokens = []
    if len(text) > 2 * samples * piece:  # Tokenizing all of it would take time and memory.
        pieces = (text[start : start + piece] for start in _spread(len(text), piece, samples))
        tokens = tokenizer.encode("".join(pieces))
    if len(tokens) < needed:
        tokens = tokenizer.encode(text)
    if len(tokens) < needed:
        fewer = len(tokens) // context
        advice = (
            f"pass {keyword('samples')} {fewer:d}"
            if fewer
            else f"lower {keyword('samples')} and {keyword('context')}"
        )
        raise ValueError(
            f"{path} has {len(tokens):,} tokens, and {samples:,} samples of {context:,} need"
            f" {needed:,}; add text, or {advice}"
        )
    return _sequences(tokens, _spread(len(tokens), context, samples), context, tokenizer)


def leading_chunks(
    text: str, path: Path, tokenizer: Tokenizer, chunks: int | None, context: int
) -> Tokens:
    """The sequences that llama-perplexity would score."""
    # A chunk to spare keeps the cut, where tokens may differ, away from those that are scored.
    needed = len(text) if chunks is None else (chunks + 1) * context
    tokens = tokenizer.encode(start := text[: needed * MOST_CHARACTERS_IN_A_TOKEN])
    if len(tokens) < needed and len(start) < len(text):
        tokens = tokenizer.encode(text)
    if tokenizer.first is not None and tokens[:1] != [tokenizer.first]:
        tokens = [tokenizer.first, *tokens]
    if len(tokens) < context:
        raise ValueError(
            f"{path} has {len(tokens):,} tokens, and one chunk needs {context:,};"
            f" add text, or lower {keyword('context')}"
        )
    starts = range(0, len(tokens) - context + 1, context)[:chunks]
    return _sequences(tokens, list(starts), context, tokenizer)


def _spread(total: int, length: int, count: int) -> list[int]:
    return [(total - length) * number // max(count - 1, 1) for number in range(count)]


def _sequences(tokens: list[int], starts: list[int], context: int, tokenizer: Tokenizer) -> Tokens:
    sequences = np.array([tokens[start : start + context] for start in starts], np.int64)
    if tokenizer.first is not None:
        sequences[:, 0] = tokenizer.first
    return sequences
