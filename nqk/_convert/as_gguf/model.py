"""A checkpoint under GGUF's names, which the rest of the pipeline takes for a GGUF file."""

import copy
from collections.abc import Iterator
from typing import Any

from nqk._architectures import naming
from nqk._architectures.families import FAMILIES
from nqk._architectures.family import Family
from nqk._architectures.settings import SettingError
from nqk._convert.as_gguf.card import general_keys
from nqk._convert.as_gguf.computed import Literal
from nqk._convert.as_gguf.pooling import pooling_type
from nqk._convert.as_gguf.side_files import SideFiles
from nqk._convert.as_gguf.tensors import Placement
from nqk._convert.as_gguf.vocabulary import WAY_ROUND, Vocabulary
from nqk._files.errors import CheckpointError
from nqk._files.gguf.header import DEFAULT_ALIGNMENT
from nqk._files.gguf.metadata import value_of
from nqk._files.gguf.model import GgufModel, in_file_order
from nqk._files.gguf.tensor_types import TYPES
from nqk._files.reading import SourceFile
from nqk._files.safetensors.float8 import check_restorable, with_float8_restored
from nqk._files.safetensors.model import Checkpoint, Config
from nqk._files.safetensors.names import ADAPTER_CONFIG, ADAPTER_STEM, CONFIG


class CheckpointAsGguf(GgufModel):
    """Making one reads the config, then the headers, then the tokenizer, and refuses at each."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.path, self.alignment = checkpoint.path, DEFAULT_ALIGNMENT
        self._config = _read_config(checkpoint)
        self._inner = naming.text_config(self._config)
        own, place = self._inner or self._config, checkpoint.folder.describe(CONFIG)
        family = _find_family(own, self._config, place)
        check_restorable(self._config, place)
        try:
            self._settings = s = family.settings(own)
            keys, self._tables = family.in_gguf(s)
        except SettingError as error:
            raise CheckpointError(f"{place} {error}") from None
        self.architecture, self._side_files = family.architecture, SideFiles(checkpoint.folder)
        self._notes = list(self._finish_keys(keys))
        self._needs_head = "pooling_type" not in keys
        self._adopt(checkpoint)
        self.metadata = {key: value_of(value) for key, value in self._describe(keys).items()}

    @property
    def files(self) -> list[SourceFile]:  # type: ignore[override]
        return [*self._checkpoint.files, *self._side_files.read.values()]

    @property
    def notes(self) -> list[str]:  # type: ignore[override]
        return [*self._checkpoint.notes, *self._tensor_notes, *self._notes]

    def _finish_keys(self, keys: dict[str, Any]) -> Iterator[str]:
        """Yields a note for each way in which the file falls short of the model."""
        window = getattr(self._settings, "sliding_window", None) or keys["context_length"]
        if "attention.sliding_window" not in keys and window < keys["context_length"]:
            keys["context_length"] = window
            yield (
                f"llama.cpp runs this architecture without its sliding window, so the file's"
                f" context is the window's {window:,} tokens, within which nothing changes."
            )
        original = keys.get("rope.scaling.original_context_length")
        if self._settings.rope and self._settings.rope["rope_type"] == "longrope":
            yield (
                "llama.cpp picks LongRoPE's factors by its -c option, and transformers by the"
                f" text's length, so for texts of up to {original:,} tokens pass it -c {original}."
            )
        if (pooling := pooling_type(self._side_files)) is not None:
            keys["pooling_type"] = pooling
        elif not keys.get("attention.causal", True):
            yield "The model has no modules.json to name its pooling, so pass llama.cpp --pooling."
        if self._config.get("auto_map"):
            kind = self._settings.family.model_type
            yield f"It was converted as transformers' {kind}; its own code was not read."

    def _describe(self, keys: dict[str, Any]) -> dict[str, Any]:
        files, weights = self._side_files, sum(tensor.size for tensor in self.tensors)
        configs = [files.json("generation_config.json"), self._config, self._inner or {}]
        vocabulary = Vocabulary(files, self._settings, configs)
        self._notes += vocabulary.notes
        if types := getattr(self._settings, "type_vocab_size", None):
            vocabulary.keys["tokenizer.ggml.token_type_count"] = types
        return {
            "general.architecture": self.architecture,
            **general_keys(files, weights, self._notes, strips=vocabulary.strips),
            **{f"{self.architecture}.{key}": value for key, value in keys.items()},
            **vocabulary.keys,
        }

    def _adopt(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._tensor_notes = checkpoint, list(self._place(checkpoint))

    def _place(self, checkpoint: Checkpoint) -> Iterator[str]:
        stored, others = checkpoint.tensors, []
        if self._inner:
            others = [t.name for t in stored if not naming.is_of_language_model(t.name)]
            stored = [t for t in stored if naming.is_of_language_model(t.name)]
        restored = with_float8_restored(stored, self._config)
        if len(restored) < len(stored):
            yield "The source's float8 weights were restored first, so their error stays."
        placement = Placement(
            self._settings, restored, checkpoint.folder.describe(), needs_head=self._needs_head
        )
        tables = (
            Literal(name, table.shape, TYPES["f32"], checkpoint.files[0], 0, table.tobytes())
            for name, table in self._tables.items()
        )
        self.tensors = in_file_order([*placement.tensors, *tables])
        if left_out := naming.modules_of([*others, *placement.left_out]):
            yield f"Left out, as llama.cpp does not run them from this file: {', '.join(left_out)}."

    def downloaded(self, *, companions: bool) -> "CheckpointAsGguf":
        if (here := self._checkpoint.downloaded(companions=False)) is self._checkpoint:
            return self
        here.config()  # So that it counts among the files.
        (twin := copy.copy(self))._adopt(here)
        return twin


def _read_config(checkpoint: Checkpoint) -> Config:
    folder = checkpoint.folder
    if set(checkpoint.parts) != {""}:
        raise CheckpointError(
            f"{folder.describe()} is a pipeline of several models, and GGUF holds one;"
            f" {folder.advice(max(checkpoint.parts))}"
        )
    if folder.has(ADAPTER_CONFIG) and any(n.startswith(ADAPTER_STEM) for n in folder.entries()):
        raise CheckpointError(
            f"{folder.describe()} holds an adapter, which the GGUF file would lack; merge it into"
            " its model with PEFT's `merge_and_unload`, and save that"
        )
    if (config := checkpoint.config()) is None:
        raise CheckpointError(f"{folder.describe(CONFIG)} is missing, and GGUF needs its settings")
    return config


def _find_family(own: Config, whole: Config, place: str) -> Family:
    if not isinstance(name := own.get("model_type"), str) or name not in FAMILIES:
        kind = whole.get("model_type")
        what = f"is of a {kind!r} model" if kind else "names no model_type"
        raise CheckpointError(
            f"{place} {what}, and nqk writes GGUF only for {', '.join(sorted(FAMILIES))};"
            f" {WAY_ROUND}"
        )
    return FAMILIES[name]
