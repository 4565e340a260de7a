"""Finds the text that a chat template puts around each turn, by rendering chats of markers."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from nqk._containers.gguf.release.probe import Chat, rendered

SYSTEM = "Zq7SystemZq7"
"""Stands in the text for the system prompt."""

_TURN = re.compile(r"Zq7Turn(\d)Zq7")
# transformers' own tag renders as Jinja's `with` does.
_GENERATION = re.compile(r"(\{%[-+]?\s*(?:end)?)generation\b")
_LENGTHS = 1, 3, 5


class Gaps(NamedTuple):
    """The text between a chat's messages. Some templates treat the last question differently."""

    start: str
    start_if_last: str
    before_answer: str
    before_question: str
    before_last_question: str
    prompt: str
    """After the last question."""


class Turns(NamedTuple):
    plain: Gaps
    with_system: Gaps
    ending: str
    """What follows an answer that ends the chat."""


def find_turns(template: str, marks: Mapping[str, str]) -> Turns | None:
    """None if the template fails, or writes text that changes from turn to turn."""
    system = [{"role": "system", "content": SYSTEM}]
    chats = [[*first, *_chat(length)] for first in ([], system) for length in _LENGTHS]
    *texts, answered = rendered(_GENERATION.sub(r"\1with", template), marks, [*chats, _chat(2)])
    if not (plain := _gaps(texts[: len(_LENGTHS)])):
        return None
    with_system = _gaps(texts[len(_LENGTHS) :])
    if not (with_system and SYSTEM in "".join(with_system)):  # It then opens the first question.
        opening = f"{SYSTEM}\n\n"
        with_system = plain._replace(
            start=plain.start + opening, start_if_last=plain.start_if_last + opening
        )
    return Turns(plain, with_system, (_between(answered, 2) or [""])[-1])


def _chat(length: int) -> Chat:
    roles = "user", "assistant"
    return [{"role": roles[n % 2], "content": f"Zq7Turn{n}Zq7"} for n in range(length)]


def _between(text: str, length: int) -> list[str]:
    """The text around the messages, or nothing unless each comes once and in order."""
    parts = _TURN.split(text)
    return parts[::2] if parts[1::2] == list(map(str, range(length))) else []


def _gaps(texts: list[str]) -> Gaps | None:
    one, two, three = map(_between, texts, _LENGTHS)
    if not (one and three):
        return None
    start, answer, question, second_answer, last_question, prompt = three
    if (one[1], second_answer, two) != (prompt, answer, [start, answer, last_question, prompt]):
        return None
    return Gaps(start, one[0], answer, question, last_question, prompt)
