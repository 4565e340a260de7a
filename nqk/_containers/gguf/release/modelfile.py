"""Ollama's Modelfile for a GGUF file: its chat template in Go's syntax, and its stop tokens."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from nqk._containers.gguf.families.vocabularies import RULES
from nqk._containers.gguf.metadata import Metadata, decoded, first_integer, first_string
from nqk._containers.gguf.release.probe import DATE
from nqk._containers.gguf.release.turns import SYSTEM, Turns, find_turns
from nqk._errors import CheckpointError

UNTRANSLATED = (
    "The Modelfile has no TEMPLATE, since the model's chat template fails on a plain chat or"
    " changes from turn to turn. llama.cpp reads the template in the GGUF file."
)

_PREFIX = "tokenizer.ggml."
_CONTROL, _USER_DEFINED = 3, 4
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_ACTIONS = {SYSTEM: "$.System", DATE: "currentDate"}
_ESCAPES = {"\n": r"\n", '"': r"\"", "\\": r"\\"}
# Ollama also lists system prompts among the messages, and a chat that it cuts short may begin with
# an answer. An answer that comes last is one to be continued.
_TEMPLATE = """\
{{- $previous := "" }}
{{- range $i, $_ := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 }}
{{- if ne .Role "system" }}
{{- if eq $previous "" }}%(start)s{{ end }}
{{- if eq .Role "assistant" }}%(answer)s
{{- else if eq $previous "assistant" }}%(question)s
{{- else if ne $previous "" }}{{ "\\n\\n" }}
{{- end }}
{{- .Content }}
{{- $previous = .Role }}
{{- end }}
{{- end }}
{{- if ne $previous "assistant" }}%(prompt)s{{ end }}"""


def modelfile(metadata: Metadata, files: Sequence[str]) -> tuple[str, list[str]]:
    """The text for a Modelfile that lies beside the files, and notes on what it lacks."""
    for name in (name for name in files if not name.isprintable() or name != name.rstrip()):
        raise CheckpointError(f"a Modelfile cannot spell the name {name!r}; rename the file")
    tokens = dict(enumerate(_list(metadata, "tokens", str)))
    named = {
        name: tokens.get(id, "")
        for name in ("bos", "eos", "eot", "eom")
        if (id := first_integer(metadata, f"{_PREFIX}{name}_token_id")) is not None
    }
    marks = {f"{name}_token": named.get(name, "") for name in ("bos", "eos")}
    template = first_string(metadata, "tokenizer.chat_template")
    turns = find_turns(template, marks) if template else None
    lines = [f"FROM ./{name}" for name in files]
    stops = [named.get(name, "") for name in ("eos", "eot", "eom")]
    if turns:
        added = marks["bos_token"] if _adds_bos(metadata) else ""
        lines.append(f'TEMPLATE """{_go_template(turns, added)}"""')
        kinds = enumerate(_list(metadata, "token_type", int))
        special = [tokens.get(id, "") for id, kind in kinds if kind in (_CONTROL, _USER_DEFINED)]
        # An answer may close with several tokens, of which the first also closes its reasoning.
        if not any(stop and stop in turns.plain.before_question for stop in stops):
            stops.insert(0, _end_of_turn(turns, special))
    # A parameter has no escapes. Ollama also stops at the file's EOS, however that is spelled.
    spellable = (s for s in stops if s.strip() and s.isprintable() and not s.startswith('"'))
    lines += (f'PARAMETER stop "{stop}"' for stop in dict.fromkeys(spellable))
    lines += _sampling(metadata)
    return "\n".join(lines) + "\n", [UNTRANSLATED] * bool(template and not turns)


def _list(metadata: Metadata, key: str, kind: type) -> list[Any]:
    values = decoded(metadata, _PREFIX + key)
    return values if isinstance(values, list) and values and type(values[0]) is kind else []


def _adds_bos(metadata: Metadata) -> bool:
    """Whether the tokenizer puts a BOS first, so that the template must not write a second."""
    if (given := decoded(metadata, f"{_PREFIX}add_bos_token", first=True)) is not None:
        return bool(given)
    rule = RULES.get(first_string(metadata, f"{_PREFIX}pre") or "")
    is_sentencepiece = first_string(metadata, f"{_PREFIX}model") in ("llama", "gemma4")
    return is_sentencepiece or bool(rule and rule.adds_bos)


def _end_of_turn(turns: Turns, special: Sequence[str]) -> str:
    """The special token that follows an answer, or else the line that does."""
    following = turns.ending.strip() or turns.plain.before_question.strip()
    first = (token for token in special if token.strip() and following.startswith(token))
    return max(first, key=len, default=following.partition("\n")[0])


def _go_template(turns: Turns, added_bos: str) -> str:
    def piece(name: str) -> str:
        prefix = added_bos if name.startswith("start") else ""
        texts = (
            getattr(gaps, name).removeprefix(prefix) for gaps in (turns.with_system, turns.plain)
        )
        return _either("$.System", *map(_actions, texts))

    return _TEMPLATE % {
        "start": _either("$last", piece("start_if_last"), piece("start")),
        "answer": _either("$last", piece("prompt"), piece("before_answer")),
        "question": _either("$last", piece("before_last_question"), piece("before_question")),
        "prompt": piece("prompt"),
    }


def _either(condition: str, one: str, other: str) -> str:
    return one if one == other else "{{ if %s }}%s{{ else }}%s{{ end }}" % (condition, one, other)  # noqa: UP031


def _actions(text: str) -> str:
    """The model's text goes into string constants, so nothing in it is read as a command."""
    parts = filter(None, re.split(f"({SYSTEM}|{DATE})", text))
    return "".join("{{ " + (_ACTIONS.get(part) or _quoted(part)) + " }}" for part in parts)


def _quoted(text: str) -> str:
    """In ASCII, since Ollama drops the characters that Go does not know as printable."""

    def escaped(match: re.Match[str]) -> str:
        code = ord(match[0])
        return _ESCAPES.get(match[0]) or (rf"\u{code:04x}" if code < 1 << 16 else rf"\U{code:08x}")

    return '"' + re.sub(r'[^ -~]|["\\]', escaped, text) + '"'


def _sampling(metadata: Metadata) -> Iterator[str]:
    for key, name in _SAMPLING.items():
        value = decoded(metadata, f"general.sampling.{key}")
        if type(value) is (int if key == "top_k" else float) and 0 <= value < 2**31:
            yield f"PARAMETER {name} {round(value, 6)}"
