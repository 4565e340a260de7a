"""Types by tensor name, as patterns in an option or in a file."""

import re
from pathlib import Path

from nqk._errors import NO_SUCH_FILE, OptionError, keyword
from nqk._model.reading import read_text_file

Rule = tuple[str, str]
"""A regular expression, and the type of the tensors that it matches."""


def split_rule(text: str) -> Rule:
    pattern, _, type_name = text.rpartition("=")
    if not pattern or not type_name:
        raise OptionError(f"{text!r} is not REGEX=TYPE, such as attn_v=q8_0")
    return pattern, type_name


def read_rules(path: Path) -> list[Rule]:
    """Reads a file of rules. As in llama-quantize, any white space separates them."""
    if path.is_dir() or not path.exists():
        raise OptionError(
            f"{path} is a folder; name a file" if path.exists() else f"{path}: {NO_SUCH_FILE}"
        )
    rules: list[Rule] = []
    for number, line in enumerate(read_text_file(path).replace("\ufeff", "").splitlines(), 1):
        try:
            rules += map(split_rule, line.split())
        except OptionError as error:
            raise OptionError(f"{path}, line {number}: {error}") from None
    if not rules:
        raise OptionError(f"{path} is empty; it needs lines such as attn_v=q8_0")
    return rules


def compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.IGNORECASE)
    except (re.error, OverflowError, RecursionError) as error:
        raise OptionError(
            f"{keyword('tensor_types')}: {pattern} is not a regular expression: {error}"
        ) from None
