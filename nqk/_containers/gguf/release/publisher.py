"""A release of GGUF files: their names, the card and the Modelfile."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from nqk._containers.gguf.header import is_gguf
from nqk._containers.gguf.presets import PRESETS, find_preset
from nqk._containers.gguf.release.commands import (
    MODELFILE,
    NOT_IN_OLLAMA,
    commands,
    for_ollama,
    metadata_of,
)
from nqk._containers.gguf.release.model_card import CARD, MADE_WITH, model_card
from nqk._containers.gguf.release.modelfile import modelfile
from nqk._containers.gguf.tensor_types import FLOAT_ALIASES
from nqk._errors import CheckpointError, OptionError
from nqk._model.folders import Folder
from nqk._model.plan import Plan
from nqk._model.publisher import Publisher, Recipe
from nqk._model.reading import read_json

_SHARD = re.compile(r"-\d{5}(-of-\d{5}\.gguf)$")
_ENDING = re.compile(
    rf"(?i)([-._](fp16|fp32|{'|'.join(PRESETS)}))?(-\d+-of-\d+)?\.(gguf|bin|ggml)$"
)
_LONGEST_NAME = 150  # bytes, which leaves room for the label and a shard's number


def _model_name(source: str) -> str:
    """A hub name with its owner, or the name of a folder, or that of a file without its type."""
    if not (path := Path(source)).exists():
        return source
    if is_gguf(path):
        return _ENDING.sub("", path.name)
    return Folder(path if path.is_dir() else path.parent).model_name


def _base_name(source: str, base: str | None) -> str:
    """The base that was given, or that an adapter here names. Its card may be missing or stale."""
    with suppress(CheckpointError, OSError):  # Most sources have no such config.
        if base is None:
            config = read_json(Folder(Path(source)).fetch("adapter_config.json"))
            base = config.get("base_model_name_or_path") if isinstance(config, dict) else None
        return _model_name(base) if base and isinstance(base, str) else ""
    return ""


class GgufPublisher(Publisher):
    commands = staticmethod(commands)

    def claims(self, format: str) -> bool:
        with suppress(OptionError):
            return find_preset(format).base not in FLOAT_ALIASES.values()
        return False

    def file_name(self, source: str, label: str) -> str:
        """The hub and llama.cpp read a file's type from the end of its name."""
        name = re.sub(r"[^\w.]+", "-", _model_name(source).rpartition("/")[2])
        name = name.encode()[:_LONGEST_NAME].decode(errors="ignore").strip("-.")
        return f"{name or 'model'}{label and '-'}{label}.gguf"

    def documents(
        self, source: str, base: str | None, plans: Mapping[str, Plan], recipe: Recipe
    ) -> tuple[dict[str, str], list[str]]:
        texts = {CARD: model_card(_model_name(source), _base_name(source, base), plans, recipe)}
        if not (name := for_ollama(plans)):
            why = "Ollama takes no shards, reranker, whole T5 or model without a tokenizer, and no"
            return texts, [f"There is no {MODELFILE}, since {why} {', '.join(NOT_IN_OLLAMA)}."]
        texts[MODELFILE], notes = modelfile(metadata_of(next(iter(plans.values()))), [name])
        return texts, notes

    def reason_not_to_replace(self, folder: Path) -> str | None:
        """An earlier release's card names all of its files."""
        card = (folder / CARD).read_text("utf-8", "replace") if (folder / CARD).is_file() else ""
        for path in sorted(folder.iterdir()):
            first = _SHARD.sub(r"-00001\1", path.name)
            is_named = path.name in (CARD, MODELFILE) or f"| `{first}`" in card
            if not (MADE_WITH in card and is_named and path.is_file()):
                return f"{path.name}, which is no part of a release that nqk wrote"
        return None
