"""Options of `quantize_file`. Each is declared once, and the command line reads its flag here."""

import numbers
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields
from fractions import Fraction
from inspect import get_annotations
from pathlib import Path
from typing import Any, ClassVar

from nqk._errors import OptionError, keyword, whole_number
from nqk._formats import ROW

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(i?))?b?", re.ASCII)

Convert = Callable[[Any, str], Any]
"""Takes a value and its option's name, and returns the value checked and in its usual form."""


@dataclass(frozen=True)
class Option:
    help: str
    """The flag's help. If it is empty, no flag is made."""
    value: str | None
    """What the help calls its value, in brackets if that may be left out. None for a switch."""
    convert: Convert | None = None
    parse: Callable[[str], Any] = str
    """From the text on a command line to a value."""
    repeats: bool = False
    several: bool = False
    """Whether a release takes several values, with commas or by repeating the flag."""
    joins: str | None = None
    """Another option, among whose values its own count in the order of the command line."""


def option(default: Any, help: str = "", value: str | None = None, **details: Any) -> Any:
    """A field of an `Options` class."""
    return field(default=default, metadata={"option": Option(help, value, **details)})


@dataclass(frozen=True, kw_only=True)
class Options:
    """A group of options. None stands for any option's default."""

    title: ClassVar[str] = ""
    about: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for name, default, declared in self.declared(inherited=True):
            if (value := getattr(self, name)) is None:
                value = default
            elif declared.convert and value is not default:
                value = declared.convert(value, name)
            object.__setattr__(self, name, value)

    @classmethod
    def declared(cls, *, inherited: bool = False) -> list[tuple[str, Any, Option]]:
        """Each option's name, default and declaration. Those of a base class are its own group."""
        own = (f for f in fields(cls) if inherited or f.name in get_annotations(cls))
        return [(f.name, f.default, f.metadata["option"]) for f in own if f.metadata]

    def given(self) -> Iterator[str]:
        """Yields the names of the options that are set."""
        for name, default, _ in self.declared():
            value = getattr(self, name)
            if value != default and (value is not False or default is True):
                yield name

    def inputs(self) -> list[Path]:
        """The input files that the options name."""
        return []


def as_path(value: Any, name: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        kind = type(value).__name__
        raise TypeError(f"{keyword(name)} must be a path, not {kind}; save it, and name the file")
    if not os.fspath(value):
        raise OptionError(f"{keyword(name)}: the file's name is empty")
    return Path(value)


def as_names(value: Any, name: str) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(each, str) for each in names):
        raise TypeError(f"{keyword(name)} must be a name or a list of names, not {value!r:.80}")
    return names


def having(method: str, wanted: str) -> Convert:
    def convert(value: Any, name: str) -> Any:
        if value and not hasattr(value, method):
            raise TypeError(f"{keyword(name)} must be {wanted}, not {value!r:.80}")
        return value

    return convert


def at_least(least: int) -> Convert:
    def convert(value: Any, name: str) -> int:
        if (number := whole_number(value, name)) < least:
            raise OptionError(f"{keyword(name)} must be at least {least}, not {number}")
        return number

    return convert


def positive_up_to(most: float) -> Convert:
    def convert(value: Any, name: str) -> float:
        if not (isinstance(value, numbers.Real) and 0 < float(value) <= most):
            raise OptionError(f"{keyword(name)} must be above 0 and at most {most}, not {value!r}")
        return float(value)

    return convert


def as_size(size: object, name: str) -> int:
    """Parses 4.5GB or 512 MiB as bytes. As in llama-gguf-split, M and G alone count 1000s."""
    count = 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().lower())):
        number, prefix, is_binary = match.groups()
        unit = (1024 if is_binary else 1000) ** (" kmgt".index(prefix or " "))
        count = int(Fraction(number) * unit) if prefix or number.isdecimal() else 0
    elif isinstance(size, numbers.Real) and not isinstance(size, bool) and size % 1 == 0:
        count = int(size)  # type: ignore[call-overload]
    if count <= 0:
        raise OptionError(
            f"{keyword(name)}: {size!r} is not a size; give a number of bytes, or one with a unit,"
            " such as 4.5GB or 800MiB"
        )
    return count


def _group_size(text: str) -> int:
    if text.lower() in ("row", str(ROW)):
        return ROW
    if not (text.isdecimal() and int(text)):
        raise ValueError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


@dataclass(frozen=True, kw_only=True)
class GroupOptions(Options):
    """The group size and zero points of integer formats, for safetensors and ONNX."""

    title = "groups of weights"

    block: int | str | None = option(
        None,
        "the group size: how many weights share a scale, or 'row' (default: 32 for int4, else row)",
        "N",
        parse=_group_size,
    )
    symmetric: bool | None = option(
        None, "store no zero points, or store them (default: what servers load; float8 has none)"
    )
    search_scales: bool = option(False, "for integers: slower, with less error")
