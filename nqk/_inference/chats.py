"""Writes a file's texts and chats as the model saw them in training, special tokens included."""

import random
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby

from nqk._inference.records import Passage
from nqk._inference.templates import as_plain_text, rendered
from nqk._inference.text import Text
from nqk._inference.tokens import Tokenizer

# No text holds a lone surrogate. So one can break up a token's spelling, which then stays text.
_GUARD = "\udfff"


def prepared(text: Text, tokenizer: Tokenizer) -> tuple[str, Tokenizer]:
    """Renders the text and its chats as one string. Returns it with the tokenizer to use."""
    longest_first = sorted(filter(None, tokenizer.spellings), key=len, reverse=True)
    special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
    passages, notes = [_unless_templated(p, special) for p in text.passages], tokenizer.notes
    if not tokenizer.template and any(passage.messages for passage in passages):
        notes += (
            f"The model has no chat template, so the chats in {text.path} were read as plain text.",
        )
        passages = [Passage(text=as_plain_text(p)) if p.messages else p for p in passages]
    chats = _written(replace(text, passages=passages), tokenizer, special)
    whole = "".join(_joined(passages, chats, special))
    # Corpora such as WikiText spell it for rare words, and llama-perplexity reads that as text.
    if (unknown := tokenizer.marks.get("unk_token")) and unknown not in (
        tokenizer.marks.get(name) for name in ("bos_token", "eos_token")
    ):
        whole = whole.replace(unknown, _GUARD.join(unknown))
    encode = partial(_encode, tokenizer, special)
    return whole, replace(tokenizer, encode=encode, notes=notes)


def _unless_templated(passage: Passage, special: re.Pattern[str]) -> Passage:
    """A prompt that starts with a special token has been through the template already."""
    contents = [message["content"] for message in passage.messages]
    if len(contents) == 2 and (start := special.match(contents[0])):
        is_marked = special.search(contents[0], start.end()) or special.search(contents[1])
        return Passage(text="".join(contents)) if is_marked else passage
    return passage


def _written(text: Text, tokenizer: Tokenizer, special: re.Pattern[str]) -> dict[int, str]:
    """Enough of the chats, by their numbers among the passages."""

    def guarded(chat: Passage) -> Passage:
        guard = partial(special.sub, lambda spelling: _GUARD.join(spelling[0]))
        return replace(chat, messages=[m | {"content": guard(m["content"])} for m in chat.messages])

    if not (numbers := [n for n, passage in enumerate(text.passages) if passage.messages]):
        return {}
    enough = text.enough
    if text.is_spread:
        random.Random(0).shuffle(numbers)
    if len(numbers) < len(text.passages):  # Chats keep their share of a mixed file.
        enough = max(enough, 4 * sum(text.passages[number].size for number in numbers))
    named = {"default": tokenizer.template, "tool_use": tokenizer.tool_template}
    templates = {name: template for name, template in named.items() if template}
    chats = [guarded(text.passages[number]) for number in numbers]
    return dict(zip(numbers, rendered(chats, templates, tokenizer.marks, enough), strict=False))


def _joined(
    passages: list[Passage], chats: dict[int, str], special: re.Pattern[str]
) -> Iterator[str]:
    """A blank line parts records, unless their special tokens do."""
    record = ""
    for number, passage in enumerate(passages):
        yield chats.get(number, passage.text)
        record = record[-100:] + passage.text  # A piece may end inside a spelling.
        if passage.ends_record:
            is_last, end = number == len(passages) - 1, record.rstrip()[-100:]
            is_closed = special.search(end) and not special.split(end)[-1]
            yield "" if is_last or is_closed or passage.messages else "\n\n"
            record = ""


def _encode(tokenizer: Tokenizer, special: re.Pattern[str], text: str) -> list[int]:
    ids: list[int] = []
    for is_guarded, parts in groupby(special.split(text), lambda part: _GUARD in part):
        if is_guarded:
            ids += tokenizer.encode("".join(parts).replace(_GUARD, ""))
        elif tokenizer.encode_special:
            ids += tokenizer.encode_special("".join(parts))
        else:
            for part in filter(None, parts):
                is_special = part in tokenizer.spellings
                ids += [tokenizer.spellings[part]] if is_special else tokenizer.encode(part)
    return ids
