"""Which of a folder's files hold one copy of its weights, and the tensors in them."""

import posixpath
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from nqk._containers.safetensors import names
from nqk._containers.safetensors.header import Shard, shard_in
from nqk._containers.safetensors.names import NUMBERED, base_of, is_index, variant_of
from nqk._containers.safetensors.pickles import SIGNATURE, read_pickle, require_torch
from nqk._errors import CheckpointError, OptionError, damage_error, keyword
from nqk._model.folders import Folder, is_within_folder
from nqk._model.reading import read_json

_HEADERS_AT_ONCE = 8  # On the hub, each is a request.
_PICKLED = re.compile(r"(diffusion_)?pytorch_model(-\d{5}-of-\d{5})?\.bin(\.index\.json)?")


def choose_files(folder: Folder, inner: str = "") -> list[str]:
    """Picks the index, or else the safetensors files. Empty if the `inner` folder has neither."""
    entries = [name for name in folder.entries(inner) if not base_of(name).startswith(".")]
    found = [name for name in entries if name.endswith(".safetensors") or is_index(name)]
    found = [name for name in found if ".safetensors" in name]
    is_pickled = any(base_of(name).startswith("pytorch_model") for name in {*entries} - {*found})
    if is_pickled and not any(names.is_whole_model(n) or NUMBERED.match(n) for n in found):
        return []  # They are a head or an adapter beside the model.
    for usual in ("model.safetensors", f"model{names.INDEX_SUFFIX}"):  # as transformers prefers
        if inner + usual in found:
            return [inner + usual]
    # Mistral's own layout, and an adapter, often lie beside the weights that loaders read.
    for aside in (names.ADAPTER_STEM, "consolidated"):
        found = [name for name in found if not base_of(name).startswith(aside)] or found
    found = [name for name in found if not variant_of(name)] or found
    if len(variants := sorted({variant_of(name) or "" for name in found})) > 1:
        raise CheckpointError(
            f"{folder.describe(inner)} holds the variants {', '.join(variants)} and no plain"
            f" weights; {folder.advice(min(found, key=lambda name: not is_index(name)))}"
        )
    return _one_copy(folder, inner, found)


def choose_pickles(folder: Folder) -> list[str]:
    """Picks pytorch_model.bin, or its index or shards. Empty if the folder has none."""
    if folder.has(whole := "pytorch_model.bin"):
        return [whole]
    return _one_copy(folder, "", list(filter(_PICKLED.fullmatch, folder.entries())))


def _one_copy(folder: Folder, inner: str, found: list[str]) -> list[str]:
    indexes = list(filter(is_index, found))
    series = {match.group("stem", "count", "end") for match in map(NUMBERED.match, found) if match}
    if len(indexes) > 1 or (len(series) > 1 and not indexes):
        listed = indexes or [f"{stem}-*-of-{count}{end}" for stem, count, end in sorted(series)]
        advice = folder.advice(indexes[0]) if indexes else "move all but one away"
        raise CheckpointError(
            f"{folder.describe(inner)} holds several checkpoints ({', '.join(listed)}); {advice}"
        )
    for stem, count, end in () if indexes else series:
        # Most writers count from 1, and a few from 0.
        first = 0 if f"{stem}-00000-of-{count}{end}" in found else 1
        for number in range(first, first + int(count)):
            if (shard := f"{stem}-{number:05}-of-{count}{end}") not in found:
                raise damage_error(f"{folder.describe()} is missing the shard {shard}")
    return indexes or [name for name in found if NUMBERED.match(name)] or found


def without_weights(folder: Folder) -> CheckpointError:
    """Says what a folder with no model has instead."""
    entries = folder.entries()
    inner = (name for sub in entries if sub.endswith("/") for name in folder.entries(sub))
    if ggufs := [name for name in entries if name.lower().endswith(".gguf")]:
        # An importance matrix or a vision projector often lies beside the model.
        best = min(ggufs, key=lambda name: "imatrix" in name.lower() or "mmproj" in name.lower())
        cause = f"GGUF and no safetensors file; {folder.advice(best)}"
    elif pickles := [name for name in entries if names.is_pickled_model(name)]:
        cause = f"no model under a usual name; for a pickle checkpoint, {folder.advice(pickles[0])}"
    elif deep := sorted({posixpath.dirname(n) for n in inner if n.endswith(".safetensors")}):
        cause = f"weights only in subfolders ({', '.join(deep)}); {folder.advice(deep[0])}"
    else:
        cause = "no safetensors file; name the folder that `save_pretrained` wrote"
    return CheckpointError(f"{folder.describe()} holds {cause}")


def any_shard_in(folder: Folder, name: str) -> Shard:
    """A pickle has no header to ask the hub for, so it is downloaded."""
    if name.endswith(names.PICKLE_SUFFIXES):
        if not folder.file(name).location:
            require_torch(folder.describe(name))
            folder.download([name])
        with (source := folder.file(name)).open() as file:
            head = file.read(64)
        if SIGNATURE.match(head):
            return read_pickle(source)
    return shard_in(folder, name)


def read_shards(folder: Folder, chosen: list[str]) -> tuple[dict[str, Shard], list[str]]:
    """Each shard by its file's name, and the tensors in them that their index does not list."""
    listed = _read_index(folder, chosen[0]) if is_index(chosen[0]) else {}
    files = list(listed) if is_index(chosen[0]) else chosen
    is_pickled = any(file.endswith(names.PICKLE_SUFFIXES) for file in files)
    if is_pickled and (absent_files := [f for f in files if not folder.file(f).location]):
        if absent_files[1:] and not folder.keeps_downloads:
            raise OptionError(
                f"{folder.describe()} has its weights in pickles, which must all be downloaded to"
                f" list their tensors; leave out {keyword('shard_by_shard')}"
            )
        require_torch(folder.describe(absent_files[0]))
        folder.download(absent_files)  # At once, so that the room for all is checked first.
    with ThreadPoolExecutor(1 if is_pickled else _HEADERS_AT_ONCE) as pool:
        shards = dict(zip(files, pool.map(partial(any_shard_in, folder), files), strict=True))
    everywhere, unlisted = set[str]().union(*listed.values()), []
    for file, wanted in listed.items():
        held = {tensor.name for tensor in shards[file].tensors}
        if absent := wanted - held:
            index = folder.describe(chosen[0])
            raise CheckpointError(
                f"{index} puts {min(absent)} in {file}, which does not hold it; use the index and"
                " the shards of one save"
            )
        unlisted += sorted(held - everywhere)
        # Where two shards hold a tensor, the index says which one counts.
        kept = [t for t in shards[file].tensors if t.name in wanted or t.name not in everywhere]
        shards[file] = replace(shards[file], tensors=kept)
        everywhere |= held
    return shards, unlisted


def _read_index(folder: Folder, name: str) -> dict[str, set[str]]:
    """Each shard's name in the folder, with the tensors that the index puts in it."""
    index, place = read_json(folder.fetch(name)), folder.describe(name)
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or not all(isinstance(s, str) for s in weight_map.values()):
        raise damage_error(f"{place} has no weight_map from tensor names to file names")
    shards: dict[str, set[str]] = {}
    for tensor, shard in weight_map.items():
        if not is_within_folder(shard):
            raise CheckpointError(
                f"{place} names a shard outside its folder: {shard}; put the shard beside it, and"
                " mend its name there"
            )
        path = posixpath.normpath(posixpath.join(posixpath.dirname(name), shard))
        shards.setdefault(path, set()).add(tensor)
    for shard in (shard for shard in sorted(shards) if not folder.has(shard)):
        raise damage_error(f"{folder.describe()} is missing the shard {shard}")
    return dict(sorted(shards.items()))
