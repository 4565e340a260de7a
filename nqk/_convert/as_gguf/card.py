"""What a GGUF file says of itself: its name, its licence, and how to sample from it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import yaml

from nqk._convert.as_gguf.side_files import SideFiles
from nqk._files.errors import CheckpointError

_CARD = "README.md"
_FRONT_MATTER = re.compile(r"(?s)\s*---[ \t]*\n(.*?)\n---")
_SAMPLING = {"top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "temperature": "temp"}
_PHI3 = re.compile(r"(?i)(phi)-?(3)")


def general_keys(
    files: SideFiles, weights: int, notes: list[str], *, strips: bool
) -> dict[str, Any]:
    """`strips` is as in `Vocabulary`. A card that cannot be read only adds to the `notes`."""
    name = files.folder.model_name
    try:
        match = _FRONT_MATTER.match(files.text(_CARD)) if files.has(_CARD) else None
        card = yaml.load(match[1], yaml.BaseLoader) if match else None  # Every value stays text.
        keys = _from_card(card or {}, name, weights)
    except (CheckpointError, yaml.YAMLError, AttributeError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())
        notes.append(f"The licence and other facts of {_CARD} were left out: {cause:.200}")
        keys = _from_card({}, name, weights)
    # By this word in the name, llama.cpp strips spaces, or fails if Phi-3's tokens are missing.
    title = keys["general.name"]
    if strips != bool(_PHI3.search(title)):
        keys["general.name"] = f"{title} (Phi-3)" if strips else _PHI3.sub(r"\1 \2", title)
    return keys | dict(_sampling(files.json("generation_config.json")))


def _from_card(card: Any, name: str, weights: int) -> dict[str, Any]:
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
