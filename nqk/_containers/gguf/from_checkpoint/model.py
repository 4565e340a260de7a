"""A checkpoint under GGUF's names, which the rest of the pipeline takes for a GGUF file."""

import copy
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from nqk._containers.gguf.families import naming
from nqk._containers.gguf.families.family import Family
from nqk._containers.gguf.families.records import FAMILIES
from nqk._containers.gguf.families.rope import stretched_context
from nqk._containers.gguf.families.settings import SettingError
from nqk._containers.gguf.from_checkpoint import pooling
from nqk._containers.gguf.from_checkpoint.card import general_keys
from nqk._containers.gguf.from_checkpoint.computed import Literal
from nqk._containers.gguf.from_checkpoint.side_files import SideFiles
from nqk._containers.gguf.from_checkpoint.tensors import Placement
from nqk._containers.gguf.from_checkpoint.vocabulary import Vocabulary
from nqk._containers.gguf.header import DEFAULT_ALIGNMENT
from nqk._containers.gguf.metadata import decoded, value_of
from nqk._containers.gguf.model import GgufModel, in_file_order
from nqk._containers.gguf.tensor_types import TYPES
from nqk._containers.safetensors.float8 import check_restorable, with_float8_restored
from nqk._containers.safetensors.model import Checkpoint, Config
from nqk._containers.safetensors.names import ADAPTER_CONFIG, ADAPTER_STEM, CONFIG
from nqk._errors import WRITE_SAFETENSORS, CheckpointError, keyword
from nqk._model.reading import SourceFile


class NoRecordError(CheckpointError):
    """The model is of none of nqk's own families."""


class CheckpointAsGguf(GgufModel):
    """A checkpoint as GGUF tensors and metadata. It checks config, headers, then tokenizer."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.path, self.alignment = checkpoint.path, DEFAULT_ALIGNMENT
        self._config = _read_config(checkpoint)
        self._inner = naming.text_config(self._config)
        own, place = self._inner or self._config, checkpoint.folder.describe(CONFIG)
        family = _find_family(own, self._config, place)
        check_restorable(self._config, place)
        self.architecture, self._side_files = family.architecture, SideFiles(checkpoint.folder)
        try:
            self._settings = s = family.settings(own)
            keys, self._tables = family.in_gguf(s)
            if s.rope and family.architecture != "gemma3":  # Its config has the whole context.
                keys["context_length"] = stretched_context(s.rope, keys["context_length"])
            keys |= pooling.output_keys(self._side_files, self._config, s)
        except SettingError as error:
            raise CheckpointError(
                f"{place} {error}; mend that if it is wrong, or {WRITE_SAFETENSORS}"
            ) from None
        s.labels = keys.get(pooling.LABELS, ())
        self._notes = list(self._shortfalls(keys))
        self._ranks_by_tokens = bool(s.labels) and family.is_decoder
        self._needs_head = self._ranks_by_tokens or "pooling_type" not in keys
        self._adopt(checkpoint)
        if self._has_mtp:
            keys |= {"block_count": s.num_hidden_layers + 1, "nextn_predict_layers": 1}
        self.metadata = {key: value_of(value) for key, value in self._describe(keys).items()}
        self._add_reranker_head()

    @property
    def files(self) -> list[SourceFile]:  # type: ignore[override]
        return [*self._checkpoint.files, *self._side_files.read.values()]

    @property
    def notes(self) -> list[str]:  # type: ignore[override]
        return [*self._checkpoint.notes, *self._tensor_notes, *self._notes]

    def _shortfalls(self, keys: dict[str, Any]) -> Iterator[str]:
        """Yields a note for each way in which llama.cpp departs from the model."""
        window = getattr(self._settings, "sliding_window", None) or keys["context_length"]
        if "attention.sliding_window" not in keys and window < keys["context_length"]:
            yield (
                "llama.cpp runs this architecture without its sliding window, so past"
                f" {window:,} tokens its predictions differ from transformers'."
            )
        if len(labels := self._settings.labels) > 1 and not self._settings.family.is_decoder:
            yield (
                f"The model has {len(labels):,} labels. llama-embedding gives a score for each,"
                f" and llama-server's /rerank sorts by the first, {labels[0]!r:.80}."
            )
        if "ForConditionalGeneration" in str(self._config.get("architectures")) and (
            not self._settings.family.is_decoder
        ):
            yield (
                "The file holds the encoder, so it embeds text and generates none."
                f" With {keyword('llama_cpp')}, it gets the decoder too."
            )
        original = keys.get("rope.scaling.original_context_length")
        if self._settings.rope and self._settings.rope["rope_type"] == "longrope":
            yield (
                "llama.cpp picks LongRoPE's factors by its -c option, and transformers by the"
                f" text's length, so for texts of up to {original:,} tokens pass it -c {original}."
            )

    def _describe(self, keys: dict[str, Any]) -> dict[str, Any]:
        files, weights = self._side_files, sum(tensor.size for tensor in self.tensors)
        configs = [files.json("generation_config.json"), self._config, self._inner or {}]
        vocabulary = Vocabulary(files, self._settings, configs, pools="pooling_type" in keys)
        self._notes += vocabulary.notes
        if types := getattr(self._settings, "type_vocab_size", None):
            vocabulary.keys["tokenizer.ggml.token_type_count"] = types
        if self._ranks_by_tokens:
            vocabulary.keys.update(pooling.reranker_template(vocabulary.keys))
        if never := _suppressed(files, configs[0], self._settings.vocab_size):
            vocabulary.keys["tokenizer.ggml.suppress_tokens"] = never
        return {
            "general.architecture": self.architecture,
            **general_keys(files, weights, self._notes, strips=vocabulary.strips),
            **{f"{self.architecture}.{key}": value for key, value in keys.items()},
            **vocabulary.keys,
        }

    def _add_reranker_head(self) -> None:
        if self._ranks_by_tokens:
            tokens = decoded(self.metadata, "tokenizer.ggml.tokens")
            head = pooling.reranker_head(self.tensors, tokens, self._checkpoint.folder.describe())
            self.tensors = in_file_order([*self.tensors, head])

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
        self._has_mtp = placement.has_mtp
        if left_out := naming.modules_of([*others, *placement.left_out]):
            yield f"Left out, as llama.cpp does not run them from this file: {', '.join(left_out)}."

    def paths(self) -> list[Path]:
        return [*self._checkpoint.paths(), *super().paths()]

    def downloaded(self, copies: Iterable[str] | None = ()) -> "CheckpointAsGguf":
        if (here := self._checkpoint.downloaded()) is self._checkpoint:
            return self
        here.config()  # So that it counts among the files.
        (twin := copy.copy(self))._adopt(here)
        twin._add_reranker_head()
        twin.projector = self.projector and self.projector.downloaded()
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
            f"{folder.describe()} holds an adapter, which the GGUF file would lack; to merge it,"
            f" name that folder as the source, and also with {keyword('base')} if the model is in"
            " it. If the model has the adapter already, move the adapter away"
        )
    if (config := checkpoint.config()) is None:
        raise CheckpointError(
            f"{folder.describe(CONFIG)} is missing, and GGUF needs its settings;"
            " name the folder that `save_pretrained` wrote"
        )
    return config


def _suppressed(files: SideFiles, generation: Config, count: int) -> list[int]:
    """The tokens that the model must never be let to sample, such as the marks of an image."""
    ids = generation.get("suppress_tokens") or []
    if not (isinstance(ids, list) and all(type(id) is int and 0 <= id < count for id in ids)):
        raise CheckpointError(
            f"{files.folder.describe('generation_config.json')} sets suppress_tokens to"
            f" {ids!r:.60}, which is not a list of the model's token ids; mend or delete that"
        )
    return ids


def _find_family(own: Config, whole: Config, place: str) -> Family:
    if not isinstance(name := own.get("model_type"), str) or name not in FAMILIES:
        kind = whole.get("model_type")
        what = f"is of a {kind!r} model" if kind else "names no model_type"
        raise NoRecordError(
            f"{place} {what}, and by itself nqk writes GGUF only for {', '.join(sorted(FAMILIES))}"
        )
    classes = str(whole.get("architectures"))
    if own.get("use_bidirectional_attention") is True and "Gemma3TextModel" in classes:
        raise NoRecordError(f"{place} is of an EmbeddingGemma, which nqk does not write by itself")
    if code := naming.own_code(whole) or naming.own_code(own):
        # The converter goes by the class's name, and so tells a JinaBertModel from a BertModel.
        stem = re.split("[^a-z]", name)[0]
        if whole.get("architectures") and f"'{stem}" not in classes.lower():
            raise NoRecordError(
                f"{place} names {classes:.80} in the model's own code, and by itself nqk would"
                f" write a stock {name}"
            )
        raise CheckpointError(
            f"{place} names the model's own code in auto_map ({code!r:.80}), and llama.cpp would"
            f" run a stock {name}; if that code computes the same, delete auto_map"
        )
    return FAMILIES[name]
