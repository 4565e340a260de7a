"""Types by tensor name, as `--tensor-type` and `--tensor-type-file` give them."""

import re
from pathlib import Path

from nqk._errors import OptionError
from nqk._inference.text import decoded_file


def split_rule(text: str) -> tuple[str, str]:
    pattern, _, type_name = text.rpartition("=")
    if not pattern or not type_name:
        raise OptionError(f"{text!r} is not REGEX=TYPE, such as attn_v=q8_0")
    return pattern, type_name


def read_rules(path: Path) -> list[tuple[str, str]]:
    """As in llama-quantize, any white space parts one rule from the next."""
    rules: list[tuple[str, str]] = []
    for number, line in enumerate(decoded_file(path).replace("\ufeff", "").splitlines(), 1):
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
            f"--tensor-type: {pattern} is not a regular expression: {error}"
        ) from None
