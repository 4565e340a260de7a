"""What a GGUF file says of itself: its name, its licence, and how to sample from it."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import gguf
import yaml

from nqk._containers.gguf.families.vocabularies import PHI3
from nqk._containers.gguf.from_checkpoint.side_files import SideFiles
from nqk._errors import HubUnreachableError

LONGEST_CARD = 200_000
"""Characters of a card's YAML, with its aliases written out and without its `model-index`."""
DEEPEST_CARD = 32

_CARD = "README.md"
_SCORES = re.compile(r"(?m)^model-index:.*+(?:\n[ #-].*+|\n$)*+")  # Benchmarks can fill megabytes.
_FRONT_MATTER = re.compile(r"(?s)\s*---[ \t]*\n(.*?)\n---")
_SAMPLING = {"top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "temperature": "temp"}


class _OverLimitError(Exception):
    pass


class _Loader(yaml.BaseLoader):  # type: ignore[misc]
    """Keeps every value as text, and stops at the limits."""

    def __init__(self, text: str) -> None:
        self._check(len(text), LONGEST_CARD, "characters")
        super().__init__(text)
        self._depth, self._lengths = 0, dict[yaml.Node, int]()

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        self._check(self._depth, DEEPEST_CARD, "levels")
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if node not in self._lengths:
            parts = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
            self._lengths[node] = 1 + sum(self._lengths.get(part, 1) for part in parts)
            self._check(self._lengths[node], LONGEST_CARD, "characters, with aliases written out")
        return node

    @staticmethod
    def _check(amount: int, limit: int, unit: str) -> None:
        if amount > limit:
            raise _OverLimitError(f"has YAML over the limit of {limit:,} {unit}; shorten it")


def general_keys(
    files: SideFiles, weights: int, notes: list[str], *, strips: bool
) -> dict[str, Any]:
    """`strips` is as in `Vocabulary`. A card that cannot be read only adds to the `notes`."""
    name = files.folder.model_name
    try:
        match = _FRONT_MATTER.match(files.text(_CARD)) if files.has(_CARD) else None
        card = yaml.load(_SCORES.sub("", match[1]), _Loader) if match else None
        keys = _from_card(card or {}, name, weights)
    except HubUnreachableError:
        raise
    except _OverLimitError as error:
        raise files.error(_CARD, str(error)) from None
    except (yaml.YAMLError, AttributeError, OverflowError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())
        notes.append(f"The licence and other facts of {_CARD} were left out: {cause:.200}")
        keys = _from_card({}, name, weights)
    title = keys["general.name"]
    if strips != bool(PHI3.search(title)):
        keys["general.name"] = f"{title} (Phi-3)" if strips else PHI3.sub(r"\1 \2", title)
    return keys | dict(_sampling(files.json("generation_config.json")))


def _from_card(card: Any, name: str, weights: int) -> dict[str, Any]:
    json.dumps(card, ensure_ascii=False).encode()  # Raises for half of a surrogate pair.
    facts = gguf.Metadata.apply_metadata_heuristic(
        gguf.Metadata(), dict(card), {"_name_or_path": name}, Path(name), weights
    )
    facts.name = facts.name or name or "model"
    facts.size_label = facts.size_label or gguf.size_label(weights, 0, 0, 0)
    writer = gguf.GGUFWriter(None, "")  # It only collects the keys.
    writer.add_type(gguf.GGUFType.MODEL)
    facts.set_gguf_meta_model(writer)
    keys = {key: field.value for key, field in writer.kv_data[0].items()}
    for key, value in keys.items():
        elements = value if isinstance(value, list) and key != "general.name" else [value]
        if not (key.endswith(".count") or all(isinstance(text, str) for text in elements)):
            raise TypeError(f"the value for {key} is not text")
    return keys


def _sampling(generation: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, key in _SAMPLING.items():
        value: Any = generation.get(name)
        kind = int if name == "top_k" else float
        if type(value) in (int, kind) and 0 <= value < 2**31:
            yield f"general.sampling.{key}", kind(value)
