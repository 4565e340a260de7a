"""Renders a few chats with a model's Jinja template, in a process with limits.

The template is a stranger's program. This file needs only jinja2, so that it starts quickly.
"""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from typing import Any

DATE = "Zq7DateZq7"
"""Stands in the text where the template writes today's date."""

_SECONDS, _MOST_BYTES, _LONGEST_TEXT = 20, 800_000_000, 100_000

Chat = Sequence[Mapping[str, str]]


def rendered(template: str, marks: Mapping[str, str], chats: Sequence[Chat]) -> list[str]:
    """Each chat's text, which is empty if the template fails. A user's last turn gets a prompt."""
    with suppress(subprocess.SubprocessError):
        done = subprocess.run(
            [sys.executable, "-P", __file__],
            input=json.dumps([template, marks, chats]).encode(),
            capture_output=True,
            timeout=_SECONDS,
            check=True,
        )
        return list(json.loads(done.stdout))
    return [""] * len(chats)


def _now(format: str) -> str:
    return DATE if "%d" in format and "%Y" in format else date.today().strftime(format)


def _main() -> None:
    """The settings and functions are those that transformers gives a template."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    if sys.platform != "win32":
        import resource

        for limit, most in (resource.RLIMIT_DATA, _MOST_BYTES), (resource.RLIMIT_CPU, _SECONDS):
            with suppress(ValueError):  # The limit is lower already.
                resource.setrlimit(limit, (most, most))
    source, marks, chats = json.load(sys.stdin)
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
    template, texts = environment.from_string(source), []
    # `raise_exception` is left undefined, so that calling it raises.
    given: dict[str, Any] = marks | {"strftime_now": _now, "tools": None, "documents": None}
    for chat in chats:
        text, is_asked = "", chat[-1]["role"] == "user"
        with suppress(Exception):  # A template may raise anything.
            text = template.render(given, messages=chat, add_generation_prompt=is_asked)
            text.encode()  # Raises for half of a surrogate pair.
            texts.append(text if len(text) <= _LONGEST_TEXT else "")
            continue
        texts.append("")
    json.dump(texts, sys.stdout)


if __name__ == "__main__":
    _main()
