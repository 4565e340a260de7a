"""What calibration needs of a tokenizer."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Tokenizer:
    # Adds no BOS or EOS, and reads the spelling of a special token as plain text.
    encode: Callable[[str], list[int]]
    # The BOS id, if every sequence starts with it.
    first: int | None
    # The control, unknown and unused ids, which sampling must never draw.
    special: frozenset[int]
    notes: tuple[str, ...] = ()
