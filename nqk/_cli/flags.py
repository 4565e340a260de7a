"""Turns the library's options into flags, for the parser and for messages."""

import argparse
from functools import partial
from typing import Any

from nqk._errors import printable
from nqk._model.options import Option, Options

_FLAGS = {"tensor_types": "--tensor-type", "executor": "--scheduler"}


def spelled(name: str, value: object = None) -> str:
    """An option, and perhaps its value, as a command line has them."""
    flag = _FLAGS.get(name) or f"--{'no-' * (value is False)}{name.replace('_', '-')}"
    return flag if isinstance(value, bool | None) else f"{flag} {value}"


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
        details["help"] = option.help + "; may be repeated" * option.repeats
        if option.help:
            dest = option.joins or name
            parser.add_argument(spelled(name), dest=dest, default=argparse.SUPPRESS, **details)


def _parsed(option: Option, text: str) -> Any:
    try:
        value = option.parse(text)
    except ValueError as error:  # argparse would replace its message.
        cause = f"{text!r} is not a valid number" if option.parse in (int, float) else str(error)
        raise argparse.ArgumentTypeError(printable(cause)) from None
    return [value] if option.repeats and not isinstance(value, list) else value
