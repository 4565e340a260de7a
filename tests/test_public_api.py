"""public_api.txt has one line for each thing that users may depend on.

A failure prints the lines to add or remove. Removing one breaks somebody's program.
"""

import argparse
import dataclasses
import inspect
import pkgutil
from importlib import import_module
from pathlib import Path

import gguf

import nqk
import nqk.compat
from nqk._cli.parser import build_parser

PINNED = Path(__file__).with_name("public_api.txt").read_text(encoding="utf-8").splitlines()
NEED_TORCH = "nqk.compat.bitsandbytes", "nqk.compat.torch"


def signature(function):
    """Without annotations, whose text differs among versions of Python and NumPy."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def class_lines(name, kind):
    if issubclass(kind, Exception):
        yield f"{name} is a {kind.__base__.__name__}"
        return
    members = set(dir(kind))
    if dataclasses.is_dataclass(kind):
        members |= {field.name for field in dataclasses.fields(kind)}
    # Keyword-only fields have no order, and each gets its own line below.
    parameters = signature(kind).parameters.values()
    yield f"{name}{inspect.Signature([p for p in parameters if p.kind != p.KEYWORD_ONLY])}"
    for member in sorted(members):
        if not member.startswith("_"):
            yield from value_lines(f"{name}.{member}", getattr(kind, member, None))


def value_lines(name, value):
    if not callable(value) or not value.__module__.startswith("nqk"):
        yield name
    elif inspect.isclass(value):
        yield from class_lines(name, value)
    else:
        yield f"{name}{signature(value)}"


def python_lines(*, with_torch):
    """The modules that import torch are checked among the hosts' tests."""
    drop_ins = [m.name for m in pkgutil.iter_modules(nqk.compat.__path__) if m.name[0] != "_"]
    names = ["nqk", "nqk.scalar", *(f"nqk.compat.{name}" for name in drop_ins)]
    for module in (import_module(n) for n in names if n.startswith(NEED_TORCH) == with_torch):
        for name in module.__all__:
            # The installed gguf decides which of these there are; tests/compat/ checks them.
            if name not in gguf.GGMLQuantizationType.__members__:
                yield from value_lines(f"{module.__name__}.{name}", getattr(module, name))


def command_lines(parser):
    yield f"$ {parser.prog}"
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                if f"$ {command.prog}" in PINNED:  # A command is free to change until it is listed.
                    yield from command_lines(command)
        elif not isinstance(action, argparse._HelpAction):
            value = {0: "", "?": " [VALUE]"}.get(action.nargs, " VALUE")
            words = [flag + value for flag in action.option_strings]
            for word in words or [action.metavar or action.dest]:
                yield f"$ {parser.prog} {word}"


def assert_pinned(actual, pinned):
    changes = [f"- {line}" for line in pinned if line not in actual]
    changes += [f"+ {line}" for line in actual if line not in pinned]
    assert not changes, "\n".join(["tests/public_api.txt is out of date:", *changes])


def test_names_signatures_and_fields():
    pinned = [line for line in PINNED if not line.startswith(("$", *NEED_TORCH))]
    assert_pinned(list(python_lines(with_torch=False)), pinned)


def test_commands_and_flags():
    pinned = [line for line in PINNED if line.startswith("$")]
    assert_pinned(list(command_lines(build_parser())), pinned)


def test_the_package_shows_only_its_public_names():
    assert dir(nqk) == sorted([*nqk.__all__, "__version__"])
