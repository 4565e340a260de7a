"""A safetensors checkpoint: one file, a folder, or a diffusers pipeline of several folders."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from nqk._containers.safetensors.companions import Companions, find_companions
from nqk._containers.safetensors.compressed import find_coded
from nqk._containers.safetensors.header import Shard, shard_in
from nqk._containers.safetensors.model_types import UNTIED_BY_DEFAULT
from nqk._containers.safetensors.names import (
    ADAPTER_STEM,
    CONFIG,
    LOADERS_STEMS,
    NUMBERED,
    PIPELINE_INDEX,
    base_of,
    is_companion,
    is_index,
    variant_of,
)
from nqk._containers.safetensors.shards import (
    choose_files,
    choose_pickles,
    read_shards,
    without_weights,
)
from nqk._errors import CheckpointError, config_error, some_of
from nqk._model.folders import Folder
from nqk._model.reading import SourceFile, read_json
from nqk._model.tensors import Model, QuantizedMatrix, StoredTensor

Config = dict[str, Any]

# torch.compile and the sharded trainers add these to the names of the modules that they wrap.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PARALLEL_WRAPPER = "module."
# A name that loaders tie to another tensor, and the ending of that tensor's name.
_TIED = (
    (re.compile(r"(^|\.)(lm_head|proj_out|(lm_head|predictions)\.decoder)\.weight$"), ".weight"),
    (re.compile(r"(^|\.)(lm_head|predictions)\.decoder\.bias$"), ".bias"),
    (re.compile(r"(^|\.)(en|de)coder\.embed_tokens\.weight$"), "shared.weight"),
)
_ADAPTER = f"{ADAPTER_STEM}.safetensors"


class Checkpoint(Model):
    """A safetensors model. Its *parts* are its folders of weights: "" for the top, or "vae/".

    A tensor's name starts with its part. Headers are read on first use, so that a config can be
    refused before the hub is asked for them.
    """

    def __init__(self, folder: Folder, named: str | None = None) -> None:
        """`named` is the file or the index that the user chose, if any."""
        self.folder, self.named, self.path = folder, named, folder.path / (named or "")
        self.notes: list[str] = [*folder.notes]
        self._configs: dict[str, tuple[SourceFile, Config]] = {}
        self.parts = {"": [named]} if named else self._find_parts()

    def _find_parts(self) -> dict[str, list[str]]:
        folder = self.folder
        if folder.has(PIPELINE_INDEX):
            inners = [name for name in folder.entries() if folder.has(name + CONFIG)]
            # A pipeline's top may hold all of it again, in one file for other programs.
            tops = (name for name in folder.entries() if ".safetensors" in name)
            top = [""] if any(name.startswith(LOADERS_STEMS) for name in tops) else []
            parts = {inner: choose_files(folder, inner) for inner in (*top, *inners)}
            if any(parts[inner] for inner in inners):
                return {inner: chosen for inner, chosen in parts.items() if chosen}
        if not (chosen := choose_files(folder) or choose_pickles(folder)):
            raise without_weights(folder)
        return {"": chosen}

    def config(self, part: str = "") -> Config | None:
        """The part's config.json, or None if it has none."""
        if part not in self._configs and self.folder.has(part + CONFIG):
            file = self.folder.fetch(part + CONFIG)
            if not isinstance(config := read_json(file), dict):
                raise config_error(f"{file.path} does not hold a JSON object")
            self._configs[part] = file, config
        return dict(self._configs[part][1]) if part in self._configs else None

    @cached_property
    def shards(self) -> dict[str, dict[str, Shard]]:
        """For each part, by the files' names."""
        return {part: self._read_part(part, chosen) for part, chosen in self.parts.items()}

    def _read_part(self, part: str, chosen: list[str]) -> dict[str, Shard]:
        shards, unlisted = read_shards(self.folder, chosen)
        if unlisted:
            listing = ", ".join(unlisted)
            self.notes.append(f"Kept, though the source's index does not list them: {listing}.")
        if len(chosen) > 1 and not all(map(NUMBERED.match, chosen)):
            self.notes.append(f"With no index, these were taken as one model: {', '.join(chosen)}.")
        if variant := variant_of(chosen[0]):
            self.notes.append(f"The weights are the source's {variant} variant, {chosen[0]}.")
        renamed = self._unwrapped([t.name for shard in shards.values() for t in shard.tensors])
        seen: dict[str, StoredTensor] = {}
        for file, shard in shards.items():
            tensors = [replace(t, name=part + renamed[t.name]) for t in shard.tensors]
            tensors = [t for t in tensors if not self._is_tied_copy(t, tensors)]
            shards[file] = replace(shard, tensors=tensors)
            for tensor in tensors:
                if (other := seen.setdefault(tensor.name, tensor)) is not tensor:
                    raise CheckpointError(
                        f"{other.file.path} and {base_of(file)} both hold {tensor.name};"
                        " name one of them"
                    )
        return shards

    def _is_tied_copy(self, copy: StoredTensor, tensors: list[StoredTensor]) -> bool:
        """A pickle lists tied weights under each name, and safetensors under the embedding's."""
        has_twin = copy.size and any(
            other.name.endswith(ending)
            and not pattern.search(other.name)
            and replace(other, name=copy.name) == copy
            for pattern, ending in _TIED
            if pattern.search(copy.name)
            for other in tensors
        )
        if not has_twin or (config := self.config()) is None:
            return False
        is_usual = str(config.get("model_type")) not in UNTIED_BY_DEFAULT
        return bool(config.get("tie_word_embeddings", is_usual))

    def _unwrapped(self, names: list[str]) -> dict[str, str]:
        """Each name as a loader expects it."""
        renamed = {name: _WRAPPERS.sub("", name) for name in names}
        is_parallel = all(name.startswith(_PARALLEL_WRAPPER) for name in renamed.values())
        if is_parallel and self.folder.has(CONFIG):
            renamed = {old: new.removeprefix(_PARALLEL_WRAPPER) for old, new in renamed.items()}
        if changes := [f"{old} to {new}" for old, new in renamed.items() if old != new]:
            self.notes.append(f"Renamed, as loaders need: {some_of(changes)}.")
        return renamed

    def tensors_of(self, part: str) -> list[StoredTensor]:
        return [tensor for shard in self.shards[part].values() for tensor in shard.tensors]

    @cached_property
    def tensors(self) -> list[StoredTensor]:  # type: ignore[override]
        return [tensor for part in self.parts for tensor in self.tensors_of(part)]

    @property
    def files(self) -> list[SourceFile]:  # type: ignore[override]
        shards = [shard.file for part in self.shards.values() for shard in part.values()]
        return [*(file for file, _ in self._configs.values()), *shards]

    def quantized_matrices(self) -> list[QuantizedMatrix]:
        return list(
            find_coded(self.tensors, lambda: (self.config() or {}).get("quantization_config"))
        )

    def companions(self, destination: str | None = None, *, card: bool = True) -> Companions:
        """Finds the files beside the weights, such as the tokenizer's, except `destination`."""
        own = {name for part in self.parts for name in (*self.parts[part], *self.shards[part])}
        found = find_companions(self.folder, own, self.parts, self.named, destination, card=card)
        for name in (name for name in found.files if base_of(name) == _ADAPTER):
            for tensor in (
                t for t in shard_in(self.folder, name).tensors if _WRAPPERS.search(t.name)
            ):
                raise CheckpointError(
                    f"{tensor.file.path} has names such as {tensor.name}, which PEFT would pass"
                    " over; name that file first, to rename them, or move it away"
                )
        return found

    @contextmanager
    def tokenizer_folder(self) -> Iterator[Path]:
        """A folder here from which transformers can load the tokenizer."""
        yield self.folder.path

    def paths(self) -> list[Path]:
        """The model's paths, with the files that loaders read beside it, which may be links."""
        path = self.path
        if path.is_dir():
            found = (*path.glob("*"), *path.glob("*/*"))
            others = [place for place in found if place.is_symlink() or place.parent.is_symlink()]
        else:
            others = [*path.parent.glob("*")] if path.with_name(CONFIG).exists() else []
        is_read = (is_companion, is_index, lambda name: name.endswith(".jinja"))
        return [*super().paths(), *(p for p in others if any(test(p.name) for test in is_read))]

    def downloaded(self, copies: Iterable[str] | None = ()) -> "Checkpoint":
        weights = [name for part in self.shards.values() for name in part]
        others = self.companions(card=False).files if copies is None else copies
        if not self.folder.download(others, weights):
            return self
        return Checkpoint(self.folder, self.named)
