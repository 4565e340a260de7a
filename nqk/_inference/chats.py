"""Writes conversations as the model knows them, by its own chat template."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

from nqk._inference.text import Chat, TextError
from nqk._inference.tokens import Tokenizer

# No text holds a lone surrogate. So one can stand for a special token, and the last can break up
# a token's spelling in a message, which stays text.
_FIRST_STAND_IN, _GUARD = 0xD800, "\udfff"
_STAND_IN = re.compile("([\ud800-\udffe])")


def prepared(
    passages: Sequence[str | Chat], tokenizer: Tokenizer, path: Path
) -> tuple[str, Tokenizer]:
    """One text, and the tokenizer that reads it."""
    if not any(isinstance(passage, Chat) for passage in passages):
        return "\n\n".join(map(str, passages)), tokenizer
    if not tokenizer.template:
        note = f"The model has no chat template, so the messages in {path} were read as plain text."
        return "\n\n".join(map(str, passages)), replace(tokenizer, notes=(*tokenizer.notes, note))
    longest_first = sorted(tokenizer.spellings, key=len, reverse=True)
    special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
    used: dict[int, str] = {}

    def stand_in(spelling: re.Match[str]) -> str:
        return used.setdefault(tokenizer.spellings[spelling[0]], chr(_FIRST_STAND_IN + len(used)))

    def written(chat: Chat) -> str:
        messages = [
            m | {"content": special.sub(lambda s: _GUARD.join(s[0]), m["content"])}
            for m in chat.messages
        ]
        try:
            texts, _ = render_jinja_template(
                [messages], chat_template=tokenizer.template, **tokenizer.marks
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise TextError(
                f"{chat.place}: the model's chat template refuses it: {error}"
            ) from None
        return special.sub(stand_in, texts[0]).replace(_GUARD, "")

    text = "".join(written(p) if isinstance(p, Chat) else f"{p}\n\n" for p in passages)
    ids = {character: id for id, character in used.items()}

    def encode(text: str) -> list[int]:
        parts = filter(None, _STAND_IN.split(text))
        return [
            id for part in parts for id in ([ids[part]] if part in ids else tokenizer.encode(part))
        ]

    return text, replace(tokenizer, encode=encode)
