"""Runs a model's chat template. It is a stranger's program, so it gets a process with limits."""

import json
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from nqk._errors import CheckpointError
from nqk._inference.records import Message, Passage

_SECONDS, _SECONDS_FOR_A_CHARACTER = 3, 1e-5
_MOST_BYTES = 800_000_000
_ADDED_CHARACTERS, _GROWTH = 100_000, 10
_TOO_LONG = "builds a text far longer than the chat"
_MARK = "Zq7Zq7"
_USER, _ASSISTANT = ({"role": role, "content": "Hi"} for role in ("user", "assistant"))

Render = Callable[..., str]


def rendered(
    chats: Sequence[Passage], templates: Mapping[str, str], marks: Mapping[str, str], enough: int
) -> list[str]:
    """The texts of the first chats, until they have `enough` characters."""
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps((chats, dict(templates), dict(marks), enough)),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        check=False,
    )
    texts = [json.loads(line) for line in done.stdout.split(b"\n")[:-1]]
    if done.returncode:
        is_late = hasattr(signal, "SIGPROF") and done.returncode == -signal.SIGPROF
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "crashes"
        cause = f"runs past its limit of {_SECONDS} seconds" if is_late else cause
        place = chats[min(len(texts), len(chats) - 1)].place
        raise CheckpointError(
            f"{place}: the model's chat template {cause:.300}; mend that chat or the template, or"
            " use plain text"
        )
    return texts


def as_plain_text(chat: Passage) -> str:
    """Joins a chat's messages, for a model that has no chat template."""
    messages = _fitted(chat, lambda *_, **__: False).messages
    return "\n\n".join(filter(None, (message["content"] for message in messages)))


def _fitted(chat: Passage, shows: Callable[..., bool]) -> Passage:
    """What the template would drop or refuse moves into a message's content, or to another role."""
    variables, lists = dict(chat.variables), []
    for name in ("tools", "documents"):
        if name in variables and not shows(name):
            lists.append({"role": "system", "content": _json(variables.pop(name))})
    leading = chat.messages[0]["role"] in ("system", "developer")
    messages: list[Message] = []
    was_moved = False
    for given in (*chat.messages[:leading], *lists, *chat.messages[leading:]):
        message = _with_fields_shown(dict(given), shows)
        if message["role"] == "developer" and not shows("developer"):
            message["role"] = "system"
        if message["role"] not in ("user", "assistant") and not shows(message["role"]):
            message = {"role": "user", "content": message["content"]}
        is_moved = message["role"] != given["role"] or given in lists
        if messages and messages[-1]["role"] == message["role"] and (is_moved or was_moved):
            messages[-1]["content"] += "\n\n" + message["content"]  # Roles may have to alternate.
        else:
            messages.append(message)
        was_moved = is_moved
    return replace(chat, messages=messages, variables=variables)


def _with_fields_shown(message: Message, shows: Callable[..., bool]) -> Message:
    parts = [message["content"]]
    if "reasoning_content" in message and not shows("reasoning_content"):
        parts.insert(0, message.pop("reasoning_content"))
    if "tool_calls" in message and not shows("tool_calls"):
        calls = message.pop("tool_calls")
        if shows("tool_calls", _json):
            message["tool_calls"] = [_with_arguments(call, _json) for call in calls]
        else:
            parts += (_json(call["function"]) for call in calls)
    return message | {"content": "\n\n".join(filter(None, parts))}


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _with_arguments(call: dict[str, Any], form: Callable[[Any], Any]) -> dict[str, Any]:
    return call | {
        "function": call["function"] | {"arguments": form(call["function"]["arguments"])}
    }


def _shows(render: Render, name: str, form: Callable[[Any], Any] = dict) -> bool:
    """Whether the template writes a role, a field or a variable. `form` is that of arguments."""
    schema = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
    function = {"name": _MARK, "description": "F", "parameters": schema | {"required": ["a"]}}
    call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {"a": _MARK}}}
    calling = _ASSISTANT | {"content": "", "tool_calls": [_with_arguments(call, form)]}
    called = _ASSISTANT | {"tool_calls": [_with_arguments(call, lambda _: {})]}
    turn, usual = {"role": name, "content": _MARK}, [_USER, _ASSISTANT]
    trials: dict[str, tuple[list[Any], dict[str, Any]]] = {
        "tools": (usual, {"tools": [{"type": "function", "function": function}]}),
        "documents": (usual, {"documents": [{"title": "T", "text": _MARK}]}),
        "tool_calls": ([_USER, calling], {}),
        "reasoning_content": ([_USER, _ASSISTANT | {"reasoning_content": _MARK}], {}),
        "tool": ([_USER, called, turn | {"name": "f", "tool_call_id": call["id"]}], {}),
        "system": ([turn, *usual], {}),
        "developer": ([turn, *usual], {}),
    }
    messages, variables = trials.get(name, ([*usual, turn], {}))
    if name == "tool" and not _shows(render, "tool_calls"):
        messages[1] = _ASSISTANT
    with suppress(Exception):  # A template may raise anything.
        return _MARK in render(messages, **variables)
    return False


def _written(chat: Passage, render: Render, shows: Callable[..., bool]) -> str:
    with suppress(Exception):  # Some templates need more of a tool, such as an id for each call.
        fitted = _fitted(chat, shows)
        return render(fitted.messages, **fitted.variables)
    fitted = _fitted(chat, lambda name, *_: not name.startswith("tool") and shows(name))
    return render(fitted.messages, **fitted.variables)


def _limit(seconds: float) -> None:
    """Adds to the processor time that is left. Unlike an exception, the signal stops C code too."""
    if sys.platform != "win32":
        import resource

        left = signal.getitimer(signal.ITIMER_PROF)[0]
        signal.setitimer(signal.ITIMER_PROF, min(left + seconds, _SECONDS))
        with suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))


def _main() -> None:
    """Prints a line for each chat, or exits with the cause."""
    from transformers.utils.chat_template_utils import render_jinja_template

    def render(template: str, messages: list[Message], **variables: Any) -> str:
        given = marks | variables | {"chat_template": template}
        return str(render_jinja_template([messages], **given)[0][0])

    chats, templates, marks, enough = pickle.load(sys.stdin.buffer)
    renders = {name: partial(render, template) for name, template in templates.items()}
    shows = {name: cache(partial(_shows, render)) for name, render in renders.items()}
    _limit(_SECONDS)
    for chat in chats:
        name = "tool_use" if "tools" in chat.variables and "tool_use" in renders else "default"
        _limit(_SECONDS_FOR_A_CHARACTER * chat.size)
        try:
            text = _written(chat, renders[name], shows[name])
        except MemoryError:
            sys.exit(_TOO_LONG)
        except Exception as error:
            sys.exit(f"refuses it: {' '.join(str(error)[:1000].split())}")
        if len(text) > _ADDED_CHARACTERS + _GROWTH * chat.size:
            sys.exit(_TOO_LONG)
        print(json.dumps(text), flush=True)
        if (enough := enough - len(text)) <= 0:
            break


if __name__ == "__main__":
    _main()
