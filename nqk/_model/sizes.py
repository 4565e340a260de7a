"""Sizes as people write them: 4500000000, 4.5GB or 512 MiB."""

import numbers
import re
from fractions import Fraction

from nqk._errors import OptionError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(i?))?b?", re.ASCII)


def parse_size(size: object, option: str) -> int:
    """A number of bytes. As in llama-gguf-split, M and G alone are powers of 1000."""
    count = 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().lower())):
        number, prefix, is_binary = match.groups()
        unit = (1024 if is_binary else 1000) ** (" kmgt".index(prefix or " "))
        count = int(Fraction(number) * unit) if prefix or number.isdecimal() else 0
    elif isinstance(size, numbers.Real) and not isinstance(size, bool) and size % 1 == 0:
        count = int(size)  # type: ignore[call-overload]
    if count <= 0:
        raise OptionError(
            f"{option}: {size!r} is not a size; give a number of bytes, or one with a unit,"
            " such as 4.5GB or 800MiB"
        )
    return count
