"""A model on disk, in the terms that transformers uses, whatever the kind of file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nqk._inference.tokens import Tokenizer

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Weight:
    name: str
    """As the file has it."""
    shape: tuple[int, ...]
    read: Callable[[Floats], None]
    """Fills an array of that shape, in the file's order."""
    file_rows: NDArray[np.intp] | None = None
    """Where the file keeps each of the model's rows, if it has an order of its own."""


@dataclass(frozen=True)
class Source:
    path: Path
    config: Any
    """A transformers config."""
    weights: Mapping[str, Weight]
    """By the model's name for each, which may lack the prefix of its base model."""
    required: set[str]
    """The file's names of the weights without which it would be another model."""
    tokenizer: Callable[[], Tokenizer]
    divisors: Mapping[str, Floats] = field(default_factory=dict)
    """What to divide some of the model's computed buffers by."""
    notes: tuple[str, ...] = ()
