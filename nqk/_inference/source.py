"""A model on disk, in the terms that transformers uses, whatever the kind of file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nqk._containers.gguf.families.naming import experts_apart
from nqk._inference.tokens import Tokenizer
from nqk._model.rearrangement import UNCHANGED, Rearrangement

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Weight:
    name: str
    """As the file has it."""
    shape: tuple[int, ...]
    read: Callable[[Floats], None]
    """Fills an array of that shape, in the model's order."""
    change: Rearrangement = UNCHANGED
    """How the file has it."""
    pieces: tuple[str, ...] = ()
    """The file's names, if it keeps this weight as several tensors."""
    activations: str = "float32"
    """The type to which the file's runtime rounds this weight's inputs."""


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
    adapter: Any = None
    """The `KeptAdapter` that lies beside a checkpoint, if any."""
    shares_last_norm: bool = False
    """Whether more than the head reads the last norm's output, as in an embedding model."""
    auto_class: str = "AutoModelForCausalLM"
    """The class in transformers that builds it."""


def stacked_experts(
    name: str, shape: tuple[int, ...], stored: Mapping[str, Weight]
) -> Weight | None:
    """A weight of all experts, from their own matrices or from a stack of gates and one of ups."""
    if not (apart := experts_apart(name, shape[0] if len(shape) == 3 else 0)):
        return None
    stacks = [name.replace("gate_up", way) for way in ("gate", "up")]
    is_stacked = "gate_up" in name and stacks[0] in stored
    found = [stored[piece] for piece in (stacks if is_stacked else apart) if piece in stored]
    count, rows, columns = shape
    needed = (count, rows // 2, columns) if is_stacked else (count * rows // len(apart), columns)
    if [weight.shape for weight in found] != [needed] * (2 if is_stacked else len(apart)):
        return None

    def read(values: Floats) -> None:
        places = np.split(values, 2, axis=1) if is_stacked else values.reshape(-1, *needed)
        for weight, place in zip(found, places, strict=True):
            weight.read(piece := np.empty(needed, np.float32))
            place[...] = piece

    pieces = tuple(weight.name for weight in found)
    return Weight(found[0].name, shape, read, pieces=pieces, activations=found[0].activations)
