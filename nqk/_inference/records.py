"""Turns a record in OpenAI's, ShareGPT's or Alpaca's layout into a chat, or takes its text."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from nqk._errors import CheckpointError

Message = dict[str, Any]
"""As chat templates take it. Its `role` and `content` are strings."""

DEEPEST = 64
TOO_DEEP = f"is nested too deeply; the limit is {DEEPEST} levels"
MEND_RECORD = "mend or remove that record"

# Each group has the names under which datasets keep one thing.
_TEXT = ("text", "content")
_TURNS = ("messages", "conversations", "conversation")
_SYSTEM = ("system", "system_prompt")
_QUESTION = ("instruction", "prompt", "question", "query", "input", "context")
_ANSWER = ("output", "completion", "response", "answer", "chosen")
_TOOLS = ("tools", "functions")
_REASONING = ("reasoning_content", "thinking", "reasoning")
FIELDS = {*_TEXT, *_TURNS, *_SYSTEM, *_QUESTION, *_ANSWER, *_TOOLS, *_REASONING}
FIELDS |= {"history", "documents", "chat_template_kwargs"}
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_PART_TEXT = ("text", "refusal", "thinking", "content")
_MEDIA = re.compile("image|audio|video|^file$")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


@dataclass(frozen=True)
class Passage:
    """A piece of text, or a chat if it has messages."""

    place: str = ""
    text: str = ""
    ends_record: bool = True
    messages: list[Message] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)
    """What else the chat template is given, such as `tools`."""

    @cached_property
    def size(self) -> int:
        return len(str((self.messages, self.variables)) if self.messages else self.text)


def field_name(name: str) -> str:
    return name.strip().lower()


def passage_of(place: str, record: Any) -> Passage:
    """A chat wins over a `text` beside it, which was written for some other model's template."""
    if not isinstance(record, dict):
        raise CheckpointError(f'{place} is not an object with a "text" field; {MEND_RECORD}')
    fields = {field_name(key): value for key, value in record.items()}
    if messages := _messages(place, fields):
        variables = _variables(place, fields)
        _check(place, [messages, variables])
        return Passage(place, messages=messages, variables=variables)
    if isinstance(text := _first(fields, _TEXT), str) and "role" not in fields:
        if isinstance(prompt := _first(fields, _QUESTION), str) and prompt.strip() not in text:
            text = f"{prompt}\n\n{text}"
        _check(place, text)
        return Passage(place, _unix_lines(text))
    if text is None and (fields.keys() & {*_TEXT, *_TURNS} or not any(fields.values())):
        return Passage(place)
    raise without_layout(place, list(record))


def without_layout(place: str, names: list[str]) -> CheckpointError:
    return CheckpointError(
        f'{place} has no "text" field that is a string, and no "messages", "conversations",'
        ' "prompt" with "completion", or "instruction" with "output"; its fields:'
        f" {json.dumps(names, ensure_ascii=False):.200}; rename them, or save plain text"
    )


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if fields.get(name) not in (None, "", [])), None)


def _parsed(value: Any) -> Any:
    """Tables, and OpenAI's tool calls, keep lists and objects as JSON in a string."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(value), list | dict):
                return parsed
    return value


def _listed(place: str, fields: dict[str, Any], *names: str) -> list[Any]:
    value = _parsed(_first(fields, names)) or []
    if not isinstance(value, list | dict):
        name = next(name for name in names if fields.get(name))
        raise CheckpointError(
            f'{place} has a "{name}" field that is not a JSON list; {MEND_RECORD}'
        )
    return value if isinstance(value, list) else [value]


def _variables(place: str, fields: dict[str, Any]) -> dict[str, Any]:
    options = _parsed(fields.get("chat_template_kwargs")) or {}
    tools = list(map(_parsed, _listed(place, fields, *_TOOLS)))
    documents = _listed(place, fields, "documents")
    if not all(isinstance(value, dict) for value in (options, *tools)):
        raise CheckpointError(
            f'{place} has "tools" or "chat_template_kwargs" that are not objects; {MEND_RECORD}'
        )
    lists = {
        "tools": [_function(tool) if "name" in tool else tool for tool in tools],
        "documents": [each if isinstance(each, dict) else {"text": each} for each in documents],
    }
    return options | {name: values for name, values in lists.items() if values}


def _function(described: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {k: v for k, v in described.items() if k != "type"}}


def _messages(place: str, fields: dict[str, Any]) -> list[Message]:
    def turns(role: str, said: Any) -> list[Message]:
        items = listed if isinstance(listed := _parsed(said), list) and listed else [said]
        if not all(map(_is_turn, items)):
            items = [] if said in (None, []) else [{"role": role, "content": said}]
        return [_message(place, item) for item in items]

    found, answer = [_message(place, m) for m in _listed(place, fields, *_TURNS)], None
    if not found:
        asked = [fields[name] for name in _QUESTION if _first(fields, (name,)) is not None]
        asked = [said for said in asked if str(said).strip()]
        is_pair = fields.keys() & _ANSWER and fields.keys() & _QUESTION
        if not is_pair or (
            _first(fields, _ANSWER) is None and (not asked or _first(fields, _TEXT))
        ):
            return []
        # A column may hold the instruction again, inside some other model's template.
        asked[1:] = [more for more in asked[1:] if f"\n{asked[0]}\n" not in str(more)]
        for pair in _listed(place, fields, "history"):
            is_two = isinstance(pair, list) and len(pair) == 2
            earlier = zip(("user", "assistant"), pair, strict=True) if is_two else ()
            found += [t for said in earlier for t in turns(*said)] or [_message(place, pair)]
        said = asked[0] if len(asked) == 1 else "\n\n".join(_content(place, a) for a in asked)
        found += turns("user", said)
        answer = _first(fields, _ANSWER)
    elif found[-1]["role"] != "assistant":  # Otherwise such a column repeats that turn or rates it.
        answer = _first(fields, _ANSWER)
    reply = turns("assistant", answer)
    if found and found[-1] in reply[:-1]:  # The answer repeats the chat before it.
        found, reply = max(found, reply[:-1], key=len), reply[-1:]
    found += reply
    if (reasoning := _first(fields, _REASONING)) and found and found[-1]["role"] == "assistant":
        found[-1].setdefault("reasoning_content", _content(place, reasoning))
    for system in turns("system", _first(fields, _SYSTEM)) if found else ():
        if found[0]["role"] != "system":
            found.insert(0, system)
        elif system["content"] not in found[0]["content"]:  # Templates take only one.
            found[0]["content"] = f"{system['content']}\n\n{found[0]['content']}"
    return found


def _is_turn(item: Any) -> bool:
    keys = set(map(field_name, item)) if isinstance(item, dict) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "text", "tool_calls"})


def _message(place: str, message: Any) -> Message:
    given = message.items() if isinstance(message, dict) else ()
    fields = {field_name(key): value for key, value in given if value not in (None, [])}
    role = fields.pop("role", None) or fields.pop("from", None)
    said = [fields.pop(name) for name in ("content", "value", "text", "refusal") if name in fields]
    calls = _listed(place, fields, "tool_calls", "function_call")
    reasoning = _first(fields, _REASONING)
    if not isinstance(role, str) or not (said or calls or reasoning or "content" in message):
        raise CheckpointError(
            f'{place} has a message without a "role" and a "content" that are text; {MEND_RECORD}'
        )
    role, content = field_name(role).replace("-", "_"), "".join(_content(place, s) for s in said)
    if role in ("function_call", "tool_call"):
        role, called = "assistant", _parsed(content)
        if all(map(_is_call, called := called if isinstance(called, list) else [called])):
            calls, content = calls + called, ""
    if not all(map(_is_call, calls)):
        raise CheckpointError(
            f'{place} has a tool call without a function\'s "name"; {MEND_RECORD}'
        )
    fields = {k: v for k, v in fields.items() if k not in ("tool_calls", "function_call")}
    fields |= {"tool_calls": list(map(_call, calls))} if calls else {}
    fields |= {"reasoning_content": _content(place, reasoning)} if reasoning else {}
    return {"role": _ROLES.get(role, role), "content": _unix_lines(content)} | fields


def _content(place: str, said: Any) -> str:
    """Pictures and sounds are left out. A number or a tool's result is written as JSON."""
    if isinstance(said, str):
        return said
    _check(place, said)
    if isinstance(said, list) and all(isinstance(p, dict) and "type" in p for p in said):
        parts = (part for part in said if not _MEDIA.search(str(part["type"])))
        texts = (next((p[k] for k in _PART_TEXT if p.get(k) is not None), p) for p in parts)
        return "".join(_content(place, text) for text in texts)
    return json.dumps(said, ensure_ascii=False, default=str)


def _is_call(call: Any) -> bool:
    function = call.get("function", call) if isinstance(call, dict) else None
    return isinstance(function, dict) and "name" in function


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """Templates take the arguments as an object."""
    call = {"type": "function"} | call if "function" in call else _function(call)
    arguments = _parsed(call["function"].get("arguments") or {})
    return call | {"function": call["function"] | {"arguments": arguments}}


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _check(place: str, value: Any, depth: int = 0) -> None:
    if isinstance(value, str):
        if not value.isascii() and (half := _SURROGATE.search(value)):
            raise CheckpointError(
                f"{place} has \\u{ord(half[0]):x}, which is half of a surrogate pair; {MEND_RECORD}"
            )
    elif isinstance(value, list | dict):
        if depth > DEEPEST:
            raise CheckpointError(f"{place} {TOO_DEEP}; {MEND_RECORD}")
        for item in value if isinstance(value, list) else (*value, *value.values()):
            _check(place, item, depth + 1)
