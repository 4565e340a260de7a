"""Turns the library's options into flags, for the parser and for messages."""

import argparse
import shlex
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from nqk._errors import printable
from nqk._model.options import Option, Options
from nqk._model.publisher import Recipe

_FLAGS = {"tensor_types": "--tensor-type", "executor": "--scheduler"}
_WITH_COMMAS = "format", "size", "bits", "types", "prune_layers"


def spelled(name: str, value: object = None) -> str:
    """An option, and perhaps its value, as a command line has them."""
    flag = _FLAGS.get(name) or f"--{'no-' * (value is False)}{name.replace('_', '-')}"
    return flag if isinstance(value, bool | None) else f"{flag} {value}"


def as_command(source: str, destination: str, options: dict[str, Any]) -> Recipe:
    """The command line that gives `quantize_file` these arguments."""
    words = [f"./{name}" if name.startswith("-") else name for name in (source, destination)]
    for name, value in options.items():
        for flag, text in _flags(name, value):
            words += [f"{flag}={text}"] if text.startswith("-") else filter(None, [flag, text])
    return Recipe("sh", shlex.join(["nqk", "quantize", *words]))


def _flags(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, bool):
        yield spelled(name, value), ""
    elif name in _WITH_COMMAS:
        yield spelled(name), ",".join(map(str, value))
    else:
        for item in value if isinstance(value, tuple) else [value]:
            is_file_of_rules = name == "tensor_types" and isinstance(item, Path)
            yield spelled("tensor_type_file" if is_file_of_rules else name), _text(name, item)


def _text(name: str, item: Any) -> str:
    if not isinstance(item, tuple):
        return str(item)
    key, value = item
    if name == "override_kv":
        value = f"{type(value).__name__}:{str(value).lower() if type(value) is bool else value}"
    return f"{key}={value}"


def add_flags(parser: Any, group: type[Options]) -> None:
    """Adds a flag for each option of the group. Only those that are given reach the result."""
    if group.title:
        parser = parser.add_argument_group(group.title, group.about or None)
    for name, default, option in group.declared():
        details: dict[str, Any] = {"metavar": option.value, "type": partial(_parsed, option)}
        if option.value is None:
            action = "store_true" if default is False else argparse.BooleanOptionalAction
            details = {"action": action}
        elif option.value.startswith("["):
            details |= {"metavar": option.value.strip("[]"), "nargs": "?", "const": True}
        elif option.repeats:
            details["action"] = "extend"
        elif option.several:
            details["action"] = "append"
        details["help"] = option.help + "; may be repeated" * option.repeats
        if option.help:
            dest = option.joins or name
            parser.add_argument(spelled(name), dest=dest, default=argparse.SUPPRESS, **details)


def _parsed(option: Option, text: str) -> Any:
    try:
        value = tuple(map(option.parse, text.split(","))) if option.several else option.parse(text)
    except ValueError as error:  # argparse would replace its message.
        cause = f"{text!r} is not a valid number" if option.parse in (int, float) else str(error)
        raise argparse.ArgumentTypeError(printable(cause)) from None
    return [value] if option.repeats and not isinstance(value, list) else value
