"""The checkpoint that merging an adapter into its base would give, with no copy on the disk."""

import copy
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from nqk._containers.adapters.adapter import Adapter
from nqk._containers.adapters.folder import MergedFolder
from nqk._containers.adapters.four_bits import with_four_bits_restored
from nqk._containers.adapters.merging import Change, Merged
from nqk._containers.safetensors import names
from nqk._containers.safetensors.float8 import check_restorable, with_float8_restored
from nqk._containers.safetensors.header import TYPE_OF_DTYPE
from nqk._containers.safetensors.model import Checkpoint, Config
from nqk._errors import CheckpointError, keyword
from nqk._model.reading import SourceFile
from nqk._model.tensors import StoredTensor

_TABLE = re.compile(
    r"(^|\.)(embed_tokens|wte|(word|tok)_embeddings|embed_in|shared|backbone\.embeddings?)\.weight$"
)
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$")
_PREDICTS_TOKENS = re.compile("CausalLM|LMHead|ConditionalGeneration|MultimodalLM")
_NAMED_AS_4_BITS = re.compile(r"(?i)4[-_]?bit|nf4|int4|gptq|awq")


class MergedCheckpoint(Checkpoint):
    """Its tensors have the base's names and types. With `in_float32`, no sum is rounded."""

    def __init__(self, adapter: Adapter, base: Checkpoint, *, in_float32: bool = False) -> None:
        self._adapter, self._base, self._in_float32 = adapter, base, in_float32
        self._base_name, self._notes = base.folder.describe(base.named or ""), list[str]()
        if (config := base.config()) is None or set(base.parts) != {""}:
            raise CheckpointError(
                f"{base.folder.describe(names.CONFIG)} is missing, and an adapter's base needs it;"
                f" name the base's whole folder with {keyword('base')}"
            )
        self._config = config = copy.deepcopy(config)
        stored = {tensor.name: tensor for tensor in self._base_in_floats()}
        merged = self._merged(stored)
        self.folder = MergedFolder(adapter.folder, base.folder, config)
        self.folder.notes = [*dict.fromkeys([*adapter.folder.notes, *base.folder.notes])]
        self.folder.notes += self._notes
        self.notes = [*dict.fromkeys([*self.folder.notes, *self._base.notes])]
        self.path, self.named, self.parts, self._configs = adapter.folder.path, None, base.parts, {}
        shards = {
            name: replace(
                shard, tensors=[merged.pop(t.name) for t in shard.tensors if t.name in merged]
            )
            for name, shard in self._base.shards[""].items()
        }
        shards[max(shards)].tensors.extend(merged.values())  # A head that is no longer tied
        self.shards, self.merged_files = {"": shards}, adapter.files[1:]
        self.config()  # So that it counts among the files.

    def _base_in_floats(self) -> list[StoredTensor]:
        given, base = self._config.get("quantization_config"), self._base_name
        method = given.get("quant_method") if isinstance(given, dict) else None
        note, tensors = f"The adapter was merged into {base}", self._base.tensors
        advice = f"{keyword('base')} can name the 16-bit model that it was made from"
        if method == "bitsandbytes" and any(".quant_state." in t.name for t in tensors):
            self._base = self._base.downloaded()  # Its matrices' shapes are among the weights.
            tensors = with_four_bits_restored(self._base.tensors)
            note += f", whose 4-bit weights were restored first, so their error stays; {advice}"
        else:
            try:
                check_restorable(self._config, base)
            except CheckpointError:
                raise CheckpointError(
                    f"{self._adapter.folder.describe()} has the base {base}, which is quantized in"
                    f" a way that nqk cannot restore; {advice}"
                ) from None
            if len(tensors := with_float8_restored(tensors, self._config)) < len(
                self._base.tensors
            ):
                note += ", whose float8 weights were restored first, so their error stays"
            named = self._adapter.settings.get("base_model_name_or_path") or ""
            if named != base and _NAMED_AS_4_BITS.search(Path(named).name):
                note += f", in place of the 4-bit {named} that it was trained on"
        for key in ("quantization_config", "compression_config", "_pre_quantization_dtype"):
            self._config.pop(key, None)
        self._notes.append(f"{note}.")
        return tensors

    def _merged(self, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Also gives the config the new number of tokens, and unties it if need be."""
        floats = {name: tensor for name, tensor in stored.items() if tensor.type.is_float}
        table = min(filter(_TABLE.search, floats), key=_outermost, default="")
        head = min(filter(_HEAD.search, floats), key=_outermost, default="")
        is_tied = not head or any(c.get("tie_word_embeddings") for c in _levels(self._config))
        if table and not head:
            head = "language_model." * table.startswith("language_model.") + "lm_head.weight"
            floats[head] = floats[table]
        shapes = {name: tensor.shape for name, tensor in floats.items()}
        model_type = str(self._config.get("model_type"))
        changes = self._adapter.changes(shapes, model_type, self._base_name)
        if table and is_tied and not self._untie(changes, table, head) and head not in stored:
            del floats[head]
            changes.pop(head, None)
        merged = dict(stored)
        for name, change in changes.items():
            kind, original = floats[name].type, change.saved or floats[name]
            kind = TYPE_OF_DTYPE["float32"] if self._in_float32 or kind.block_bytes > 4 else kind
            fields = name, change.shape(shapes[name]), kind, original.file, original.offset
            merged[name] = Merged(*fields, original, change)
        by_token = [name for name in (table, head, head[:-6] + "bias") if name in floats]
        self._resize(merged, [n for n in changes if merged[n].shape != shapes[n]], by_token)
        return merged

    def _untie(self, changes: dict[str, Change], table: str, head: str) -> bool:
        """Shares the changes that both were trained with. Returns whether any others remain."""
        if not (pair := [changes[name] for name in (table, head) if name in changes]):
            return False
        frozen = next((c.saved for c in pair if c.saved and not c.is_trained), None)
        first, last = (changes.get(name, Change()) for name in (table, head))
        first, last = (replace(c, saved=c.saved or frozen) for c in (first, last))
        if not (last.tokens or last.lora or last.is_trained):
            last = replace(last, token_ids=first.token_ids, tokens=first.tokens)
        is_apart = any(c.lora or c.is_trained for c in pair) or first.token_ids != last.token_ids
        settings, classes = self._adapter.settings, self._config.get("architectures")
        if settings.get("ensure_weight_tying") and bool(first.lora) == bool(last.lora):
            is_apart = bool(first.lora and settings.get("use_dora"))
        if head not in changes and classes and not _PREDICTS_TOKENS.search(str(classes)):
            is_apart = False  # It has no head.
        changes[table], changes[head] = first, last if is_apart else first
        if is_apart and self._config.get("is_encoder_decoder"):
            raise settings.error("trains one of an encoder-decoder's tied embeddings alone")
        if is_apart:
            for level in _levels(self._config):
                level["tie_word_embeddings"] = False
            self._notes.append(
                "The adapter trained the embedding and the output head apart, so they are no"
                " longer tied."
            )
        return is_apart

    def _resize(
        self, merged: dict[str, StoredTensor], resized: list[str], by_token: list[str]
    ) -> None:
        """Only the tensors with a row for each token may change their shape, and only together."""
        place = self._adapter.files[1].path
        for name in resized:
            if name not in by_token:
                raise CheckpointError(
                    f"{place} gives {name} the shape {merged[name].shape}, which differs from that"
                    f" in {self._base_name}; name the model that it was trained on with"
                    f" {keyword('base')}"
                )
            rows = merged[name].shape[0]
            for other in (other for other in by_token if merged[other].shape[0] != rows):
                raise CheckpointError(
                    f"{place} has {rows:,} tokens in {name}, and not in {other}; save the adapter"
                    " with both modules in `modules_to_save`"
                )
            for level in _levels(self._config):
                if "vocab_size" in level or level is _levels(self._config)[-1]:
                    level["vocab_size"] = rows

    @property
    def files(self) -> list[SourceFile]:  # type: ignore[override]
        return [*super().files, *self._adapter.files]

    def paths(self) -> list[Path]:
        return [*super().paths(), *self._base.paths()]

    @contextmanager
    def tokenizer_folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as scratch:
            for name in (names.CONFIG, *self.companions(card=False).files):
                if not names.is_weights(name):
                    (path := Path(scratch, name)).parent.mkdir(parents=True, exist_ok=True)
                    with self.folder.fetch(name).open() as file, path.open("wb") as twin:
                        shutil.copyfileobj(file, twin)
            yield Path(scratch)

    def downloaded(self, copies: Iterable[str] | None = ()) -> Checkpoint:
        others = self.companions(card=False).files if copies is None else copies
        if not self.folder.download(others):
            return self
        return MergedCheckpoint(self._adapter, self._base.downloaded(), in_float32=self._in_float32)


def _outermost(name: str) -> tuple[bool, int]:
    """Sorts a language model's own tensor before those of its other parts."""
    return "language_model." not in name, len(name)


def _levels(config: Config) -> list[Config]:
    """The config, and then its language model's if that has its own."""
    inner = config.get("text_config")
    return [config, inner] if isinstance(inner, dict) else [config]
